"""The Ray actor that hosts a worker. Ray starts and watches it, and carries none of its tokens."""

import contextlib
import logging
import os
from collections.abc import Sequence

from workers.models.catalog import Model
from workers.protocol import WorkerInfo
from workers.settings import SetupError, WorkerSettings


class WorkerActor:
    def __init__(self, cores: Sequence[int]) -> None:
        # Threads keep the cores of their maker, so this comes before any library starts some.
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
        logging.basicConfig(format="%(levelname)s: %(message)s")
        self._threads = len(cores)
        import workers.worker  # noqa: F401  This loads torch while the launcher reads the config.

    def load(
        self, model: Model, settings: WorkerSettings, memory_bytes: int, host: str
    ) -> WorkerInfo | SetupError:
        from workers.assemble import Allowance
        from workers.worker import Worker

        try:
            self._worker = Worker(model, settings, Allowance(self._threads, memory_bytes), host)
        except SetupError as error:
            return error
        return self._worker.info

    def run(self, router: str) -> None:
        self._worker.run(router)
