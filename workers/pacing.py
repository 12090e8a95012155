"""How long prefill may make a step of streams. Workers pace by it, and routers forecast by it."""

import math
from dataclasses import dataclass

from workers.step_cost import used_share

# With no goal set, a chunk's tokens or drafts may make a step this many times as long.
DEFAULT_GOAL = 2.0
# Prefill always gets some share of a step, or no prompt would end. Near the goal that is little,
# which also keeps further streams from starting. Far past the goal, the streams are late anyway.
_SHARE_NEAR_THE_GOAL = 0.05
_SHARE_FAR_PAST_THE_GOAL = 0.25
_FAR_PAST = 1.25  # times the goal
_NEWTON_ROUNDS = 5
LEAST_CHUNK_TOKENS = 2  # A span of one token would be a decode.


def spare_s(decode_s: float, itl_goal_s: float | None) -> float:
    """The time that a step of streams has for a chunk, or for drafts."""
    if itl_goal_s is None:
        return (DEFAULT_GOAL - 1) * decode_s
    if decode_s > _FAR_PAST * itl_goal_s:
        return _SHARE_FAR_PAST_THE_GOAL * decode_s
    return max(itl_goal_s - decode_s, _SHARE_NEAR_THE_GOAL * decode_s)


@dataclass(frozen=True, slots=True)
class Pacing:
    """A step of streams, and what a chunk would add to it."""

    decode_s: float
    itl_goal_s: float | None
    mixed_s: float  # for having any chunk
    unread_experts_s: float  # to read those that the streams do not choose
    chosen_share: float  # of the experts, by one token
    token_s: float  # for each of the chunk's tokens

    @property
    def chunk_s(self) -> float:
        """The time for the chunk's tokens, without `overhead_s`."""
        if self.itl_goal_s is None:
            return spare_s(self.decode_s, None)
        least_s = self.decode_s + self.mixed_s
        if least_s > _FAR_PAST * self.itl_goal_s:
            return spare_s(least_s + self.unread_experts_s, self.itl_goal_s)
        tokens_s = self._tokens_part_s(spare_s(least_s, self.itl_goal_s))
        return max(tokens_s, LEAST_CHUNK_TOKENS * self.token_s)

    def overhead_s(self, chunk_s: float) -> float:
        """What a chunk adds to the step besides its tokens' time. A short one reads few experts."""
        chosen = used_share(self.chosen_share, chunk_s / self.token_s)
        return self.mixed_s + chosen * self.unread_experts_s

    def _tokens_part_s(self, allowed_s: float) -> float:
        """Of the time that a chunk may take for its tokens and for the experts that they choose.

        Each further token chooses fewer new experts, so Newton's method nears it from below.
        """
        if not self.unread_experts_s or self.chosen_share >= 1:
            return allowed_s
        decay = -math.log1p(-self.chosen_share)
        tokens = 0.0
        for _ in range(_NEWTON_ROUNDS):
            still_unread_s = self.unread_experts_s * math.exp(-decay * tokens)
            taken_s = tokens * self.token_s + self.unread_experts_s - still_unread_s
            tokens += (allowed_s - taken_s) / (self.token_s + decay * still_unread_s)
        return tokens * self.token_s
