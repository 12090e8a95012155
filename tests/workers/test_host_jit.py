import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

MODULE = """
from typing import NamedTuple
from workers.host_jit import compiled

class {name}(NamedTuple):
    value: int

@compiled
def twice(given):
    return 2 * given.value

assert twice({name}(3)) == 6
"""


def test_a_new_version_of_a_file_starts_beside_the_cache_of_the_old_one(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for name in ("Old", "Renamed"):
        (tmp_path / "looping.py").write_text(MODULE.format(name=name))
        script = f"import sys; sys.path.append({str(tmp_path)!r}); import looping"
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert len(list(tmp_path.rglob("*.nbi"))) == 2
