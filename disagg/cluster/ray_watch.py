"""Watches the processes of Ray that no worker can be started without.

It asks the operating system and never Ray, whose own calls wait for ever once one of these is gone.
A cluster's head is not watched: it is the user's, and may come back.
"""

import contextlib
from dataclasses import dataclass

import psutil

from disagg.cluster import processes
from disagg.cluster.processes import ProcessId

# Ray's gcs_server and its raylet have timers that fire every second or sooner. So one that uses no
# CPU for longer is frozen.
_SHORTEST_FREEZE_S = 3.0


@dataclass
class _RayProcess:
    name: str
    process: ProcessId
    cpu_time_ns: int | None = None
    idle_s: float = 0.0


class RayWatch:
    def __init__(self, raylet_socket: str, frozen_after_s: float) -> None:
        """`raylet_socket` is the path by which this process is connected to Ray."""
        self._frozen_after_s = max(frozen_after_s, _SHORTEST_FREEZE_S)
        self._watched: list[_RayProcess] = []
        own_pid = psutil.Process().pid
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                name = process.name()
                is_our_head = name == "gcs_server" and process.ppid() == own_pid
                is_our_raylet = (
                    name == "raylet"
                    and f"--raylet_socket_name={raylet_socket}" in process.cmdline()
                )
                if is_our_head or is_our_raylet:
                    self._watched.append(_RayProcess(name, processes.identify(process.pid)))

    def exited(self) -> str | None:
        """Says which has exited, if any has. Ray never starts one again."""
        for each in self._watched:
            if not processes.is_running(each.process):
                hint = ", or one of its agents," if each.name == "raylet" else ""
                return f"Ray's {each.name}{hint} has exited"
        return None

    def frozen(self, since_last_s: float) -> str | None:
        """Says which is frozen, if any is. Time is counted by calls, in case we were paused too."""
        for each in self._watched:
            cpu_time_ns = processes.cpu_time_ns(each.process)
            is_idle = cpu_time_ns is not None and cpu_time_ns == each.cpu_time_ns
            each.idle_s = each.idle_s + since_last_s if is_idle else 0.0
            each.cpu_time_ns = cpu_time_ns
        for each in self._watched:
            if each.idle_s >= self._frozen_after_s:
                return f"Ray's {each.name} is frozen"
        return None
