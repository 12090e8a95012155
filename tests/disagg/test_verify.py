"""`disagg verify` passes what is right, and names what is wrong."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest

from disagg.verify import reference
from disagg.verify.answers import ScoredAnswer, compare
from tests.checkpoints import prompt, tiny
from tests.live import roomy


@pytest.mark.server
def test_a_planted_fault_fails_its_own_check_and_no_other():
    command = [sys.executable, "-m", "disagg", "verify", roomy("qwen3_next")]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).with_name("planted"))}
    environment["DISAGG_API_KEY"] = "a-key-that-may-not-scale"
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    rows = [re.split(r"\s\s+", line) for line in result.stdout.splitlines()[-4:]]
    assert {row[0]: row[-1] for row in rows} == {
        "against transformers": "ok",
        "split against unsplit": "MISMATCH",
        "cached prefix against cold": "ok",
        "killed worker against left alone": "ok",
    }, result.stderr
    assert result.returncode == 1


def test_a_model_that_transformers_cannot_hold_is_not_loaded(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1000))
    with pytest.raises(reference.Unavailable, match="of free memory"):
        reference.logprobs(tiny("llama"), prompt(5), is_long=False)


def answer(tokens, shifted_from=99, by=0.0):
    return ScoredAnswer(tokens, [[-1 - by * (n >= shifted_from), -2.0] for n in range(len(tokens))])


@pytest.mark.parametrize(
    ("other", "passes"),
    [
        (answer([1] * 40, 0, 0.02), True),
        (answer([1] * 20 + [2] * 20, 0, 0.02), True),  # a near tie
        (answer([1] * 20 + [2] * 20, 20, 1.5), False),  # a fault after many right tokens
        (answer([2] * 40), False),  # a lost seed
        (answer([1] * 2), False),
    ],
)
def test_only_rounding_may_part_two_answers(other, passes):
    assert (compare(answer([1] * 40), other)[1] < 0.1) == passes
