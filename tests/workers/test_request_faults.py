"""Requests that the router would refuse, sent straight to real engines."""

import pytest

from tests.checkpoints import VOCABULARY, prompt, tiny
from tests.rig import Rig
from workers.runner.masks import MaskedOutput

pytestmark = pytest.mark.server

FAULTY = [
    {"prompt": []},
    {"prompt": [VOCABULARY]},
    {"max_tokens": 0},
    {"n": 300},
    {"logprobs": -5},
    {"logit_bias": {2**30: 1.0}},
    {"min_tokens": 2**40},
    {"allowed_tokens": [2**30]},
]


@pytest.mark.parametrize("ranks", [{}, {"pipeline_parallel": 2}])
def test_a_request_that_raises_fails_alone(ranks, caplog):
    with Rig(tiny("llama"), **ranks) as rig:
        bystander = rig.ask(prompt(12), 30)
        faulty = [rig.ask(**{"prompt": prompt(9)} | fields) for fields in FAULTY]
        later = rig.answer(prompt(15))
    assert [ask.error().status for ask in faulty] == [500] * len(FAULTY)
    assert "OverflowError was raised" in caplog.text
    rig.check(bystander)
    rig.check(later)


def test_an_error_in_the_middle_of_an_answer_fails_that_request_alone(monkeypatch, caplog):
    real = MaskedOutput.extend
    calls = iter(range(5))

    def extend(output, tokens):
        if next(calls, None) is None:
            raise KeyError("a user's text")
        real(output, tokens)

    monkeypatch.setattr(MaskedOutput, "extend", extend)
    with Rig(tiny("llama"), aggregated=True, overlap=True) as rig:
        faulty = rig.ask(prompt(9), 30, bad_words=[b"a"])
        bystander = rig.answer(prompt(12), 30)
    assert len(faulty.outputs[0]) == 4 and faulty.error().status == 500
    assert (
        "KeyError was raised" in caplog.text and "a user's text" not in caplog.text.split("\n")[0]
    )
    rig.check(bystander)
