"""What a step takes, as a worker has fitted it. Its routers use the same model."""

from msgspec import Struct
from msgspec.structs import astuple, replace


class StepCost(Struct, frozen=True):
    """The parts of a step's time, in seconds, as a worker has fitted them."""

    fixed_s: float = 0.0  # chiefly to read the weights
    token_s: float = 0.0  # for each token that it computes
    context_s: float = 0.0  # for each cached token that a span reads
    pair_s: float = 0.0  # for each pair of a prefill token and a token that it attends to
    mixed_s: float = 0.0  # for having any prefill in it
    experts_s: float = 0.0  # to read all the experts. A step reads those that its tokens choose.
    chosen_share: float = 0.0  # of the experts, by one token. It is the model's, and no time.

    def step_s(self, tokens: float, context: float = 0, pairs: float = 0) -> float:
        """Only a step with prefill has pairs."""
        step_s = self.reading_s(tokens) + tokens * self.token_s + context * self.context_s
        if not pairs:
            return step_s
        return step_s + pairs * self.pair_s + self.mixed_s

    def reading_s(self, tokens: float) -> float:
        """The fixed part, with the experts that so many tokens choose."""
        return self.fixed_s + self.experts_s * used_share(self.chosen_share, tokens)

    def unread_experts_s(self, tokens: float) -> float:
        """To read the experts that so many tokens do not choose."""
        return self.experts_s * (1 - used_share(self.chosen_share, tokens))

    @property
    def least_chunk_step_s(self) -> float:
        """What a step with a chunk takes besides its tokens. A chunk uses about all experts."""
        return self.fixed_s + self.experts_s + self.mixed_s

    def slowed(self, factor: float) -> "StepCost":
        scaled = StepCost(*(factor * part for part in astuple(self)))
        return replace(scaled, chosen_share=self.chosen_share)


def used_share(chosen_share: float, tokens: float) -> float:
    """Of the experts, by so many tokens that choose at random."""
    return 1 - (1 - chosen_share) ** tokens
