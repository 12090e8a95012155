"""Whatever one request asks for, it is answered rightly or refused, and no other is harmed."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.client import EventParser
from router.request import SamplingParams
from router.text import grammar_trial
from router.text.tokenizer import Tokenizer
from tests.checkpoints import EOS, VOCABULARY, prompt, tiny, vocabulary
from tests.live import Live, samples, until
from tests.local import local

pytestmark = pytest.mark.server

BYSTANDER = {"max_tokens": 24, "temperature": 1, "seed": 3, "ignore_eos": True}
PATTERNS = ["[ab]{2,6}", "a+b", "", "é\t?", "(ab|7){3}"]


def some(*values):
    return st.sampled_from(values)


TOKENS = st.one_of(some(0, EOS, 67, 68, VOCABULARY - 1), st.integers(0, VOCABULARY - 1))
TEXTS = st.one_of(st.text("ab7 \t\né\0\u0004", max_size=3), some("</s>", "😀" * 256))
SHARES = st.one_of(some(0, 5e-324, 1e-30, 1), st.floats(0, 1))
FIELDS = {
    "n": some(1, 2, 9),
    "max_tokens": st.integers(1, 8),
    "min_tokens": st.integers(0, 3),
    "seed": some(-(2**63), -1, 0, 2**64 - 1),
    "temperature": st.one_of(some(0, 5e-324, 1e-5, 100), st.floats(0, 2)),
    "top_p": SHARES,
    "top_k": some(-1, 0, 1, 2, VOCABULARY, 2**31 - 1),
    "min_p": SHARES,
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": some(0.01, 1, 1.3, 100),
    "logit_bias": st.dictionaries(TOKENS, some(-100, 0, 1e-30, 100), max_size=4),
    "stop": st.lists(TEXTS, max_size=2),
    "stop_token_ids": st.lists(TOKENS, max_size=3) | st.just(list(range(1, VOCABULARY))),
    "include_stop_str_in_output": st.booleans(),
    "ignore_eos": st.booleans(),
    "skip_special_tokens": st.booleans(),
    "allowed_token_ids": st.lists(TOKENS, min_size=1, max_size=4),
    "bad_words": st.lists(TEXTS, max_size=3),
    "truncate_prompt_tokens": some(-1, 0, 1, 2**70),
    "prompt_logprobs": some(0, 20),
    "thinking_token_budget": some(0, 1, 2**70),
    "priority": some(-(2**31), 0, 2**31 - 1),
    "cache_salt": TEXTS,
}
OTHER_FIELDS = {
    "logprobs": some(0, 20),
    "echo": st.booleans(),
    "stream": st.booleans(),
    "guided_regex": some(*PATTERNS),
}
PROMPTS = st.lists(st.lists(TOKENS, min_size=1, max_size=40), min_size=1, max_size=2)
BODIES = st.fixed_dictionaries({"prompt": PROMPTS}, optional=FIELDS | OTHER_FIELDS)


@pytest.fixture(scope="module")
def server():
    tenants = [{"name": "first", "api_key": "1"}, {"name": "second", "api_key": "2"}]
    with local(tiny("llama"), config={"tenants": tenants, "admin_key": "0"}) as server:
        yield server
        admin = Live(server.url, server.model, None, "0")
        admin.drains()
        assert admin.is_whole() and not admin.total("transfers_failed")


def answers(response):
    """Each choice's tokens and why it ended, or else the error."""
    is_stream = "event-stream" in response.headers["content-type"]
    events = EventParser().feed(response.content) if is_stream else [response.content]
    chunks = [json.loads(event) for event in events]
    if error := chunks[-1].get("error"):
        return [], error
    reasons = {c["index"]: c["finish_reason"] for chunk in chunks for c in chunk["choices"]}
    return [(tokens, reasons[index]) for index, tokens in samples(chunks).items()], None


def check_constraints(body, tokens, reason):
    stops = {*body.get("stop_token_ids", []), *([] if body.get("ignore_eos") else [EOS])}
    pattern = body.get("guided_regex")
    written = tokens[:-1] if pattern is not None and tokens[-1] in stops else tokens
    text = b"".join(vocabulary(tiny("llama")).tokens[token] for token in written if token > EOS)
    assert set(written) <= set(body.get("allowed_token_ids", written))
    assert not stops & set(tokens[: body.get("min_tokens", 0)])
    assert not any(word and word.encode() in text for word in body.get("bad_words", []))
    is_cut = reason == "length" or body.get("stop") or body.get("stop_token_ids")
    assert pattern is None or is_cut or re.fullmatch(pattern, text.decode())


def test_the_property_draws_every_sampling_field():
    assert FIELDS.keys() == SamplingParams.model_fields.keys()


def test_any_sampling_fields_together_are_obeyed_or_refused_beside_a_bystander(server):
    expected = samples(server.stream(prompt(20), **BYSTANDER))

    @settings(max_examples=150)
    @given(BODIES)
    def check(body):
        bystander = server.stream(prompt(20), **BYSTANDER)
        first = next(bystander)
        # With no seed, the router would draw one, and no run could be repeated.
        sent = {"seed": 0, "return_token_ids": True} | body
        response = server.http.post("/v1/completions", json=sent)
        assert samples([first, *bystander]) == expected
        choices, error = answers(response)
        assert error is None or (error["type"] == "invalid_request_error" and error["param"])
        assert error or len(choices) == len(body["prompt"]) * body.get("n", 1)
        for tokens, reason in choices:
            check_constraints(body, tokens, reason)

    check()


def test_the_router_reads_what_prompts_share_once_and_stops_when_the_client_leaves(
    server, monkeypatch
):
    real, encoded, gate = Tokenizer.encode, [], threading.Event()
    second = {"Authorization": "Bearer 2"}

    def encode(tokenizer, text, *arguments):
        encoded.append(text)
        if text == "held":
            gate.wait(60)
        return real(tokenizer, text, *arguments)

    def open_choices():
        tenants = server.http.get("/cluster_info", headers=second).json()["tenants"]
        return tenants[0]["open_choices"]

    monkeypatch.setattr(Tokenizer, "encode", encode)
    body = {"prompt": ["hi", "hi", "held", "late"], "bad_words": ["word"]}
    data = json.dumps(body)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer 2\r\n"
    clients = [server.connect() for _ in range(8)]
    for client in clients:
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
    until(lambda: encoded.count("held") == 4 and open_choices() == 8)
    server.check(prompt(9))  # Another tenant is served while those hold their threads.
    for client in clients:
        client.close()
    until(lambda: not open_choices())
    gate.set()
    server.http.post("/tokenize", json={"prompt": "after"}, headers=second)
    assert (encoded.count("word"), encoded.count("late")) == (4, 0)


@pytest.mark.parametrize("streams", [False, True])
def test_an_answer_that_breaks_what_no_grammar_can_enforce_is_an_error(server, streams):
    def ask(items):
        schema = {"type": "array", "prefixItems": items, "items": False, "minItems": 2}
        body = {"prompt": "a", "max_tokens": 200, "stream": streams, "return_token_ids": True}
        body["seed"] = 0
        body["guided_json"] = schema | {"uniqueItems": True}
        return answers(server.http.post("/v1/completions", json=body))

    ((_, reason),), _ = ask([{"const": 1}, {"const": 2}])
    _, error = ask([{"const": 1}, {"const": 1}])
    assert reason == "stop" and "it breaks uniqueItems" in error["message"]


def test_one_tenants_slow_grammar_does_not_hold_up_anothers(server, monkeypatch):
    real, began, gate = grammar_trial.compiles, threading.Event(), threading.Event()

    def compiles(grammars):
        if "slow" in grammars[0]:
            began.set()
            gate.wait()
        return real(grammars)

    monkeypatch.setattr(grammar_trial, "compiles", compiles)
    second = Live(server.url, server.model, None, "2")
    with ThreadPoolExecutor(2) as clients:
        slow = clients.submit(second.complete, "a", guided_choice=["slow"])
        began.wait()
        quick = clients.submit(server.complete, "a", guided_choice=["quick"])
        try:
            assert quick.result(60)["choices"][0]["text"] == "quick"
        finally:
            gate.set()
    assert slow.result()["choices"][0]["text"] == "slow"
