import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.server


@pytest.mark.parametrize("transports", ["all", "tcp"])
def test_doctor_names_the_path_and_advises_when_it_is_not_the_fast_one(transports):
    environment = os.environ | {"UCX_TLS": transports, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "disagg", "doctor"]
    report = subprocess.check_output(command, env=environment, text=True)
    assert re.search("^CPU kernels +AVX.*\nGPU +none: .*\nFabric memory +no", report, re.M)
    paths = re.findall(r"Back end (\w+) +\d+\.\d+ GB/s.*\n +chosen +(.*)", report)
    chosen = "cma/memory, tcp/lo" if transports == "all" else "tcp/lo"
    assert paths == [("NIXL", chosen), ("UCX", chosen)]
    assert ("Unset UCX_TLS" in report) == (transports == "tcp")
