"""Real servers, and clients of them."""

import contextlib
import json
import time

import httpx
import openai

import disagg
from tests import checkpoints


class Live:
    def __init__(self, url, model):
        self.url, self.model = url, str(model)
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def workers(self):
        return {worker["id"]: worker for worker in self.http.get("/cluster_info").json()["workers"]}

    def total(self, counter):
        return sum(worker[counter] for worker in self.workers().values())

    def post(self, route="/v1/completions", **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt, **body):
        return self.post(prompt=prompt, **{"temperature": 0, "return_token_ids": True} | body)

    def stream(self, prompt, **body):
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True, "stream": True} | body
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200
            unread = b""
            for data in response.iter_bytes():
                *events, unread = (unread + data).split(b"\n\n")
                yield from (json.loads(e[6:]) for e in events if e != b"data: [DONE]")

    def check(self, prompt, max_tokens=12):
        """The answer is transformers'."""
        (choice,) = self.complete(prompt, max_tokens=max_tokens, logprobs=0)["choices"]
        scores = choice["logprobs"]["token_logprobs"]
        checkpoints.assert_matches(self.model, prompt, choice["token_ids"], scores)

    def drains(self):
        held = ("running", "waiting", "blocks_in_use", "slots_in_use", "transfers_in_flight")
        until(lambda: not any(w[key] for w in self.workers().values() for key in held))


def until(condition, timeout_s=60):
    """Wait for something that another process will bring about."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextlib.contextmanager
def live(model, **options):
    with disagg.serve(model, port=0, **options) as server:
        client = Live(server.url, model)
        with client.http, client.openai:
            yield client
