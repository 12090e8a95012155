"""Which worker of a split request keeps the prompt's blocks, once both have them.

If both kept them, the workers' caches together would hold only half as many prompts. So one treats
its copy as spare, and evicts it first. If it needs the blocks again, it fetches them.
"""

import zlib
from array import array

from router.dispatch.cache_misses import CacheMisses
from router.dispatch.registry import WorkerHandle
from workers.protocol import Role

_HASHED_TOKENS = 256


def keeper(
    tokens: list[int],
    prefiller: WorkerHandle,
    decoder: WorkerHandle,
    misses: CacheMisses,
    workers: list[WorkerHandle],
) -> WorkerHandle | None:
    """None if both should keep them. A conversation stays where it is."""
    if not (_can_rely_on_fetch(prefiller) and _can_rely_on_fetch(decoder)):
        return None
    if misses.to_receive(prefiller) != misses.to_receive(decoder):
        return min(prefiller, decoder, key=misses.to_receive)
    # A new one goes to each role in proportion to the size of its caches, by a hash for a die.
    blocks = dict.fromkeys(Role, 0)
    for worker in workers:
        blocks[worker.role] += worker.status.blocks_total + worker.status.host_blocks
    roll = zlib.crc32(array("I", tokens[-_HASHED_TOKENS:])) / 2**32
    return prefiller if roll * sum(blocks.values()) < blocks[Role.CONTEXT] else decoder


def _can_rely_on_fetch(worker: WorkerHandle) -> bool:
    """A decoder gets no snapshot of a recurrent state, and only the last of a sliding window."""
    status = worker.status
    is_quick = status.peer_token_s <= status.prefill_token_s / 2
    is_whole = worker.info.settings.block_reuse and not worker.info.fingerprint.has_fixed_state
    return is_whole and (is_quick or not status.prefill_token_s)
