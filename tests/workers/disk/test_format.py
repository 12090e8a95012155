"""Every release must read `stored/`, which the first release with a disk tier wrote.

Never write it again. If a change makes it a miss, users lose their stores, so either keep the old
keys and bytes, or give the format a new version and read both.
"""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.rig import Rig
from workers.checksum import checksum
from workers.protocol import Tier

STORED = Path(__file__).with_name("stored")
CHECKPOINT = Path(__file__).parents[2] / "quantized" / "ct-w8a16"
PROMPT = list(range(40, 60))


def test_the_files_are_as_the_manual_describes_them():
    paths = list(STORED.glob("disagg-kv-v1/*/*/*"))
    assert len(paths) == 2
    for path in paths:
        content = path.read_bytes()
        name = bytes.fromhex(path.name)
        magic, version, group, key, cells, size = struct.unpack_from("<8sII16sQQ", content)
        assert (magic, version, key + bytes([group])) == (b"DISAGGKV", 1, name)
        assert path.parent.name == path.name[:2]
        assert len(content) == 48 + 8 * cells + size
        seed = checksum(np.frombuffer(bytearray(name), np.uint8))
        data = np.frombuffer(bytearray(content[-size:]), np.uint8).reshape(cells, -1)
        expected = [checksum(cell, (seed + number) % 2**64) for number, cell in enumerate(data)]
        assert list(struct.unpack_from(f"<{cells}Q", content, 48)) == expected


@pytest.mark.server
def test_a_worker_loads_them_and_answers_as_it_would_without(tmp_path):
    shutil.copytree(STORED, tmp_path / "store")
    with Rig(CHECKPOINT, aggregated=True, disk_cache_path=str(tmp_path / "store")) as rig:
        loaded = rig.answer(PROMPT).tokens()
        computed = rig.answer(PROMPT, prompt_logprobs=True).tokens()
    assert (loaded[0].hits[Tier.DISK], computed[0].cached_tokens) == (16, 0)
    assert [each.token for each in loaded] == [each.token for each in computed]
    logprobs = [[each.logprobs.logprob for each in answer] for answer in (loaded, computed)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
