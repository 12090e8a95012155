"""What the supervisor knows of one checkpoint. The routers' forker reads it, and sends it over."""

from dataclasses import dataclass

from disagg.config.merge import Config
from workers.vocabulary import Vocabulary


@dataclass(eq=False)
class Description:
    config: Config
    pickled_model: bytes  # To unpickle it would import torch, which the supervisor does without.
    vocabulary: Vocabulary
    has_fixed_state: bool
    digests: dict[str, bytes]  # of each thing that an upgrade must leave as it is, by its name
    version: str | None = None  # of its weights, once a worker has loaded them
