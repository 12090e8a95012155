"""The script that gets the tests' programs, on a system that has no apt."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("get-tools.sh")


def get_tools(prefix, *tools):
    command = [shutil.which("bash"), SCRIPT, prefix, *tools]
    return subprocess.run(command, env={"PATH": "/nowhere"}, capture_output=True, text=True)


@pytest.fixture
def prefix(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/strace").touch(0o755)
    return tmp_path


def test_a_program_that_is_there_is_not_fetched(prefix):
    done = get_tools(prefix, "strace")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not (prefix / "tools").exists()


def test_an_unknown_system_is_told_what_to_install(prefix):
    done = get_tools(prefix, "strace", "promtool")
    assert done.returncode == 1
    assert "comes with Prometheus" in done.stderr and "strace" not in done.stderr
