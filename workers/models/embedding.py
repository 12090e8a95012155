"""A table with a row for each token, which the ranks share out: the embedding, or the LM head."""

import torch
from torch import Tensor

from workers.models.loader import Loader, Rows, elements


class Embedding:
    def __init__(self, loader: Loader, name: str, tokens: int, is_head: bool) -> None:
        self._ranks = loader.ranks
        self._tokens = tokens
        self._ours = loader.parallel.share(tokens)
        self._scale = loader.architecture.embedding_scale
        self._cap = loader.architecture.logit_cap
        self._table = loader.table(Rows(name, tokens, elements(self._ours)), is_head)

    def __call__(self, tokens: Tensor) -> Tensor:
        if len(self._ours) == self._tokens and self._scale == 1:
            return self._table.rows(tokens)
        ours = tokens.clamp(self._ours.start, self._ours.stop - 1)
        rows = self._table.rows(ours - self._ours.start)
        return self._ranks.all_reduce(rows.mul_((ours == tokens)[:, None] * self._scale))

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Every rank of the stage must call this. Only the first gets the result."""
        ours = self._table.outside_batch(hidden).float()
        if self._cap:
            ours.div_(self._cap).tanh_().mul_(self._cap)
        return self._ranks.gather(ours, self._tokens)


def load_tables(loader: Loader) -> tuple[Embedding | None, Embedding | None]:
    """The embedding and the LM head, where this rank's stage needs them."""
    model = loader.architecture
    parallel = loader.parallel
    # A tied checkpoint may keep its one matrix under either name.
    is_head = model.tied and not loader.has(model.embedding) and loader.has("lm_head")
    name = "lm_head" if is_head else model.embedding
    tied = model.tied
    embedding = None
    if parallel.stage == 0 or (parallel.is_last_stage and model.taps is not None):
        embedding = Embedding(loader, name, model.vocabulary, tied)
    if not parallel.is_last_stage:
        return embedding, None
    # Some tied checkpoints store the matrix twice. If the two differ, transformers unties them.
    if tied and not is_head and loader.has("lm_head"):
        shape = (model.vocabulary, model.hidden)
        taken = elements(parallel.share(model.vocabulary))
        both = [loader.weight(each, *shape) for each in ("lm_head", name)]
        tied = both[0].code is None and torch.equal(*(each.floats()[taken] for each in both))
    if tied and embedding:
        return embedding, embedding
    return embedding, Embedding(loader, name if tied else "lm_head", model.vocabulary, True)
