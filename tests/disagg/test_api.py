"""The HTTP API, on one server with two workers of each role. In this model a token is a byte."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import psutil
import pydantic
import pytest

from router.api.completions import schema
from router.text import grammar_trial
from tests.checkpoints import EOS, VOCABULARY, prompt, tiny
from tests.live import frozen, until
from tests.local import local

pytestmark = pytest.mark.server

CONFIG = {
    "max_num_tokens": 32,
    "kv_cache_config": {"tokens_per_block": 8},
    "context_servers": {"kv_cache_config": {"max_tokens": 200}},
    "generation_servers": {"kv_cache_config": {"max_tokens": 400}},
}
CHAT, HELLO = "/v1/chat/completions", [{"role": "user", "content": "Hello"}]
OTHER_STOP = 1
DIG = {"type": "function", "function": {"name": "dig"}}
LISTED = {"name": "dig", "parameters": {"type": "array"}, "strict": True}


class Hole(pydantic.BaseModel):
    soil: Literal["clay", "sand", "löss"]
    depths: list[Literal[1, 2, 3]] = pydantic.Field(min_length=2, max_length=4)


def formatted(definition):
    return {"type": "json_schema", "json_schema": {"schema": definition, "strict": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("api"), dirs_exist_ok=True)
    defaults = {"eos_token_id": [EOS, OTHER_STOP], "top_k": 1, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with local(folder, config=CONFIG, context=2, generation=2) as server:
        yield server
        server.drains()
        assert not server.total("transfers_failed")


def ids(server, text):
    return server.post("/tokenize", prompt=text)["tokens"]


def both_ways(server, prompt, **body):
    """The only choice of an answer, which must be the same when it is streamed."""
    whole = server.complete(prompt, **body)
    *chunks, last = server.stream(prompt, stream_options={"include_usage": True}, **body)
    (choice,), parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
    assert [p["finish_reason"] for p in parts] == [None] * len(parts[1:]) + [
        choice["finish_reason"]
    ]
    for answer in (whole, last):
        assert answer["usage"]["completion_tokens"] == len(choice["token_ids"])
    return choice


def spelling(server, text):
    """Options that make the model write these distinct bytes first."""
    bias = {token: 100 - 20 * rank for rank, token in enumerate(ids(server, text))}
    return {"logit_bias": bias, "repetition_penalty": 100, "max_tokens": len(bias)}


def test_the_small_routes(server):
    assert [model.id for model in server.openai.models.list()] == [server.model]
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/version").json()["version"]
    assert server.post("/detokenize", tokens=ids(server, "né 😀"))["prompt"] == "né 😀"
    templated = server.post("/tokenize", messages=HELLO)
    assert templated["count"] == server.post(CHAT, messages=HELLO)["usage"]["prompt_tokens"]
    assert server.http.get("/nowhere").json()["error"]["message"] == "Not Found: /nowhere"


def test_every_worker_gets_work_and_every_answer_has_parity(server):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: server.complete(prompt(n)), range(100, 124)))
    for length, answer in zip(range(100, 124), answers, strict=True):
        assert answer["choices"] == server.complete(prompt(length))["choices"]
    server.check(prompt(111))
    assert all(worker["tokens_computed"] for worker in server.workers().values())


def test_a_list_of_prompts_gives_n_choices_each_in_order(server):
    texts, options = ["one", "three"], {"n": 4, "seed": 3, "temperature": 1, "top_k": 0}
    answer = server.complete(texts, **options)
    assert (
        answer["choices"] == server.complete([ids(server, t) for t in texts], **options)["choices"]
    )
    assert [choice["index"] for choice in answer["choices"]] == list(range(8))
    assert len({tuple(choice["token_ids"]) for choice in answer["choices"]}) == 8
    assert answer["choices"][4]["text"] == server.complete("three", **options)["choices"][0]["text"]
    assert answer["usage"]["prompt_tokens"] == 8


def test_cached_tokens_are_those_that_were_not_computed(server):
    cached = []
    server.drains()
    for _ in range(3):
        before = server.total("tokens_computed")
        usage = server.complete(prompt(41, seed=9), max_tokens=1)["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
        # The decoder passes the token on too, and may be heard before the prefiller is.
        until(lambda before=before: server.total("tokens_computed") > before)
        server.drains()
        assert server.total("tokens_computed") - before == 41 - cached[-1]
    assert (cached[0], cached[2]) == (0, 40)


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_very_short_answers(server, max_tokens):
    choice = both_ways(server, prompt(20), max_tokens=max_tokens)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (max_tokens, "length")
    server.check(prompt(20), max_tokens)


@pytest.mark.parametrize("stop", [EOS, OTHER_STOP])
def test_stop_tokens_come_from_the_generation_config(server, stop):
    options = {"logit_bias": {stop: 100}, "max_tokens": 5}
    choice = both_ways(server, "a", **options)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [stop], "stop")
    assert both_ways(server, "a", ignore_eos=True, **options)["token_ids"] == [stop] * 5
    assert both_ways(server, "a", min_tokens=2, **options)["token_ids"].index(stop) == 2


def test_sampling_defaults_come_from_the_generation_config(server):
    def text(**options):
        return server.post(prompt="a", seed=1, **options)["choices"][0]["text"]

    assert text() == text(temperature=0) != text(top_k=-1)


@pytest.mark.parametrize(
    ("options", "text", "finish"),
    [
        ({"stop": "xy"}, "", "stop"),
        ({"stop": ["yz", "q", ""]}, "x", "stop"),
        ({"stop": "y", "include_stop_str_in_output": True}, "xy", "stop"),
        ({"stop": "yzq"}, "xyz", "length"),
        ({"stop": "x", "min_tokens": 1}, "xyz", "length"),
    ],
)
def test_stop_strings(server, options, text, finish):
    choice = both_ways(server, "a", **spelling(server, "xyz"), **options)
    assert (choice["text"], choice["finish_reason"]) == (text, finish)


def test_stop_token_ids(server):
    choice = both_ways(server, "a", **spelling(server, "xyz"), stop_token_ids=ids(server, "y"))
    assert (choice["text"], choice["finish_reason"]) == ("x", "stop")


def test_a_character_may_span_the_first_two_tokens(server):
    assert both_ways(server, "a", **spelling(server, "é!"))["text"] == "é!"
    answer = server.post(
        CHAT, messages=HELLO, logprobs=True, top_logprobs=2, **spelling(server, "é")
    )
    entries = answer["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "é"
    assert [len(entry["top_logprobs"]) for entry in entries] == [2, 2]


def test_null_is_as_good_as_omitted(server):
    for route, kind, body in [
        ("/v1/completions", schema.Completion, {"prompt": "a"}),
        (CHAT, schema.Chat, {"messages": HELLO}),
    ]:
        nulls = dict.fromkeys([*kind.model_fields, "tools", "suffix", "user"])
        assert (
            server.post(route, **nulls | body)["choices"] == server.post(route, **body)["choices"]
        )
    usage = server.post(CHAT, messages=HELLO, max_completion_tokens=3, ignore_eos=True)["usage"]
    assert usage["completion_tokens"] == 3


def test_content_parts_read_as_their_text(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    said = [[{"role": "user", "content": content}] for content in (parts, "one\ntwo")]
    assert server.post("/tokenize", messages=said[0]) == server.post("/tokenize", messages=said[1])


def test_chat_template_kwargs_reach_the_template(server):
    options = {"messages": HELLO, "chat_template_kwargs": {"opening": "Well"}}
    tokens = server.post("/tokenize", **options)["tokens"]
    assert tokens == server.post("/tokenize", messages=HELLO)["tokens"] + ids(server, "Well")
    assert server.post(CHAT, max_tokens=1, **options)["usage"]["prompt_tokens"] == len(tokens)


def test_the_clients_parse_every_sample_into_the_schema(server):
    options = {"model": server.model, "messages": HELLO, "response_format": Hole, "n": 4, "seed": 1}
    options |= {"extra_body": {"top_k": 0}}

    async def streamed():
        async with (
            openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
            client.chat.completions.stream(**options) as stream,
        ):
            return await stream.get_final_completion()

    before = server.total("bytes_received")
    answers = [server.openai.chat.completions.parse(**options), asyncio.run(streamed())]
    whole, joined = ([choice.message.parsed for choice in answer.choices] for answer in answers)
    assert whole == joined and all(isinstance(hole, Hole) for hole in whole)
    assert len(set(map(repr, whole))) > 1 and server.total("bytes_received") > before


def test_a_completion_follows_a_schema_too(server):
    options = {"response_format": formatted(Hole.model_json_schema()), "max_tokens": 300}
    choice = both_ways(server, ids(server, "é?"), echo=True, **options)
    assert Hole.model_validate_json(choice["text"].removeprefix("é?"))
    choice = both_ways(server, "a", response_format={"type": "json_object"}, max_tokens=1)
    assert (choice["text"], choice["finish_reason"]) == ("{", "length")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": prompt(200)}, "prompt"),  # only the context workers could never hold it
        ({"prompt": prompt(100), "max_tokens": 301}, "max_tokens"),
        ({"prompt": "a" * 10**6}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [VOCABULARY]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"stop_token_ids": [10**30]}, "stop_token_ids"),
        ({"stop_token_ids": list(range(VOCABULARY)), "min_tokens": 1}, "stop_token_ids"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"n": 0}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"temprature": 1}, "temprature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"n": 129}, "n"),
        ({"prompt": prompt(100), "n": 128, "echo": True, "logprobs": 20}, "echo"),
        ({"prompt": ["a"] * 1025}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "n"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": formatted({"type": "text"})}, "response_format"),
        ({"response_format": formatted({"$ref": "#/nowhere"})}, "response_format"),
        ({"response_format": formatted({"enum": list(range(40_000))})}, "response_format"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 1}, "min_tokens"),
        ({"tools": [DIG]}, "tools"),
        ({"messages": HELLO, "tools": [DIG, DIG]}, "tools"),
        ({"messages": HELLO, "tools": [{"function": LISTED}]}, "tools"),
        ({"messages": HELLO, "tools": [{"function": {"name": 'a"b'}}]}, "tools"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HELLO, "tool_choice": DIG}, "tool_choice"),
        ({"messages": HELLO, "tools": [DIG], "tool_choice": "any"}, "tool_choice"),
        (
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "chat_template_kwargs",
        ),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(server, body, param, stream):
    route, body = (
        (CHAT, body) if "messages" in body else ("/v1/completions", {"prompt": "a"} | body)
    )
    response = server.http.post(route, json=body | {"stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["param"].split(".")[0]) == (400, param)
    assert param in error["message"]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 10**5, 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "top_p": NaN}', 400),
        (b" " * (17 << 20), 413),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused(server, content, status):
    response = server.http.post("/v1/completions", content=content)
    assert response.status_code == status and response.json()["error"]["message"]


def test_a_queue_of_bad_schemas_holds_up_no_other_request(server, monkeypatch):
    real, began, gate = grammar_trial.compiles, threading.Event(), threading.Event()

    def compiles(grammars):
        began.set()
        gate.wait()
        return real(grammars)

    good = {"prompt": "a", "max_tokens": 1, "response_format": formatted({"type": "integer"})}
    server.post(**good)
    bad = good | {"response_format": formatted({"type": "strng"})}
    monkeypatch.setattr(grammar_trial, "compiles", compiles)
    with contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        clients = [stack.enter_context(server.connect(bad)) for _ in range(48)]
        assert began.wait(60)
        server.post(**good)  # No schema's check can end meanwhile.
        for client in clients[2:]:
            client.close()
        gate.set()
        assert all(client.recv(999).startswith(b"HTTP/1.1 400") for client in clients[:2])


def test_another_model_is_not_found(server):
    with pytest.raises(openai.NotFoundError, match="'gpt-4' is not served"):
        server.openai.completions.create(model="gpt-4", prompt="a")


def test_clients_that_leave_free_everything(server):
    host, port = server.url.removeprefix("http://").split(":")
    for round_ in range(4):
        before, sockets = server.total("tokens_computed"), []
        for i in range(300):
            request = {"prompt": prompt(150, i), "max_tokens": 250, "ignore_eos": True}
            body = json.dumps(request | {"stream": bool((i + round_) % 2)})
            head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\n"
            head += f"Content-Length: {len(body)}\r\n\r\n"
            sockets.append(socket.create_connection((host, port)))
            sockets[-1].sendall((head + body).encode())
        until(lambda: server.total("waiting") > 200)
        for client in sockets:
            client.close()
        server.drains()
        assert server.total("tokens_computed") - before < 100 * 400
    server.check(prompt(30))


def test_idle_workers_use_almost_no_cpu_and_still_answer(server):
    server.drains()
    workers = [
        psutil.Process(pid) for worker in server.workers().values() for pid in worker["pids"]
    ]
    before = [sum(worker.cpu_times()[:2]) for worker in workers]
    time.sleep(5)
    assert all(sum(w.cpu_times()[:2]) - b < 0.25 for w, b in zip(workers, before, strict=True))
    server.check(prompt(30))


def test_status_and_chat_commands(server):
    def run(*arguments, typed=""):
        command = [sys.executable, "-m", "disagg", *arguments, "--url", server.url]
        return subprocess.run(
            command, input=typed, capture_output=True, text=True, check=True
        ).stdout

    assert [line.split()[0] for line in run("status").splitlines()[1:]] == list(server.workers())
    said = server.post(CHAT, messages=HELLO)["choices"][0]["message"]["content"]
    printed = run("chat", typed="Hello\n")
    assert list(filter(str.isalnum, printed)) == list(filter(str.isalnum, said))
    assert "\x1b" not in printed and printed == run("chat", "Hello")


def test_a_chat_with_no_limit_is_served_by_a_context_worker_with_a_smaller_cache(server):
    workers = server.workers().values()
    with frozen(*(pid for w in workers if w["role"] == "generation" for pid in w["pids"])):
        until(lambda: sum(w["state"] == "ready" for w in server.workers().values()) == 2)
        usage = server.post(CHAT, messages=HELLO, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == 200
    until(server.is_whole)
