"""The flags of every command, and what each command calls."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from importlib.metadata import version

import httpx

from disagg import client, embedded, logs
from disagg.bench import options as bench_options
from disagg.cli import commands, vllm
from disagg.config.merge import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, CHOICES, load
from disagg.flags import Flags
from disagg.plan import options as plan_options
from workers.settings import SetupError

_HELP = {
    "dtype": "of the weights and the KV cache; auto is the checkpoint's own",
    "quantization": "quantize an ordinary checkpoint as it loads",
    "kv_cache_dtype": "fp8 doubles the tokens that the KV cache holds",
    "device": "where the model runs",
    "transfer": "async overlaps the KV transfer with the prefill; sync sends only afterwards",
    "split": "always sends every request through a context and a generation worker",
    "log_level": "info by default, which has a line for each request",
    "log_format": "json gives one object a line",
}
_VLLM_FLAGS: dict[str, tuple[Callable[[str], object], str, str]] = {
    "revision": (str, "R", "the model's branch, tag or commit on the hub"),
    "tokenizer": (str, "T", "a hub name or a folder, if not the model's own"),
    "chat-template": (str, "FILE", "a Jinja template, in place of the tokenizer's"),
    "default-chat-template-kwargs": (str, "JSON", "variables for the chat template"),
    "reasoning-parser": (str, "NAME", "any name: assume <think> if the template shows no marks"),
    "speculative-config": (str, "JSON", "the drafter (NGram); null for none"),
    "tensor-parallel-size": (int, "N", "ranks that share each layer (1)"),
    "pipeline-parallel-size": (int, "N", "stages of layers (1)"),
    "max-model-len": (vllm.count, "N", "tokens of a prompt and its answer"),
    "max-num-seqs": (int, "N", "sequences in a step"),
    "max-num-batched-tokens": (vllm.count, "N", "tokens in a step"),
    "gpu-memory-utilization": (float, "F", "the KV cache's share of what the weights leave (0.9)"),
    "block-size": (int, "N", "tokens in a KV block (32)"),
}


def run() -> None:
    logs.configure(None, None, "disagg")
    options = {}
    try:
        words = sys.argv[1:]
        is_serving = words[:1] in (["serve"], ["verify"])
        options = vars(_parser().parse_args(vllm.translate(words) if is_serving else words))
        command = options.pop("command")
        if is_serving:
            options["model"] = options.pop("model_flag") or options["model"]
            logs.configure(options["log_level"], options["log_format"] or "text", "disagg")
        if command == "serve":
            config = load(Flags(**options))
            from disagg import launch  # It is slow to import, and only this command needs it.

            launch.run(config, lambda url: _announce(url, bool(config.api_key)))
            return
        if command == "verify":
            from disagg.verify import command as verify

            sys.exit(0 if verify.run(Flags(**options)) else 1)
        if command == "plan":
            from disagg.plan import command as plan

            plan.run(plan_options.Options(**options))
            return
        if command == "doctor":
            from disagg.doctor import report

            sys.exit(0 if report.run() else 1)
        if command in ("scale", "upgrade"):
            given = options["admin_key"] or options["api_key"]
            options["api_key"] = given or os.environ.get(ADMIN_KEY_VARIABLE)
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
            elif command == "upgrade":
                commands.upgrade(server, options["model"])
            else:
                commands.chat(server, " ".join(options["message"]))
    except (SetupError, embedded.SetupError, client.Refused) as error:
        sys.exit(f"disagg: {error}")
    except (httpx.TransportError, httpx.InvalidURL) as error:
        url = options.get("url", "the server")
        sys.exit(f"disagg: no answer from {url} ({error}). Is `disagg serve` running?")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("disagg", description="A disaggregated LLM server.")
    parser.add_argument("--version", action="version", version=version("disagg"))
    subparsers = parser.add_subparsers(dest="command", required=True)

    serve = subparsers.add_parser("serve", help="start a server")
    verify = subparsers.add_parser("verify", help="prove a checkpoint, with the flags of serve")
    for command in (serve, verify):
        _declare_serving(command)

    status = subparsers.add_parser("status", help="show a running server's workers")
    chat = subparsers.add_parser("chat", help="talk to a running server")
    chat.add_argument("message", nargs="*", help="ask this, and exit")
    scale = subparsers.add_parser("scale", help="set how many workers a running server has")
    for role in ("context", "generation"):
        scale.add_argument(f"--{role}", type=int, metavar="N", help=f"{role} workers")
    upgrade = subparsers.add_parser("upgrade", help="replace a running server's weights")
    upgrade.add_argument("model", metavar="MODEL", help="a hub name, or a folder of the server's")
    for command in (status, chat, scale, upgrade):
        command.add_argument("--url", default="http://127.0.0.1:8000", help="(%(default)s)")
    for command in (scale, upgrade):
        command.add_argument("--admin-key", metavar="K", help=f"or set {ADMIN_KEY_VARIABLE}")
    bench = subparsers.add_parser("bench", help="measure and compare OpenAI-compatible servers")
    bench_options.declare(bench)
    plan_options.declare(subparsers.add_parser("plan", help="find how many workers you need"))
    subparsers.add_parser("doctor", help="check this machine's devices and its KV transfer path")
    for command in (serve, verify, status, chat, scale, upgrade, bench):
        command.add_argument("--api-key", metavar="K", help=f"or set {API_KEY_VARIABLE}")
    return parser


def _declare_serving(serve: argparse.ArgumentParser) -> None:
    serve.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    serve.add_argument("-c", "--config", metavar="FILE", help="a YAML file; flags override it")
    serve.add_argument("--context", type=int, metavar="N", help="context workers (1); 0 for none")
    serve.add_argument("--generation", type=int, metavar="N", help="generation workers (1)")
    serve.add_argument("--host", metavar="H", help="the address to listen on (127.0.0.1)")
    serve.add_argument(
        "--allowed-hosts", nargs="+", metavar="HOST", help="a keyless server's names at a proxy"
    )
    serve.add_argument("--port", type=int, metavar="P", help="(8000); 0 takes any free one")
    for name, choices in CHOICES.items():
        serve.add_argument(f"--{name.replace('_', '-')}", choices=choices, help=_HELP[name])
    serve.add_argument("--ray-address", metavar="A", help="a Ray cluster: HOST:PORT, or auto")
    serve.add_argument("--routers", type=int, metavar="N", help="HTTP processes on the one port")
    serve.add_argument(
        "--admin-key", metavar="K", help=f"for scale and upgrade; or set {ADMIN_KEY_VARIABLE}"
    )
    serve.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    serve.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what clients call it"
    )
    for name, (kind, placeholder, meaning) in _VLLM_FLAGS.items():
        serve.add_argument(f"--{name}", type=kind, metavar=placeholder, help=meaning)
    switch = argparse.BooleanOptionalAction
    serve.add_argument("--enable-prefix-caching", action=switch, help="on by default")
    serve.add_argument("--enforce-eager", action=switch, help="use no CUDA graphs")


def _announce(url: str, needs_key: bool) -> None:
    key = ' -H "Authorization: Bearer YOUR_KEY"' if needs_key else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    print(
        f"\nServing at {url}. Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d '{body}'\n",
        flush=True,
    )
