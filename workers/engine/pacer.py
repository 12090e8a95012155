"""Sizes the chunks of chunked prefill from measured step times, to bound the streams' ITL."""

# How many decode steps, and how many prompt tokens, an estimate remembers.
_MEMORY_STEPS = 16
_MEMORY_TOKENS = 1024
# How much a chunk may lengthen a step, in decode steps, with one, two or more prompts waiting.
_SHARES = (0.5, 0.75, 2.0)


class PrefillPacer:
    def __init__(self, max_num_tokens: int) -> None:
        self.decode_step_s = 0.0
        self.prefill_token_s = 0.0
        self._max_num_tokens = max_num_tokens
        self._steps = self._tokens = self._backlog = 0

    def observe(self, prompt_tokens: int, took_s: float) -> None:
        if not prompt_tokens:
            self._backlog = 0
            self._steps = min(self._steps + 1, _MEMORY_STEPS)
            self.decode_step_s = _blend(self.decode_step_s, took_s, 1 / self._steps)
            return
        self._tokens = min(self._tokens + prompt_tokens, max(prompt_tokens, _MEMORY_TOKENS))
        # A few tokens can vanish in a step's noise, but none is free.
        each_s = max(took_s - self.decode_step_s, took_s / 4) / prompt_tokens
        self.prefill_token_s = _blend(self.prefill_token_s, each_s, prompt_tokens / self._tokens)

    def chunk_tokens(self, prompts: int) -> int:
        """How many tokens of so many waiting prompts may share a step with streams.

        Chunks stay as large until the backlog is gone, since the streams' worst ITL is already set.
        """
        self._backlog = max(self._backlog, prompts, 1)
        least = max(1, self._max_num_tokens // 32)
        if not (self.decode_step_s and self.prefill_token_s):
            return 4 * least
        share = _SHARES[min(self._backlog, len(_SHARES)) - 1]
        return max(least, int(share * self.decode_step_s / self.prefill_token_s))


def _blend(estimate: float, sample: float, weight: float) -> float:
    """One step that was held up, as when the process was paused, moves the estimate little."""
    return estimate + (min(sample, 3 * estimate) - estimate) * weight if estimate else sample
