import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.api.schema.bounded_json import (
    MAX_DEPTH,
    MAX_HEAVY_VALUES,
    MAX_VALUES,
    SLICE_BYTES,
    parse,
)


@given(st.lists(st.text('\\"[]{},é'), max_size=4), st.data())
def test_nesting_is_counted_outside_strings_wherever_a_slice_ends(texts, data):
    deep = []
    for _ in range(MAX_DEPTH - 2):
        deep = {"]": deep}
    padding = b" " * (SLICE_BYTES - data.draw(st.integers(0, len(json.dumps(texts)))))
    assert parse(padding + json.dumps([*texts, deep]).encode()) == [*texts, deep]
    with pytest.raises(ValueError, match="nested"):
        parse(padding + json.dumps([*texts, [deep]]).encode())


@pytest.mark.parametrize(
    ("item", "most"), [(0, MAX_VALUES), ("", MAX_HEAVY_VALUES - 1), ({}, MAX_HEAVY_VALUES - 1)]
)
def test_values_are_counted(item, most):
    assert len(parse(json.dumps([item] * most).encode())) == most
    with pytest.raises(ValueError, match="has more than"):
        parse(json.dumps([item] * (most + 1)).encode())


def test_a_byte_order_mark_is_skipped():
    assert parse("[1]".encode("utf-8-sig")) == [1]
