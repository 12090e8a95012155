"""CPU workers of one machine map one copy of the weights."""

import fcntl
import os
import uuid

import pytest
import torch

from workers.kernels import cpu
from workers.models import panels
from workers.models.mapping import HUGE_PAGE_BYTES
from workers.models.shared_weights import shared_weights
from workers.quantization.matrices import Matrix

WEIGHT = torch.arange(24.0).view(2, 3, 4)


def load(key, make=lambda: Matrix(WEIGHT, 2, None)):
    with shared_weights(key) as shared:
        return shared.is_complete, [shared.place(make).data for _ in range(3)]


def test_a_later_worker_makes_no_weight_for_as_long_as_any_worker_has_them():
    key = uuid.uuid4().hex
    was_found, first = load(key)
    assert not was_found
    _, second = load(key, make=None)
    del first
    _, third = load(key, make=None)
    assert all(torch.equal(each, WEIGHT) for each in second + third)
    assert not load(uuid.uuid4().hex)[0]
    del second, third, _
    assert not load(key)[0]


def test_a_load_that_did_not_finish_is_not_shared():
    key = uuid.uuid4().hex
    with pytest.raises(MemoryError), shared_weights(key) as shared:
        kept = shared.place(lambda: Matrix(-WEIGHT, 2, None)).data
        raise MemoryError
    was_found, weights = load(key)
    assert not was_found and torch.equal(weights[0], -kept)


def test_a_stray_write_stays_in_its_worker():
    key = uuid.uuid4().hex
    (_, first), (_, second) = load(key), load(key)
    first[0].zero_()
    assert torch.equal(second[0], WEIGHT)


def test_weights_are_shared_under_a_python_that_has_no_names_for_sealed_files(monkeypatch):
    """conda's has none."""
    for module, name in [(os, "memfd_create"), (fcntl, "F_ADD_SEALS"), (fcntl, "F_GET_SEALS")]:
        monkeypatch.delattr(module, name, raising=False)
    key = uuid.uuid4().hex
    (_, first), (was_found, second) = load(key), load(key)
    assert was_found and torch.equal(first[0], second[0])


@pytest.mark.skipif(cpu.amx.IS_USABLE, reason="AMX's weights are packed whole")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("inputs", [31, 128])
def test_a_matrix_that_is_packed_in_blocks_is_the_same_and_all_of_it_is_checked(
    dtype, inputs, monkeypatch
):
    monkeypatch.setattr(panels, "BLOCK_BYTES", 4096)
    whole = torch.randn(192 + 131, inputs, generator=torch.Generator().manual_seed(0))
    checked = []
    parts = [panels.FloatRows(rows, checked.append) for rows in whole.split(192)]
    matrix = panels.in_blocks(parts, dtype)
    checked.clear()
    with shared_weights(uuid.uuid4().hex) as shared:
        placed = shared.place(lambda: matrix)
    expected = cpu.pack(Matrix(whole.to(dtype), len(whole), None))
    assert (type(placed), placed.outputs) == (type(expected), expected.outputs)
    torch.testing.assert_close(placed.tensors, expected.tensors, rtol=0, atol=0)
    assert len(matrix.blocks) > 2 and sum(map(len, checked)) == len(whole)


def test_weights_that_fill_huge_pages_keep_every_byte():
    """A byte is written at the end of each huge page, before the weights are."""
    key = uuid.uuid4().hex
    weight = torch.full((HUGE_PAGE_BYTES * 3 // 4,), 255, dtype=torch.uint8)
    _, first = load(key, lambda: Matrix(weight, 1, None))
    _, second = load(key, make=None)
    assert all(torch.equal(each, weight) for each in first + second)
