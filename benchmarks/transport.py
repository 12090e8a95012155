"""NIXL and ucxx side by side: the bandwidth of one write between two processes on this machine."""

import argparse
import itertools
import statistics
from collections import defaultdict

from disagg.doctor.transfer import Result, Trial, measure
from transceiver.agent import Backend

# Whether the agents are local, their variables, and the transports that UCX must choose.
PATHS = {
    "Local server": (True, {}, {"cma/memory", "posix/memory"}),
    "Within a node": (False, {}, {"cma/memory", "tcp/lo"}),
    "Local server, no CMA": (True, {"UCX_TLS": "posix"}, {"posix/memory"}),
    "TCP on loopback": (False, {"UCX_TLS": "tcp"}, {"tcp/lo"}),
}
SHAPES = [(64, 1024), (2048, 32), (2048, 4)]  # pieces, and the KiB of each


def main() -> None:
    # Each trial's processes import this file, and need not wait for the torch that this brings.
    from disagg.doctor.report import processor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="writes by each pair of processes")
    parser.add_argument("--repeats", type=int, default=3, help="pairs for each figure")
    options = parser.parse_args()
    backends = [backend for backend in Backend if backend.is_installed]
    print(f"{processor()}. GB/s, and CPU ms for a GB: medians of {options.repeats} repeats.\n")
    print("| Pieces | Path |", " | ".join(backend.name for backend in backends), "|")
    print("|---" * (2 + len(backends)) + "|")
    for pieces, kib in SHAPES:
        results: dict[tuple[str, Backend], list[Result]] = defaultdict(list)
        # Paths and back ends take turns, so that a change in the machine's load meets them all.
        for _, path, backend in itertools.product(range(options.repeats), PATHS, backends):
            is_local, environment, expected = PATHS[path]
            trial = Trial(backend, pieces, kib << 10, options.rounds, None, environment, is_local)
            result = measure(trial)
            if set(result.chosen) != expected:
                raise SystemExit(f"{path} is not to be had: UCX chose {result.chosen}.")
            results[path, backend].append(result)
        for path in PATHS:
            cells = [cell(results[path, backend], pieces * kib << 10) for backend in backends]
            print(f"| {pieces:,} of {kib:,} KiB | {path} |", " | ".join(cells), "|", flush=True)


def cell(results: list[Result], write_bytes: int) -> str:
    gb_per_s = statistics.median(result.bytes_per_s for result in results) / 1e9
    cpu_ms = 1e3 * statistics.median(result.cpu_s for result in results) / (write_bytes / 1e9)
    return f"{gb_per_s:.2f} ({cpu_ms:,.0f})"


if __name__ == "__main__":
    main()
