"""NIXL and ucxx side by side: the bandwidth of one write between two processes on this machine."""

import argparse
import itertools
import statistics

from disagg.doctor.report import processor
from disagg.doctor.transfer import Trial, measure
from transceiver.agent import Backend

PATHS = {"Shared memory": "all", "TCP on loopback": "tcp"}
SHAPES = [(64, 1024), (2048, 32), (2048, 4)]  # pieces, and the KiB of each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="writes by each pair of processes")
    parser.add_argument("--repeats", type=int, default=3, help="pairs for each figure")
    options = parser.parse_args()
    backends = [backend for backend in Backend if backend.is_installed]
    print(f"{processor()}. GB/s: the median, and the range over {options.repeats} repeats.\n")
    print("| Path | Pieces |", " | ".join(backend.name for backend in backends), "|")
    print("|---" * (2 + len(backends)) + "|")
    for (path, transports), (pieces, kib) in itertools.product(PATHS.items(), SHAPES):
        rates: dict[Backend, list[float]] = {backend: [] for backend in backends}
        # The back ends take turns, so that a change in the machine's load meets both.
        for backend in backends * options.repeats:
            environment = {"UCX_TLS": transports}
            result = measure(Trial(backend, pieces, kib << 10, options.rounds, None, environment))
            if ("cma/memory" in result.chosen) != (transports == "all"):
                raise SystemExit(f"{path} is not to be had: UCX chose {result.chosen}.")
            rates[backend].append(result.bytes_per_s / 1e9)
        cells = (f"{statistics.median(r):.2f} ({min(r):.2f}–{max(r):.2f})" for r in rates.values())
        print(f"| {path} | {pieces:,} of {kib:,} KiB |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
