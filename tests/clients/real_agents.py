"""Codex and Claude Code, set up as docs/agents.md says, against a server with Qwen3.5's template.

`make test-clients` installs them, and runs this file where only loopback can be reached.
"""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

import disagg
from tests.clients import scripted
from tests.router import published_templates

MODULES = Path(os.environ["CLIENTS"], "node_modules")
PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
THOUGHT = "<think>\nLet me see.\n</think>\n\n"
DONE = "All is done."
# Codex knows this name, and offers such a model a custom tool with a grammar, and a tool search.
KNOWN_MODEL = "gpt-5.5"
NO_TELEMETRY = ["analytics.enabled=false", "feedback.enabled=false", 'otel.exporter="none"']
PNG = (
    b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x02\0\0\0\x90wS\xde"
    b"\0\0\0\x0cIDATx\x9cc\xf8\xcf\xc0\0\0\x03\x01\x01\0\xc9\xfe\x92\xef\0\0\0\0IEND\xaeB`\x82"
)


def call(name, **arguments):
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"{THOUGHT}<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


ANSWERS = {
    "SAY-HELLO": f"{THOUGHT}Hello there.",
    "CODEX-WRITE": call("exec_command", cmd="echo dug > hole.txt"),
    "CODEX-LOOK": call("view_image", path="dot.png"),
    "CODEX-SEARCH": call("tool_search", query="goal"),
    "CODEX-PATCH": call(
        "apply_patch", input="*** Begin Patch\n*** Add File: hole.txt\n+dug\n*** End Patch"
    ),
    "CLAUDE-WRITE": call("Bash", command="echo dug > hole.txt"),
    "CLAUDE-FAIL": call("Bash", command="exit 3"),
    "CLAUDE-LOOK": call("Read", file_path="dot.png"),
    "CLAUDE-SEARCH": call("ToolSearch", query="select:WebFetch"),
}


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make test-clients`"
    folder = tmp_path_factory.mktemp("scripted")
    template = published_templates.source("qwen3_5_think")
    scripted.save(folder, template, ANSWERS, THOUGHT + DONE)
    names = ["local", KNOWN_MODEL]
    with disagg.serve(str(folder), served_model_name=names, max_model_len=131072) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_refused(server):
    """An agent may hide an error by asking again in another way."""

    def refusals():
        metrics = httpx.get(f"{server.url}/metrics").text
        return re.findall(
            r'^disagg_http_errors_total{status="(?:400|5..)".*', metrics, re.MULTILINE
        )

    before = refusals()
    yield
    assert refusals() == before


@pytest.fixture
def home(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "dot.png").write_bytes(PNG)
    return tmp_path


def run(home, command):
    """The agent gets a fresh home, and none of this process's environment but its PATH."""
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        command,
        cwd=home / "work",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def codex(home, *words):
    """Its last message, and its usage."""
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex" / "config.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", PAGE)[1])
    options = [word for setting in NO_TELEMETRY for word in ("-c", setting)]
    command = [MODULES / ".bin" / "codex", "exec", "--json", "--skip-git-repo-check", *options]
    *events, last = run(home, [*command, *words])
    return events[-1]["item"]["text"], last["usage"]


def claude(home, *words):
    """All its events. The last has the answer."""
    (program,) = MODULES.glob("@anthropic-ai/claude-code-*/claude")
    exports = re.search(r"(?s)```sh\n(export ANTHROPIC.*?)```", PAGE)[1]
    options = ["--output-format", "stream-json", "--verbose", "--allowedTools", "Bash"]
    return run(home, ["sh", "-c", f'{exports}exec "$@"', "sh", program, "-p", *words, *options])


def results(events):
    messages = [event["message"] for event in events if event["type"] == "user"]
    return [block for message in messages for block in message["content"]]


def is_dug(home):
    hole = home / "work" / "hole.txt"
    return hole.exists() and hole.read_text() == "dug\n"


@pytest.mark.parametrize("sandbox", ["read-only", "workspace-write", "danger-full-access"])
def test_codex_finishes_a_tool_loop_in_each_sandbox(home, sandbox):
    assert codex(home, "-s", sandbox, "CODEX-WRITE")[0] == DONE
    assert is_dug(home) == (sandbox != "read-only")


def test_codex_resumes_in_another_sandbox_from_the_cache(home):
    said, first = codex(home, "SAY-HELLO")
    assert said == "Hello there."
    said, both = codex(home, "-s", "workspace-write", "resume", "--last", "CODEX-WRITE")
    assert said == DONE and is_dug(home)
    # The usage is the whole conversation's, and each of the two new requests has the first in it.
    cached = both["cached_input_tokens"] - first["cached_input_tokens"]
    assert cached >= 2 * 0.95 * first["input_tokens"]


def test_codex_goes_on_after_an_image(home):
    assert codex(home, "CODEX-LOOK")[0] == DONE
    assert codex(home, "resume", "--last", "SAY-HELLO")[0] == "Hello there."


def test_codex_applies_a_patch_and_searches_for_tools(home):
    assert codex(home, "-m", KNOWN_MODEL, "-s", "workspace-write", "CODEX-PATCH")[0] == DONE
    assert is_dug(home)
    assert codex(home, "-m", KNOWN_MODEL, "CODEX-SEARCH")[0] == DONE


def test_claude_code_answers_and_resumes_with_a_tool_loop_from_the_cache(home):
    first = claude(home, "SAY-HELLO")[-1]
    assert first["result"] == "Hello there."
    second = claude(home, "CLAUDE-WRITE", "--continue")[-1]
    assert second["result"] == DONE and is_dug(home)
    prompt_tokens = first["usage"]["input_tokens"] + first["usage"]["cache_read_input_tokens"]
    assert second["usage"]["cache_read_input_tokens"] >= 2 * 0.95 * prompt_tokens


@pytest.mark.parametrize(
    ("word", "sent_back"),
    [
        ("CLAUDE-FAIL", "'is_error': True"),
        ("CLAUDE-LOOK", "'image'"),
        ("CLAUDE-SEARCH", "tool_ref"),
    ],
)
def test_claude_code_goes_on_after_a_failure_an_image_and_a_search(home, word, sent_back):
    events = claude(home, word)
    assert sent_back in repr(results(events))
    assert events[-1]["result"] == DONE


def test_claude_code_goes_on_after_an_image_in_a_question(home):
    assert claude(home, "SAY-HELLO to @dot.png")[-1]["result"] == "Hello there."
    assert claude(home, "CLAUDE-WRITE", "--continue")[-1]["result"] == DONE


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_fifty_requests_find_their_earlier_turns_cached(server, home, agent):
    began = httpx.get(f"{server.url}/perf_metrics").json()["now"]
    for question in range(25):  # Each is answered by a call, and then by text.
        if agent == "codex":
            resume = ["resume", "--last"] if question else []
            codex(home, "-s", "workspace-write", *resume, "CODEX-WRITE")
        else:
            claude(home, "CLAUDE-WRITE", *(["--continue"] if question else []))
    requests = httpx.get(f"{server.url}/perf_metrics?since={began}").json()["requests"]
    assert len(requests) == 50
    earlier = sum(request["prompt_tokens"] for request in requests[:-1])
    cached = sum(request["cached_tokens"] for request in requests[1:])
    print(f"{agent}: {cached / earlier:.1%} of the earlier turns' tokens were cached")
    assert cached >= 0.95 * earlier
