"""A model as plain data: a stack of sublayers, each a norm and a mixer on the residual stream."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from transceiver.layout import Group, Layout, Shard
from workers.settings import SetupError

if TYPE_CHECKING:
    from workers.models.layer import Layer
    from workers.models.loader import Loader


class Activation(Enum):
    GATED_SILU = "silu"
    GATED_GELU = "gelu_pytorch_tanh"
    SQUARED_RELU = "relu2"


@dataclass(frozen=True)
class Mixer:
    """Attention, an MLP or the like. To add a kind, subclass this: no other file lists them."""

    prefix: str  # of its weights' names

    def load(self, loader: "Loader") -> "Layer":
        """Read this rank's shard of the weights."""
        raise NotImplementedError

    def state(self, element_bytes: int, block_tokens: int) -> Group | None:
        """The KV cache or recurrent state that it keeps, as a group with no layers."""
        return None

    def shards_into(self, ranks: int) -> bool:
        return True


@dataclass(frozen=True)
class Sublayer:
    norm: str
    mixer: Mixer
    post_norm: str | None = None


@dataclass(frozen=True)
class Architecture:
    sublayers: tuple[Sublayer, ...]
    hidden: int
    vocabulary: int
    max_positions: int
    eps: float
    tied: bool
    trunk: str = "model"
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    norm_offset: float = 0.0  # added to every norm's stored weight
    embedding_scale: float = 1.0

    @classmethod
    def of(cls, config: Any, sublayers: Iterable[Sublayer], eps: float) -> "Architecture":
        """With the sizes that every family's config names alike."""
        sizes = config.hidden_size, config.vocab_size, config.max_position_embeddings
        return cls(tuple(sublayers), *sizes, eps, config.tie_word_embeddings)

    def layout(self, element_bytes: int, block_tokens: int, shard: Shard) -> Layout:
        """Sublayers whose state has the same shape and lifetime share a group."""
        layers_by_kind: dict[Group, list[int]] = {}
        for index, sublayer in enumerate(self.sublayers):
            if kind := sublayer.mixer.state(element_bytes, block_tokens):
                layers_by_kind.setdefault(kind, []).append(index)
        groups = (replace(kind, layers=tuple(layers)) for kind, layers in layers_by_kind.items())
        return Layout(tuple(groups), block_tokens, shard)


def require(config: object, **values: object) -> None:
    """Refuse a config that asks for a variant which its family's description would get wrong."""
    for key, wanted in values.items():
        if (value := getattr(config, key) or None) != wanted:
            raise SetupError(f"config.json: {key} of {value!r} is not supported.")
