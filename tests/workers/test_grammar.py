"""Grammars in real engines. In these models a token is a byte."""

import re
import subprocess
import sys

import pytest
import tokenizers

from tests.checkpoints import EOS, prompt, tiny, vocabulary
from tests.rig import Rig
from workers.protocol import Role
from workers.settings import DecodingType, Speculation
from workers.steps import Compiled

pytestmark = pytest.mark.server

PATTERN = r"[ab]{3}-[0-9]{20,30}(x|yz)"
CODE = {"grammar": f"start: /{PATTERN}/", "stop_tokens": frozenset([EOS])}
WARM = {"temperature": 1.0, "seed": 5}


def tokens_of(text):
    return [vocabulary(tiny("llama")).tokens.index(bytes([byte])) for byte in text.encode()]


def texts(ask):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny("llama") / "tokenizer.json"))
    return [tokenizer.decode(output) for output in ask.outputs]


@pytest.fixture(scope="module")
def expected():
    with Rig(tiny("llama"), aggregated=True, overlap=False) as rig:
        asks = [rig.answer(prompt(20, i), 60, n=3, **CODE, **WARM) for i in range(4)]
    for ask in asks:
        assert all(re.fullmatch(PATTERN, text) for text in texts(ask))
        assert len(set(texts(ask))) == 3 and all(output[-1] == EOS for output in ask.outputs)
        rig.check(ask, greedy=False)  # Log-probabilities stay the model's own.
    return [ask.outputs for ask in asks]


@pytest.mark.parametrize("ranks", [{}, {"pipeline_parallel": 2}])
def test_a_grammar_holds_across_kv_transfer_forks_overlap_and_preemption(expected, ranks):
    with Rig(tiny("llama"), generation={"cache_tokens": 128} | ranks, overlap=True) as rig:
        asks = [rig.ask(prompt(20, i), 60, n=3, **CODE, **WARM) for i in range(4)]
        free = rig.answer(prompt(9), 40)
        status = rig.status(Role.GENERATION)
    assert [ask.outputs for ask in asks] == expected
    assert status.preemptions and status.bytes_received
    rig.check(free)


def test_a_grammar_holds_across_a_workers_death(expected):
    with Rig(tiny("llama")) as rig:
        ask = rig.ask(prompt(20, 0), 60, n=3, **CODE, **WARM)
        rig.run(lambda: min(map(len, ask.outputs)) > 6)
        rig.send(rig.health.give_up(rig.dispatcher.registry.workers[Role.GENERATION]))
    assert ask.outputs == expected[0]


@pytest.mark.parametrize("grammar", ["start: (", '{"grammars": 1}', 'start: "a" <[9999]>'])
def test_a_grammar_that_fails_ends_its_request_in_an_error_and_no_other(grammar):
    with Rig(tiny("llama")) as rig:
        stoppable = rig.ask(prompt(9), **CODE | {"grammar": grammar}, **WARM)
        unstoppable = rig.ask(prompt(9), grammar=grammar, **WARM)
        other = rig.answer(prompt(12))
    for failed in (stoppable, unstoppable):
        assert failed.outputs == [[]] and "too complex to follow" in str(failed.error())
    rig.check(other)


@pytest.mark.usefixtures("always_drafts")
@pytest.mark.parametrize(
    "options", [{"overlap": True}, {"speculation": Speculation(DecodingType.NGRAM, 4)}]
)
def test_an_answer_that_runs_out_of_tokens_fails_at_that_very_token(options):
    (letter,) = tokens_of("a")
    rules = {"allowed_tokens": [letter], "bad_words": [b"a" * 12], "stop_tokens": frozenset([EOS])}
    with Rig(tiny("llama"), **options) as rig:
        ask = rig.ask([letter] * 20, 40, n=2, **rules)
        other = rig.answer(prompt(12))
    assert max(ask.outputs) == [letter] * 11
    assert "no token satisfies allowed_token_ids and bad_words" in str(ask.error())
    rig.check(other)


def test_streams_go_on_while_a_grammar_is_compiled():
    with Rig(tiny("llama"), aggregated=True) as rig:
        rig.hold = lambda _, event: isinstance(event, Compiled)
        constrained, free = rig.ask(prompt(9), 60, **CODE), rig.ask(prompt(12), 30)
        rig.run(lambda: rig.held and not free.job.attempts)
        assert not constrained.outputs[0]
        rig.release()
    assert re.fullmatch(PATTERN, *texts(constrained))


def test_the_engine_imports_neither_llguidance_nor_transformers():
    code = "import sys, workers.assemble; print({'llguidance', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
