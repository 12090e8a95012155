"""Where the `disagg` command starts, before it imports our other top-level packages."""

import resource
import sys

from disagg import imports
from disagg.import_path import prefer_own_packages

# With less address space than this, importing NumPy hangs.
_LEAST_ADDRESS_BYTES = 512 << 20


def main() -> None:
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    is_limited = limit_bytes != resource.RLIM_INFINITY
    if is_limited and limit_bytes < _LEAST_ADDRESS_BYTES:
        sys.exit("disagg: too little memory: raise `ulimit -v` to unlimited.")
    prefer_own_packages()
    with imports.uncollected():
        from disagg.cli.main import run

    run()


if __name__ == "__main__":
    main()
