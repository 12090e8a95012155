import dataclasses
import os

import psutil

from disagg.cluster import processes


def test_a_process_is_still_known_after_the_clock_has_been_set(monkeypatch):
    me = processes.identify(os.getpid())
    booted_s = psutil.boot_time()
    monkeypatch.setattr("psutil._pslinux.boot_time", lambda: booted_s + 3600)
    assert processes.is_running(me)
    assert processes.cpu_time_ns(me)
    assert not processes.is_running(dataclasses.replace(me, start_ticks=me.start_ticks + 1))
