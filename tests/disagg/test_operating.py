"""Scaling, overload and the API key, on one server."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.checkpoints import prompt
from tests.disagg.test_history import events
from tests.live import live, roomy, samples, until

pytestmark = pytest.mark.server

KEY, MOST_CHOICES = "s3cret", 32
ADMIN = "sesame"
SAMPLED = {"temperature": 1, "seed": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    config = {"max_open_choices": MOST_CHOICES, "kv_cache_config": {"max_tokens": 65_536}}
    config["router"] = {"type": "round_robin"}  # so that a new worker, with no cache, gets work
    with live(
        roomy("llama"), config=config, split="always", api_key=KEY, admin_key=ADMIN
    ) as server:
        yield server
        server.drains()


def scale(server, *flags):
    command = [sys.executable, "-m", "disagg", "scale", "--url", server.url, *flags]
    environment = os.environ | {"DISAGG_API_KEY": KEY, "DISAGG_ADMIN_KEY": ADMIN}
    done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    assert done.stderr.startswith("scaling began\n")
    assert server.is_whole()
    return sorted(server.workers())


@contextlib.contextmanager
def load(server, clients=4):
    """Long answers, back to back, which must all be what they were before."""
    done, options = threading.Event(), SAMPLED | {"max_tokens": 600, "n": 2}

    def ask(tokens, expected):
        while not done.is_set():
            assert samples([server.complete(tokens, **options)]) == expected

    prompts = [prompt(40 + client) for client in range(clients)]
    answers = [samples([server.complete(tokens, **options)]) for tokens in prompts]
    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(ask, prompts, answers)
        try:
            yield
        finally:
            done.set()
        list(results)


def test_both_roles_scale_up_and_down_under_load(server):
    with load(server):
        names = scale(server, "--context", "2", "--generation", "2")
        assert names == ["context-0", "context-1", "generation-0", "generation-1"]
        until(lambda: server.workers()["context-1"]["bytes_sent"])
        until(lambda: server.workers()["generation-1"]["running"])
        leaving = [server.workers()[name]["pids"][0] for name in ("context-1", "generation-1")]
        assert scale(server, "--context", "1", "--generation", "1") == ["context-0", "generation-0"]
        until(lambda: not any(map(psutil.pid_exists, leaving)))
    server.drains()
    assert not server.total("transfers_failed")
    life = ["began loading", "became ready", "began draining", "left"]
    assert events(server, "context-1") == events(server, "generation-1") == life


@pytest.mark.skipif(psutil.virtual_memory().total > 256 << 30, reason="they might fit")
def test_more_workers_than_the_memory_holds_are_refused_before_any_starts(server):
    refused = server.http.put(
        "/scale", json={"generation": 1024}, headers={"Authorization": f"Bearer {ADMIN}"}
    )
    assert refused.status_code == 409 and "too little memory" in refused.text
    assert len(server.workers()) == 2


def test_a_client_that_stops_reading_is_set_aside_and_loses_nothing(server):
    options = SAMPLED | {"n": 16, "max_tokens": 1000}
    expected = samples([server.complete(prompt(10), **options)])
    server.drains()
    computed = server.total("tokens_computed")
    # The alternatives make it far more than the kernel's buffers hold.
    stream = server.stream(prompt(10), logprobs=20, **options)
    first = next(stream)
    server.drains()
    assert server.total("tokens_computed") - computed < 14_000
    server.check(prompt(30))
    assert samples(itertools.chain([first], stream)) == expected


def test_a_full_server_says_when_to_try_again(server):
    options = SAMPLED | {"n": MOST_CHOICES, "max_tokens": 2000, "logprobs": 20}
    with contextlib.closing(server.stream(prompt(10), **options)) as stream:
        next(stream)
        refused = server.http.post("/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["code"] == "rate_limit_exceeded"
        assert server.http.get("/health").status_code == 200
    until(lambda: server.http.post("/tokenize", json={"prompt": "a"}).status_code == 200)
    server.check(prompt(30))


def test_a_request_whose_body_comes_late_does_not_slip_into_a_full_server(server):
    options = SAMPLED | {"n": MOST_CHOICES, "max_tokens": 2000, "logprobs": 20}
    body, address = b'{"prompt": "a"}', httpx.URL(server.url)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((address.host, address.port)) as late:
        late.sendall(head.encode())
        assert late.recv(999).startswith(b"HTTP/1.1 100")
        with contextlib.closing(server.stream(prompt(10), **options)) as stream:
            next(stream)
            late.sendall(body)
            assert late.recv(999).startswith(b"HTTP/1.1 429")
    until(lambda: server.http.post("/tokenize", json={"prompt": "a"}).status_code == 200)


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY])
def test_the_key_guards_every_route_but_health(server, header):
    routes = {
        "GET": "/v1/models /v1/models/a /version /cluster_info /metrics /perf_metrics /unknown",
        "POST": "/v1/completions /v1/chat/completions /tokenize /detokenize",
        "PUT": "/scale",
    }
    headers = {"Authorization": header} if header else {}
    with httpx.Client(
        base_url=server.url, headers=headers, trust_env=False, timeout=None
    ) as stranger:
        assert stranger.get("/health").status_code == 200
        for method, paths in routes.items():
            for path in paths.split():
                refused = stranger.request(method, path)
                assert refused.status_code == 401, path
                assert refused.json()["error"]["code"] == "invalid_api_key"
