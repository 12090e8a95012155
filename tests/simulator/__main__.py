"""Runs many seeds, and prints those that fail."""

import argparse
import logging
import sys
import traceback
from collections import Counter

from tests.simulator.world import simulate

parser = argparse.ArgumentParser("python -m tests.simulator", description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--seeds", type=int, default=1000)
options = parser.parse_args()
logging.disable(logging.WARNING if options.seeds > 1 else logging.NOTSET)

seen = Counter()
failed = []
for done, seed in enumerate(range(options.first, options.first + options.seeds), 1):
    try:
        seen += simulate(seed)
    except Exception:
        traceback.print_exc(limit=-3)
        failed.append(seed)
    if done % 5000 == 0 or done == options.seeds:
        print(f"{done} seeds, {len(failed)} failed {failed[:20]}: {dict(seen)}", flush=True)
sys.exit(bool(failed))
