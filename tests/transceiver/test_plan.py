import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from transceiver.layout import Group, Layout, Part, Shard
from transceiver.plan import plan

LAYERS = 6


@st.composite
def groups(draw):
    kinds = draw(st.lists(st.integers(0, 1), min_size=LAYERS, max_size=LAYERS))
    part = st.builds(Part, st.just("part"), st.sampled_from([1, 2, 4, 8]), st.integers(1, 3))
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
    meanings = [
        (layer, number, head, byte)
        for layer in layout.shard.layers(layout.groups[group])
        for number, part in enumerate(layout.groups[group].parts)
        for head in layout.shard.heads(part.heads)
        for byte in range(part.head_bytes)
    ]
    return {
        start + offset: (position, *meaning)
        for position, start in enumerate(layout.offsets(group, pages).tolist())
        for offset, meaning in enumerate(meanings)
    }


tables = st.lists(st.integers(1, 50), min_size=3, max_size=3, unique=True)


@settings(max_examples=150)
@given(groups(), shards(), shards(), tables, tables)
def test_every_target_byte_is_written_once_from_the_right_source(
    state, ours, theirs, sources, targets
):
    for group, shard in itertools.product(range(len(state)), theirs):
        target, written = Layout(state, 1, shard), {}
        for source in (Layout(state, 1, shard) for shard in ours):
            pieces = plan(source, target, group, sources, targets).tolist()
            held = contents(source, group, sources) if pieces else {}
            for start, to, size in pieces:
                for byte in range(size):
                    assert to + byte not in written
                    written[to + byte] = held[start + byte]
        assert written == contents(target, group, targets)


def test_between_equal_layouts_a_page_is_one_piece():
    layout = Layout((Group((0, 1, 2), (Part("keys", 2, 8), Part("values", 2, 8))),), 1)
    assert plan(layout, layout, 0, [1], [3]).tolist() == [[96, 288, 96]]
