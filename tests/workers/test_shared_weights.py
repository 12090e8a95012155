"""CPU workers of one machine map one copy of the weights."""

import uuid

import pytest
import torch

from workers.models.shared_weights import shared_weights

WEIGHT = torch.arange(24.0).view(2, 3, 4)


def load(key, make=lambda: WEIGHT):
    with shared_weights(key, torch.float32) as shared:
        return shared.is_complete, [shared.place(make) for _ in range(3)]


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
    with pytest.raises(MemoryError), shared_weights(key, torch.float32) as shared:
        kept = shared.place(lambda: -WEIGHT)
        raise MemoryError
    was_found, weights = load(key)
    assert not was_found and torch.equal(weights[0], -kept)


def test_a_stray_write_stays_in_its_worker():
    key = uuid.uuid4().hex
    (_, first), (_, second) = load(key), load(key)
    first[0].zero_()
    assert torch.equal(second[0], WEIGHT)
