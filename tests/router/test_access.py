"""Who may change the server, and which web pages may reach one that has no key.

The application is the real one, called in this process, and no request reaches a worker.
"""

import asyncio
import contextlib
import functools
import tempfile
from pathlib import Path

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from disagg.config.merge import load
from disagg.flags import Flags
from router.api.admission import AdmissionControl
from router.api.app import create_app
from router.api.service import Service
from router.dispatch.cluster import Cluster
from router.observability.tracker import RequestTracker
from tests.router.test_dispatcher import worker
from tests.router.test_tools import Model
from workers.protocol import Role
from workers.settings import SetupError

TWO_TENANTS = {"tenants": [{"name": "a", "api_key": "k"}, {"name": "b", "api_key": "other"}]}
ANYWHERE = {"host": "0.0.0.0"}
PROXIED = {"allowed_hosts": ["LLM.example.com", "lab.example.com:8443"]}
CHROME = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140"


@functools.cache
def preprocessor():
    with tempfile.TemporaryDirectory() as folder:
        return Model(Path(folder)).preprocessor


def ask(options, method, path, headers=None, build=create_app):
    """A POST or a PUT that is let in gets a 400, since its body is not JSON."""

    async def run():
        settings = load(Flags("model", **options)).router
        with contextlib.closing(Cluster(settings, "127.0.0.1")) as cluster:
            cluster.registry.workers["generation-0"] = worker(Role.GENERATION, 0)
            tracker = RequestTracker(cluster, "model", None)
            service = Service(["model"], preprocessor(), cluster, tracker)
            transport = httpx.ASGITransport(build(service))
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:80") as c:
                return await c.request(method, path, headers=headers, content=b"{")

    return asyncio.run(run())


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize("path", ["/scale", "/model"])
@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({"api_key": "k"}, bearer("k")),
        ({"api_key": "k", "admin_key": "a"}, bearer("k")),
        ({"config": TWO_TENANTS}, {"x-api-key": "k"}),
        ({"admin_key": "a"}, {}),
        (ANYWHERE, {}),
        ({"host": "::"}, {}),
        ({"host": ""}, {}),
        (PROXIED, {}),
        ({}, {"X-Forwarded-For": "192.0.2.1"}),
    ],
)
def test_changing_the_server_needs_the_admin_key(options, headers, path):
    refused = ask(options, "PUT", path, headers)
    message = refused.json()["error"]["message"]
    assert refused.status_code == 403 and "DISAGG_ADMIN_KEY" in message
    assert ("restart it with --admin-key" in message) == ("admin_key" not in options)
    assert ask(options | {"admin_key": "a"}, "PUT", path, bearer("a")).status_code == 400


@pytest.mark.parametrize("host", [None, "localhost", "127.0.0.2", "::1"])
def test_a_server_on_loopback_with_no_key_can_be_changed(host):
    assert ask({"host": host}, "PUT", "/scale", bearer("none")).status_code == 400


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_a_new_route_that_does_more_than_read_is_the_admins(method):
    def build(service):
        route = Route("/v1/new/{name}", lambda _: Response(), methods=["GET", method])
        settings = service.cluster.registry.settings
        return AdmissionControl(
            Starlette(routes=[route]),
            settings,
            service.peers,
            lambda _, error: Response(status_code=error.status),
        )

    def status(method, key):
        options = {"api_key": "k", "admin_key": "a"}
        return ask(options, method, "/v1/new/thing", bearer(key), build).status_code

    assert [status(method, "k"), status(method, "a"), status("GET", "k")] == [403, 200, 200]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/v1/completions", 400),
        ("POST", "/v1/chat/completions", 400),
        ("POST", "/v1/responses", 400),
        ("DELETE", "/v1/responses/resp_1", 404),
        ("POST", "/v1/messages", 400),
        ("POST", "/v1/messages/count_tokens", 400),
        ("POST", "/tokenize", 400),
        ("POST", "/detokenize", 400),
        ("POST", "/v1/embeddings", 404),
        ("POST", "/v1/models", 405),
    ],
)
def test_a_tenant_is_not_asked_for_the_admin_key_elsewhere(method, path, status):
    assert ask({"api_key": "k"}, method, path, bearer("k")).status_code == status


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({}, {"Host": "evil.example:8000"}),
        ({}, {"Host": "evil.example", "Origin": "http://evil.example"}),
        ({}, {"Host": "localhost.evil.example"}),
        ({}, {"Host": "127.0.0.1.evil.example"}),
        ({}, {"Host": "192.0.2.1"}),
        ({}, {"Origin": "https://evil.example"}),
        ({}, {"Origin": "null"}),
        ({}, {"Origin": ""}),
        ({}, {"Host": "localhost:8000", "Origin": "http://localhost:3000"}),
        ({}, {"Host": "localhost:8000", "Origin": "http://localhost"}),
        ({}, {"Sec-Fetch-Site": "cross-site"}),
        ({}, {"Sec-Fetch-Site": "same-site"}),
        ({}, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}),
        ({"admin_key": "a"}, {"Origin": "https://evil.example"} | bearer("guess")),
        (ANYWHERE, {"Host": "192.0.2.1:8000", "Origin": "https://evil.example"}),
        (ANYWHERE, {"Host": "evil.example", "Origin": "http://evil.example"}),
        (ANYWHERE, {"Host": "evil.example", "Referer": "http://evil.example/"}),
        (ANYWHERE, {"Host": "evil.example", "User-Agent": CHROME}),
        (PROXIED, {"Host": "evil.example"}),
        (PROXIED, {"Host": "llm.example.com", "Origin": "https://llm.example.com:3000"}),
    ],
)
def test_another_sites_page_is_refused_by_a_server_with_no_api_key(options, headers):
    for method, path in [("POST", "/v1/completions"), ("GET", "/cluster_info")]:
        refused = ask(options, method, path, headers)
        assert refused.status_code == 403
        assert "--allowed-hosts" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({}, {}),
        ({}, {"Host": "LOCALHOST:8000"}),
        ({}, {"Host": "0.0.0.0:8000"}),
        ({}, {"Host": "host.docker.internal:8000"}),
        ({}, {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}),
        ({}, {"Host": "localhost:9999", "Origin": "http://localhost:9999"}),  # through SSH
        ({}, {"Origin": "http://127.0.0.1", "Sec-Fetch-Site": "same-origin"}),
        ({}, {"Sec-Fetch-Site": "none"}),
        (ANYWHERE, {"Host": "gpu.example.com:8000"}),
        (ANYWHERE, {"Host": "gpu:8000", "Origin": "http://gpu:8000"}),
        (ANYWHERE, {"Host": "192.0.2.1:8000", "Origin": "http://192.0.2.1:8000"}),
        (PROXIED, {"Host": "llm.example.com", "Origin": "https://llm.example.com"}),
        (PROXIED, {"Host": "127.0.0.1:8000", "Origin": "https://llm.example.com"}),
        (PROXIED, {"Host": "lab.example.com", "Origin": "https://lab.example.com:8443"}),
        ({"api_key": "k"}, {"Host": "any.example", "Origin": "app://."} | bearer("k")),
        ({"admin_key": "a"}, {"Host": "any.example"} | bearer("a")),
    ],
)
def test_programs_and_our_own_page_are_served(options, headers):
    assert ask(options, "GET", "/version", headers).status_code == 200
    assert ask(options, "POST", "/v1/completions", headers).status_code == 400


def test_another_site_may_link_to_the_dashboard_but_not_frame_it():
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert ask({}, "GET", "/", link).status_code == 200
    assert ask({}, "GET", "/", link | {"Sec-Fetch-Dest": "iframe"}).status_code == 403
    assert ask({}, "GET", "/", link | {"Host": "evil.example"}).status_code == 403


@pytest.mark.parametrize("host", ["*", "https://llm.example.com", "llm.example.com/v1", ""])
def test_an_allowed_host_that_could_never_match_is_refused_at_start(host):
    with pytest.raises(SetupError, match="NAME or NAME:PORT"):
        load(Flags("model", allowed_hosts=host))
