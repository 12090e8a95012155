import json
import os
import subprocess
import sys

import pytest

from router.text import trial_process

JOB = json.dumps(["regex", ["a+"], {}]).encode()


@pytest.mark.parametrize("sent", [JOB, JOB[:5]], ids=["after its job", "in mid-job"])
def test_a_trial_whose_router_was_killed_says_nothing_in_the_log(sent):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-P", trial_process.__file__]
    trial = subprocess.run(command, input=sent, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert trial.returncode and not trial.stderr
