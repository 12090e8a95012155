"""The only worker freezes, and then so does its replacement."""

import contextlib

import openai
import psutil
import pytest

from tests.checkpoints import prompt
from tests.live import frozen, live, roomy, until

pytestmark = pytest.mark.server

DEADLINES = {"suspect_after_ms": 2000, "replace_after_ms": 4000, "wait_for_worker_ms": 1000}


def starting(server):
    """The pids of ranks that are not serving yet. Ray names a process after its call."""
    pids = []
    for process in psutil.Process(server.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            if process.cmdline()[0].strip().endswith(("RankActor.handshake", "RankActor.load")):
                pids.append(process.pid)
    return pids


def test_requests_wait_a_bounded_time_and_service_returns():
    with live(roomy("llama"), context=0, config={"recovery_config": DEADLINES}) as server:
        (worker,) = server.workers().values()
        options = {"model": server.model, "prompt": prompt(9), "stream": True}
        stream = server.openai.completions.create(
            **options, max_tokens=4000, extra_body={"ignore_eos": True}
        )
        next(stream)
        with frozen(*worker["pids"]):
            with pytest.raises(openai.APIError, match="No worker could take this request in 1 s"):
                list(stream)
            assert server.http.get("/health").status_code == 503
            with pytest.raises(openai.InternalServerError, match=r"503.*No worker became ready"):
                server.openai.completions.create(**options)
            (second,) = until(lambda: starting(server))
            with frozen(second):
                until(lambda: not psutil.pid_exists(second))
                server.replaces(worker)
        assert server.http.get("/health").status_code == 200
        server.check(prompt(30))
        server.drains()


def test_the_wait_for_a_replacement_grows_only_while_workers_die_young():
    from disagg.cluster.supervisor import Backoff

    lives_s = [5] * 8 + [100, 5]
    assert list(map(Backoff().wait_s, lives_s)) == [0, 1, 2, 4, 8, 16, 30, 30, 0, 1]
