"""The flags of every command, and what each command calls."""

import argparse
import json
import logging
import os
import sys
from importlib.metadata import version

import httpx

from disagg import client
from disagg.bench import options as bench_options
from disagg.cli import commands
from disagg.config.merge import API_KEY_VARIABLE, CHOICES, load
from disagg.flags import Flags
from workers.settings import SetupError

_HELP = {
    "dtype": "of the weights and the KV cache; auto is the checkpoint's own",
    "device": "where the model runs",
    "transfer": "async overlaps the KV transfer with the prefill; sync sends only afterwards",
    "split": "always sends every request through a context and a generation worker",
}


def run() -> None:
    options = vars(_parser().parse_args())
    command = options.pop("command")
    _show_progress()
    try:
        if command == "serve":
            config = load(Flags(**options))
            from disagg import launch  # It is slow to import, and only this command needs it.

            launch.run(config, lambda url: _announce(url, bool(config.api_key)))
            return
        if command == "doctor":
            from disagg.doctor import report

            sys.exit(0 if report.run() else 1)
        options["api_key"] = options["api_key"] or os.environ.get(API_KEY_VARIABLE)
        if command == "bench":
            from disagg.bench.command import run

            run(bench_options.Options(**options))
            return
        with client.connect(options["url"], options["api_key"]) as server:
            if command == "status":
                commands.status(server)
            elif command == "scale":
                commands.scale(server, options["context"], options["generation"])
            else:
                commands.chat(server, " ".join(options["message"]))
    except (SetupError, client.Refused) as error:
        sys.exit(f"disagg: {error}")
    except (httpx.TransportError, httpx.InvalidURL) as error:
        sys.exit(f"disagg: no answer from {options['url']} ({error}). Is `disagg serve` running?")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("disagg", description="A disaggregated LLM server.")
    parser.add_argument("--version", action="version", version=version("disagg"))
    subparsers = parser.add_subparsers(dest="command", required=True)

    serve = subparsers.add_parser("serve", help="start a server")
    serve.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    serve.add_argument("-c", "--config", metavar="FILE", help="a YAML file; flags override it")
    serve.add_argument("--context", type=int, metavar="N", help="context workers (1); 0 for none")
    serve.add_argument("--generation", type=int, metavar="N", help="generation workers (1)")
    serve.add_argument("--host", metavar="H", help="the address to listen on (127.0.0.1)")
    serve.add_argument("--port", type=int, metavar="P", help="(8000); 0 takes any free one")
    for name, choices in CHOICES.items():
        serve.add_argument(f"--{name}", choices=choices, help=_HELP[name])
    serve.add_argument("--ray-address", metavar="A", help="a Ray cluster: HOST:PORT, or auto")

    status = subparsers.add_parser("status", help="show a running server's workers")
    chat = subparsers.add_parser("chat", help="talk to a running server")
    chat.add_argument("message", nargs="*", help="ask this, and exit")
    scale = subparsers.add_parser("scale", help="set how many workers a running server has")
    for role in ("context", "generation"):
        scale.add_argument(f"--{role}", type=int, metavar="N", help=f"{role} workers")
    for command in (status, chat, scale):
        command.add_argument("--url", default="http://127.0.0.1:8000", help="(%(default)s)")
    bench = subparsers.add_parser("bench", help="measure and compare OpenAI-compatible servers")
    bench_options.declare(bench)
    subparsers.add_parser("doctor", help="check this machine's devices and its KV transfer path")
    for command in (serve, status, chat, scale, bench):
        command.add_argument("--api-key", metavar="K", help=f"or set {API_KEY_VARIABLE}")
    return parser


def _show_progress() -> None:
    for log in map(logging.getLogger, ("disagg", "router")):
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False


def _announce(url: str, needs_key: bool) -> None:
    key = ' -H "Authorization: Bearer YOUR_KEY"' if needs_key else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    print(
        f"\nServing at {url}. Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d '{body}'\n",
        flush=True,
    )
