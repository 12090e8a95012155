"""The flags of `disagg bench`."""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

WORKLOADS = ("single", "batch", "mixed", "goodput")


@dataclass(frozen=True)
class Options:
    servers: list[str]
    api_key: str | None
    model: str | None
    workloads: list[str] | None
    rounds: int
    timeout_s: float
    input_tokens: int | None
    output_tokens: int | None
    trace: Path | None
    requests: int | None
    rates: list[float] | None
    concurrency: int | None
    first_token_s: float
    gap_ms: float | None
    tpot_ms: float | None
    trial_s: float
    trials: int
    seed: int
    json: Path | None
    chart: Path | None


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    local = ["http://127.0.0.1:8000"]
    add("servers", nargs="*", default=local, metavar="[LABEL=]URL", help=f"({local[0]})")
    add("--model", metavar="NAME", help="(the first that each server lists)")
    names = ",".join(WORKLOADS)
    add("-w", "--workloads", type=_workloads, metavar="NAMES", help=f"({names})")
    add("--rounds", type=count, default=3, metavar="N", help="runs of each workload (3)")
    add("--seed", type=int, default=0, metavar="N", help="of the arrival times (0)")
    add("--timeout-s", type=amount, default=600, metavar="S", help="for one answer (600)")
    add("--json", type=output(), metavar="FILE", help="write every round's figures")
    add("--chart", type=output(".svg", ".png"), metavar="FILE", help="draw an SVG or PNG")

    own = parser.add_argument_group("your own workload")
    add = own.add_argument
    add("--input-tokens", type=count, metavar="N", help="(128)")
    add("--output-tokens", type=count, metavar="N", help="(128)")
    add("--trace", type=Path, metavar="FILE", help="replay a trace in Mooncake's format")
    add("--requests", type=count, metavar="N", help="in a round (16, or the whole trace)")
    add = own.add_mutually_exclusive_group().add_argument
    add("--concurrency", type=count, metavar="N", help="requests open at once (all)")
    add("--rates", type=_rates, metavar="R,R", help="Poisson arrivals a second; a row for each")

    add = parser.add_argument_group("goodput").add_argument
    add("--first-token-s", type=amount, default=3, metavar="S", help="the longest TTFT (3)")
    add("--gap-ms", type=amount, metavar="MS", help="the longest ITL (50, or none with a TPOT)")
    add("--tpot-ms", type=amount, metavar="T", help="the longest mean ITL of a request (none)")
    add("--trial-s", type=amount, default=30, metavar="S", help="the length of a trial (30)")
    add("--trials", type=count, default=8, metavar="N", help="at most, for each server (8)")


def _positive(kind: Callable[[str], float], name: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if 1e-6 <= (value := kind(text)) <= 1e7:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {name} above 0, and up to 10 million")

    return convert


count, amount = _positive(int, "whole number"), _positive(float, "number")


def _rates(text: str) -> list[float]:
    return list(map(amount, text.split(",")))


def _workloads(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(WORKLOADS)}")
    return names


def output(*suffixes: str) -> Callable[[str], Path]:
    """A wrong path must not come to light only after a long run."""

    def convert(text: str) -> Path:
        path = Path(text)
        if suffixes and path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} should end in {' or '.join(suffixes)}")
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
        return path

    return convert
