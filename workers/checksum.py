"""XXH64, the checksum of weights and of the KV blocks on disk.

It is compiled here, and not taken from a library, because a KV block has hundreds of short pieces
that each need one. A call for each piece would hold the GIL that the engine's threads need.
"""

import numpy as np
from numpy.typing import NDArray

from workers.host_jit import compiled_without_gil, inner

Bytes = NDArray[np.uint8]
Checksums = NDArray[np.uint64]

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_ZERO = np.uint64(0)


def checksum(data: Bytes, seed: int = 0) -> int:
    whole = np.array([[0, len(data)]], np.int64)
    return int(checksums(data, whole, np.array([seed], np.uint64))[0])


@compiled_without_gil
def checksums(data: Bytes, pieces: NDArray[np.int64], seeds: Checksums) -> Checksums:
    """One for each piece of the data. A piece is a row of its start and its size."""
    sums = np.empty(len(pieces), np.uint64)
    for number in range(len(pieces)):
        start, size = pieces[number]
        sums[number] = _xxh64(data[start : start + size], seeds[number])
    return sums


@inner
def _xxh64(data: Bytes, seed: np.uint64) -> np.uint64:
    words = data[: len(data) // 8 * 8].view(np.uint64)
    in_stripes = len(words) // 4 * 4
    state = _stripes(words[:in_stripes], seed) if in_stripes else seed + _PRIME_5
    state += np.uint64(len(data))
    for word in words[in_stripes:]:
        state = _rotate(state ^ _round(_ZERO, word), 27) * _PRIME_1 + _PRIME_4
    rest = data[8 * len(words) :]
    if len(rest) >= 4:
        half_word = np.uint64(rest[:4].view(np.uint32)[0])
        state = _rotate(state ^ half_word * _PRIME_1, 23) * _PRIME_2 + _PRIME_3
        rest = rest[4:]
    for byte in rest:
        state = _rotate(state ^ np.uint64(byte) * _PRIME_5, 11) * _PRIME_1
    state = (state ^ state >> np.uint64(33)) * _PRIME_2
    state = (state ^ state >> np.uint64(29)) * _PRIME_3
    return state ^ state >> np.uint64(32)


@inner
def _stripes(words: Checksums, seed: np.uint64) -> np.uint64:
    """Four lanes each take every fourth word."""
    a = seed + _PRIME_1 + _PRIME_2
    b = seed + _PRIME_2
    c = seed
    d = seed - _PRIME_1
    for stripe in range(len(words) // 4):
        a = _round(a, words[4 * stripe])
        b = _round(b, words[4 * stripe + 1])
        c = _round(c, words[4 * stripe + 2])
        d = _round(d, words[4 * stripe + 3])
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _round(_ZERO, lane)) * _PRIME_1 + _PRIME_4
    return state


@inner
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(lane + word * _PRIME_2, 31) * _PRIME_1


@inner
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    return word << np.uint64(bits) | word >> np.uint64(64 - bits)
