import os

import psutil

from disagg.cluster import machine


def test_a_process_is_still_known_after_the_clock_has_been_set(monkeypatch):
    me = machine.identify(os.getpid())
    booted_s = psutil.boot_time()
    monkeypatch.setattr("psutil._pslinux.boot_time", lambda: booted_s + 3600)
    assert machine.is_running(*me) and machine.cpu_time_ns(*me)
    assert not machine.is_running(me[0], me[1] + 1)
