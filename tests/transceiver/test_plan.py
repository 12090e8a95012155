import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transceiver.layout import MOST_BANDS, Group, Layout, Part, Shard
from transceiver.plan import plan

LAYERS = 6


@st.composite
def groups(draw):
    kinds = draw(st.lists(st.integers(0, 1), min_size=LAYERS, max_size=LAYERS))
    heads = draw(st.sampled_from([[1], [2], [4], [8], [1, 2, 4, 8]]))
    part = st.builds(Part, st.just("part"), st.sampled_from(heads), st.integers(1, 3))
    return tuple(
        Group(
            tuple(layer for layer in range(LAYERS) if kinds[layer] == kind),
            tuple(draw(st.lists(part, min_size=1, max_size=4))),
        )
        for kind in sorted(set(kinds))
    )


@st.composite
def shards(draw):
    cuts = sorted({0, LAYERS, *draw(st.sets(st.integers(1, LAYERS - 1)))})
    count = draw(st.sampled_from([1, 2, 4, 8]))
    return [Shard(*layers, i, count) for layers in itertools.pairwise(cuts) for i in range(count)]


def contents(layout, group, pages):
    """What each byte of these pages stands for, by its offset in the arena."""
    meanings = {}
    for layer in layout.shard.layers(layout.groups[group]):
        for number, part in enumerate(layout.groups[group].parts):
            place = layout.place(group, layer, number)
            for index, head in enumerate(layout.shard.heads(part.heads)):
                for byte in range(part.head_bytes):
                    offset = place.start + index * place.head_stride + byte
                    meanings[offset] = layer, number, head, byte
    assert sorted(meanings) == list(range(layout.page_bytes[group]))
    return {
        start + offset: (position, *meaning)
        for position, start in enumerate(layout.offsets(group, pages).tolist())
        for offset, meaning in meanings.items()
    }


tables = st.lists(st.integers(1, 50), min_size=3, max_size=3, unique=True)
edges = st.sets(st.integers(0, MOST_BANDS), min_size=2, max_size=2)
runs_of_bands = edges.map(lambda both: range(*sorted(both)))


@pytest.mark.slow
@settings(max_examples=150)
@given(groups(), shards(), shards(), tables, tables, runs_of_bands | st.just(range(MOST_BANDS)))
def test_every_target_byte_is_written_once_from_the_right_source(
    state, ours, theirs, sources, targets, bands
):
    for group, shard in itertools.product(range(len(state)), theirs):
        target, written = Layout(state, 1, shard), {}
        for source in (Layout(state, 1, shard) for shard in ours):
            pieces = plan(source, target, group, sources, targets, bands).tolist()
            held = contents(source, group, sources) if pieces else {}
            for start, to, size in pieces:
                for byte in range(size):
                    assert to + byte not in written
                    written[to + byte] = held[start + byte]
        whole = contents(target, group, targets).items()
        assert written == {at: byte for at, byte in whole if target.band_of(byte[1]) in bands}


def test_between_equal_layouts_a_page_is_one_piece():
    layout = Layout((Group((0, 1, 2), (Part("keys", 2, 8), Part("values", 2, 8))),), 1)
    assert plan(layout, layout, 0, [1], [3]).tolist() == [[96, 288, 96]]


@pytest.mark.parametrize(("ours", "theirs"), [(4, 4), (4, 8), (8, 2), (1, 4)])
def test_a_band_of_a_block_is_one_piece_between_any_tensor_sizes(ours, theirs):
    state = (Group(tuple(range(80)), (Part("keys", 8, 8), Part("values", 8, 8))),)
    source, target = (Layout(state, 1, Shard(count=count)) for count in (ours, theirs))
    layer_bytes = 16 * 8 // max(ours, theirs)
    for band, layers in enumerate([40, 20, 10, 10]):
        pieces = plan(source, target, 0, [1], [3], range(band, band + 1))
        assert pieces[:, 2].tolist() == [layers * layer_bytes]
