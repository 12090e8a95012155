"""Prints each row of a table as it is measured. Exits with 1 after an error or a missed target.

It writes 32 GB to a temporary folder.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks.gpu import cases
from workers.devices import gpu

_REPEATS = 50


def _device_s(work: Callable[[], object]) -> float:
    work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_REPEATS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _REPEATS


def limits() -> tuple[float, float]:
    """Bytes and floating-point operations a second. Bytes are the faster of reading and copying."""
    source, target = torch.randn(2, 1 << 28, device=gpu.TORCH_DEVICE)
    pass_s = min(_device_s(source.sum), _device_s(lambda: target.copy_(source)) / 2)
    left, right = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device=gpu.TORCH_DEVICE)
    return source.nbytes / pass_s, 2 * len(left) ** 3 / _device_s(lambda: left @ right.T)


def _wanted_cases() -> list[cases.Case]:
    every = [*cases.ENGINE_CASES, *cases.SERVER_CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine-only", action="store_true", help="use no Ray, router or HTTP")
    parser.add_argument("--only", nargs="+", choices=[case.__name__ for case in every])
    options = parser.parse_args()
    wanted = cases.ENGINE_CASES if options.engine_only else every
    wanted = [case for case in wanted if not options.only or case.__name__ in options.only]
    if cases.bfloat16 not in wanted and {*wanted} & {*cases.COMPARED_WITH_BFLOAT16}:
        wanted.insert(0, cases.bfloat16)
    return wanted


def print_rows(bench: cases.Bench, wanted: Sequence[cases.Case]) -> bool:
    """Returns whether any case failed or missed a target. Time on a GPU is short, so it goes on."""
    has_missed = False
    for case in wanted:
        try:
            for figure in case(bench):
                speed = f"{figure.speed:.0%} of {figure.against}"
                target = "" if figure.target is None else f"{figure.target:.0%}"
                print(f"| {figure.name} | {figure.measured} | {speed} | {target} |", flush=True)
                has_missed |= figure.is_missed
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            print(f"| {case.__name__} | failed: {type(error).__name__} | | |", flush=True)
            has_missed = True
    return has_missed


def main() -> bool:
    wanted = _wanted_cases()
    if reason := gpu.obstacle():
        sys.exit(f"this benchmark needs a GPU, but {reason}.")
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    bytes_per_s, flops_per_s = limits()
    speeds = f"{bytes_per_s / 1e9:.0f} GB/s, {flops_per_s / 1e12:.0f} TFLOP/s"
    print(f"{torch.cuda.get_device_name()}, {speeds}, torch {torch.__version__}")
    print("\n| Figure | Measured | Speed | Target |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        return print_rows(cases.Bench(Path(folder), bytes_per_s, flops_per_s), wanted)


if __name__ == "__main__":
    sys.exit(main())
