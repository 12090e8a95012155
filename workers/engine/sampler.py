"""Samples tokens from the hidden states of a step, with each row's settings kept on the device.

The noise is a hash of (seed, sample, position, token), so any worker samples the same token in any
batch. `Kernels.sample` runs a race under that noise. Unlike a walk along the cumulative
distribution, a race changes its winner only in a near tie, so rounding rarely changes a token.
"""

from collections.abc import Callable
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from workers import kernels
from workers.devices import Device
from workers.engine.batch import pack, unpack
from workers.engine.grammar import Grammars
from workers.engine.steps import Forward, NewRow, Sample
from workers.protocol import Logprobs, Sampling

# Below this, dividing by the temperature overflows, and sampling is greedy anyway.
_COLDEST = 1e-5
_MOST_BIASES = 2304  # logit_bias, and the stop tokens that min_tokens bans
_BANNED = -3e38  # An infinite logit would count as an overflow.
_NO_LOGPROBS = -1

# Logprobs are read only once the device has computed them.
ReadLogprobs = Callable[[], dict[int, Logprobs]]


class Sampler:
    def __init__(self, rows: int, vocabulary: int, device: Device) -> None:
        self.grammars: Grammars | None = None
        self._device, self._vocabulary = device, vocabulary
        widths = kernels.FIRST_BIAS + 2 * _MOST_BIASES, vocabulary
        tables = (
            torch.empty(rows, n, dtype=torch.int32, device=device.torch_device) for n in widths
        )
        self._samplers = kernels.Samplers(*tables)
        self._sampling = [Sampling(0)] * rows
        self._seeds = [b""] * rows  # empty for a greedy row
        self._prompt_tokens, self._known_tokens, self._banned_until = np.zeros((3, rows), np.int32)
        self._alternatives = np.full(rows, _NO_LOGPROBS)
        self._is_penalized, self._has_grammar = np.zeros((2, rows), bool)

    def add(self, new_rows: list[NewRow]) -> None:
        counts = {}
        for new in new_rows:
            row, sampling = new.row, new.sampling
            self._sampling[row], self._banned_until[row] = sampling, sampling.min_tokens
            self._seeds[row] = b"%d " % sampling.seed if sampling.temperature >= _COLDEST else b""
            self._prompt_tokens[row], self._known_tokens[row] = new.prompt_tokens, new.known_tokens
            self._alternatives[row] = (
                _NO_LOGPROBS if sampling.logprobs is None else sampling.logprobs
            )
            self._is_penalized[row], self._has_grammar[row] = (
                sampling.is_penalized,
                bool(sampling.grammar),
            )
            if sampling.grammar and self.grammars:
                self.grammars.start(row, new.request, sampling, new.history[new.prompt_tokens :])
            if sampling.is_penalized:
                self._samplers.counts[row].zero_()
                counts[row] = _counts(new)
        self._write(self._samplers.counts, counts)
        self._write(self._samplers.settings, {new.row: self._settings(new.row) for new in new_rows})

    def prepare(self, step: Forward, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The `draws` and `masks` of `Kernels.sample`, on the host."""
        rows, starts, counts = np.array((step.rows, step.starts, step.counts))[:, sample.spans]
        lengths = starts + counts
        positions = lengths - self._prompt_tokens[rows]
        # A row came with some tokens. Each later step brings the one that its last step sampled.
        newest = np.where(lengths > self._known_tokens[rows], sample.last_tokens, -1)
        if freed := rows[
            (self._banned_until[rows] > 0) & (positions >= self._banned_until[rows])
        ].tolist():
            self._banned_until[freed] = 0
            self._write(self._samplers.settings, {row: self._settings(row) for row in freed})
        seeds = map(self._seeds.__getitem__, rows.tolist())
        keys = [
            blake2b(b"%b%d %d" % each, digest_size=8).digest() if each[0] else bytes(8)
            for each in zip(seeds, sample.samples, positions.tolist(), strict=True)
        ]
        draws = np.full((len(rows), kernels.MASK + 1), -1, np.int32)
        draws[:, kernels.ROW] = rows
        draws[:, kernels.KEY_LOW : kernels.KEY_HIGH + 1] = np.frombuffer(b"".join(keys), "<2i4")
        draws[:, kernels.UNCOUNTED] = np.where(self._is_penalized[rows], newest, -1)
        masks = np.zeros((0, -(-self._vocabulary // 32)), np.int32)
        if self.grammars and len(masked := np.flatnonzero(self._has_grammar[rows])):
            draws[masked, kernels.MASK] = np.arange(len(masked))
            masks = self.grammars.masks(rows[masked].tolist(), newest[masked].tolist())
        return draws, masks

    def sample(
        self, logits: Tensor, rows: np.ndarray, draws: Tensor, masks: Tensor, out: Tensor
    ) -> ReadLogprobs:
        """`logits` is overwritten."""
        device, asking = self._device, np.flatnonzero(self._alternatives[rows] != _NO_LOGPROBS)
        if not len(asking):
            device.kernels.sample(logits, draws, masks, self._samplers, out)
            return dict
        indices, alternatives = device.upload(asking), self._alternatives[rows[asking]].tolist()
        logprobs = logits[indices].log_softmax(1)
        device.kernels.sample(logits, draws, masks, self._samplers, out)
        parts = _download(logprobs, out[indices].clamp(min=0).long(), max(alternatives), device)
        return lambda: {
            index: Logprobs(chosen, list(zip(ids[:count], top[:count], strict=True)))
            for index, count, chosen, ids, top in zip(
                asking.tolist(), alternatives, *(part.tolist() for part in parts), strict=True
            )
        }

    def _settings(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The columns of a row of `Samplers.settings`, and their values."""
        s, biases = self._sampling[row], self._sampling[row].logit_bias
        if self._banned_until[row]:
            biases = biases | dict.fromkeys(s.stop_tokens, _BANNED)
        temperature, repetition = s.temperature * bool(self._seeds[row]), s.repetition_penalty
        floats = [temperature, s.top_p, s.min_p, min(repetition, kernels.LARGEST_LOGIT)]
        floats += [s.presence_penalty, s.frequency_penalty, 0, 0]
        values = np.array(floats + [0, 0] * len(biases), np.float32)
        values[kernels.FIRST_BIAS + 1 :: 2] = list(biases.values())
        whole = values.view(np.int32)
        whole[kernels.TOP_K] = s.top_k if 0 < s.top_k < self._vocabulary else 0
        whole[kernels.BIASES], whole[kernels.FIRST_BIAS :: 2] = len(biases), list(biases)
        assert len(biases) <= _MOST_BIASES
        return np.arange(len(whole)), whole

    def _write(self, table: Tensor, rows: dict[int, tuple[np.ndarray, np.ndarray]]) -> None:
        if rows:
            places = np.concatenate([row * table.shape[1] + at for row, (at, _) in rows.items()])
            values, sizes = np.concatenate([each for _, each in rows.values()]), [len(places)] * 2
            there, news = unpack(self._device.upload(pack([places, values], sizes, [0, 0])), sizes)
            table.view(-1)[there] = news


def pack_logprobs(
    logprobs: Tensor, tokens: Tensor, alternatives: int, device: Device
) -> Callable[[], bytes | None]:
    """Prompt logprobs as `protocol.unpack_logprobs` reads them, or None if any is NaN."""
    chosen, ids, values = _download(logprobs, tokens, alternatives, device)

    def read() -> bytes | None:
        columns = [chosen.numpy()[:, None], ids.numpy().astype("i4").view("f4"), values.numpy()]
        return None if np.isnan(columns[0]).any() else np.hstack(columns).tobytes()

    return read


def _download(logprobs: Tensor, tokens: Tensor, top: int, device: Device) -> list[Tensor]:
    values, ids = logprobs.topk(min(top, logprobs.shape[1]))
    return list(map(device.download, (logprobs.gather(1, tokens[:, None])[:, 0], ids, values)))


def _counts(new: NewRow) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that a row has seen, and their entries in `Samplers.counts`."""
    tokens, which = np.unique(np.array(new.history, np.int64), return_inverse=True)
    counts = 2 * np.bincount(which[new.prompt_tokens :], minlength=len(tokens))
    counts[which[: new.prompt_tokens]] |= 1
    return tokens, counts
