"""What the rank that samples knows of penalties and grammars, from the engine's commands alone."""

from dataclasses import dataclass, field


@dataclass
class _Row:
    history: list  # every token of the sequence that it has been told of
    draft: list = field(default_factory=list)  # that its last step checked


class Histories:
    def __init__(self):
        self.compiled = set()  # the keys of the rules that are ready
        self._rows = {}

    def start(self, new):
        assert not new.mask_key or new.mask_key in self.compiled, "rules that are not compiled"
        needs_history = new.sampling.is_penalized or new.mask_key
        self._rows[new.row] = _Row(list(new.history)) if needs_history else None

    def at_each_draw(self, row, length, last_token, draft):
        """The tokens before each of a span's draws, or None for each if the row needs none."""
        known = self._rows[row]
        if known is None:
            return [None] * (len(draft) + 1)
        if gained := length - len(known.history):
            known.history += [*known.draft[: gained - 1], last_token]
        known.draft = draft
        return [known.history + draft[:depth] for depth in range(len(draft) + 1)]
