"""A request's prompts share their rules: on the wire, in the engine and on the ranks."""

import pytest

from tests.checkpoints import prompt, tiny
from tests.rig import Rig
from workers.protocol import Prefill, Role, Submit
from workers.steps import Compile, Forward, Release

pytestmark = pytest.mark.server

RULES = {"allowed_tokens": list(range(40, 200)), "bad_words": [b"xyz"], "logit_bias": {50: 1.0}}


def carried(messages):
    return [not message.request.sampling.rules.is_omitted for message in messages]


def obeys(ask):
    output = [token.token for token in ask.tokens()]
    return len(output) == 8 and set(output) <= set(RULES["allowed_tokens"])


def pass_ticks(rig, count=5):
    for _ in range(count):
        rig.skip(0.5)


def test_rules_are_sent_compiled_and_held_once_and_then_forgotten():
    with Rig(tiny("llama")) as rig:
        asks = [rig.ask(prompt(9, seed), **RULES) for seed in range(6)]
        rig.run(lambda: len(rig.seen(Role.GENERATION, Submit)) == 6)
        held = rig.engines[Role.GENERATION].scheduler.requests.to_decode()
        assert len({id(sequence.request.sampling.rules) for sequence in held}) == 1
        rig.drain()
        pass_ticks(rig)
    assert all(map(obeys, asks))
    assert carried(rig.seen(Role.GENERATION, Submit)) == [True] + [False] * 5
    assert carried(rig.seen(Role.CONTEXT, Prefill)) == [True] + [False] * 5
    for role, engine in rig.engines.items():
        rows = [row for step in rig.seen(role, Forward) for row in step.new_rows]
        assert not any(row.sampling.rules.is_masked for row in rows)
        assert len(rig.seen(role, Compile)) == len(rig.seen(role, Release)) == 1
        assert not engine.scheduler.rule_book


@pytest.mark.parametrize("late", [Submit, Prefill])
def test_a_prompt_that_comes_after_its_rules_were_forgotten_is_sent_again(late):
    with Rig(tiny("llama")) as rig:
        rig.hold = lambda _, event: isinstance(event, late) and carried([event]) == [False]
        first, second = (rig.ask(prompt(9, seed), **RULES) for seed in range(2))
        rig.run(lambda: not first.job.attempts)
        rig.run(lambda: not rig.status(Role.GENERATION).running)
        pass_ticks(rig, 8)
        rig.release()
    assert obeys(second) and rig.dispatcher.recoveries == 1
