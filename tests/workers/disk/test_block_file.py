"""A block's file is the same whichever ranks write it, and no damage to it goes unnoticed."""

import os
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transceiver.layout import Group, Layout, Part, Shard
from transceiver.plan import plan
from workers.disk.block_file import BlockFile, DamagedFileError

GROUPS = (
    Group((0, 2, 3, 5), (Part("keys", 2, 24), Part("values", 2, 16))),
    Group((1, 4), (Part("convolution", 4, 6), Part("state", 8, 10), Part("one", 1, 3)), None, True),
)
WHOLE = Layout(GROUPS, 4)
KEY = bytes(range(16))

workers = st.builds(
    lambda slices, cuts: [
        Layout(GROUPS, 4, Shard(first, end, index, slices))
        for first, end in zip([0, *cuts], [*cuts, 6], strict=True)
        for index in range(slices)
    ],
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([[], [1], [3], [2, 5]]),
)


def share(block, layout, group):
    page = np.zeros(layout.page_bytes[group], np.uint8)
    for start, to, size in plan(WHOLE, layout, group, [0], [0]):
        page[to : to + size] = block[start : start + size]
    return page


def written(layouts, group):
    block = np.random.default_rng(0).integers(0, 256, WHOLE.page_bytes[group], np.uint8)
    name = KEY + bytes([group])
    with tempfile.TemporaryFile() as file:
        os.write(file.fileno(), BlockFile(WHOLE, group).header(name))
        for layout in layouts:
            page = share(block, layout, group)
            BlockFile(layout, group).write(file.fileno(), name, page, page.copy())
        return block, os.pread(file.fileno(), 1 << 20, 0)


def read(content, layout, group, key=KEY):
    page = np.zeros(layout.page_bytes[group], np.uint8)
    with tempfile.TemporaryFile() as file:
        os.write(file.fileno(), content)
        BlockFile(layout, group).read(file.fileno(), key + bytes([group]), page, page.copy())
    return page


@settings(max_examples=25)
@given(workers, workers, st.sampled_from([0, 1]))
def test_any_ranks_read_what_any_others_wrote(writers, readers, group):
    block, content = written(writers, group)
    assert content == written([WHOLE], group)[1]
    for layout in readers:
        assert np.array_equal(read(content, layout, group), share(block, layout, group))


def test_every_change_to_a_file_is_noticed():
    _, content = written([WHOLE], 1)
    flipped = [
        content[:n] + bytes([content[n] ^ 1]) + content[n + 1 :] for n in range(len(content))
    ]
    never_written = content[:48] + bytes(len(content) - 48)
    for damaged in [*flipped[::3], never_written, content[:-1], content + b"\0", b""]:
        with pytest.raises(DamagedFileError):
            read(damaged, WHOLE, 1)


def test_another_blocks_cells_do_not_pass_under_this_blocks_header():
    _, content = written([WHOLE], 0)
    other = bytes(16)
    header = BlockFile(WHOLE, 0).header(other + b"\0")
    with pytest.raises(DamagedFileError, match="checksum"):
        read(header + content[len(header) :], WHOLE, 0, other)
