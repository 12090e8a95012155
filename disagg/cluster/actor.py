"""The Ray actor that hosts a rank. Ray starts and watches it, and carries none of its tokens."""

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from disagg import logs
from disagg.cluster import machine
from workers.models.catalog import Model
from workers.protocol import RankContact, WorkerInfo
from workers.settings import CheckpointError, RankResources, SetupError, WorkerSettings
from workers.vocabulary import Vocabulary

if TYPE_CHECKING:  # A GPU benchmark imports this file where there is no pydantic.
    from disagg.config.merge import Config


@dataclass(frozen=True)
class Handshake:
    contact: RankContact
    free_memory_bytes: int


def probe_gpus() -> tuple[str | None, float]:
    """Why torch cannot use this machine's GPUs, or else how much of their memory is free."""
    from workers.devices import gpu

    return (reason, 0.0) if (reason := gpu.obstacle()) else (None, gpu.free_share())


class RankActor:
    def __init__(self) -> None:
        machine.allow_more_files()
        # By default OpenMP's threads spin for milliseconds, on cores that others may need.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")

    def locate(self) -> tuple[str, machine.ProcessId]:
        """Its Ray node and its process. Call this first, so that a later freeze can be detected."""
        import ray

        return ray.get_runtime_context().get_node_id(), machine.identify(os.getpid())

    @machine.blaming_memory()
    def handshake(self) -> Handshake:
        import ray
        from ray._private.utils import estimate_available_memory

        host = ray.util.get_node_ip_address()
        machine.use_interface_of(host)
        # This loads torch, while the launcher reads the model's config.
        from workers.parallel.collectives import is_one_machine
        from workers.worker import RankProcess

        if is_one_machine(host):
            machine.keep_nccl_private()
        self._rank = RankProcess(host)
        # Unlike psutil, Ray knows a container's limit.
        return Handshake(self._rank.contact, estimate_available_memory())

    @machine.blaming_memory()
    def load(
        self,
        name: str,
        config: "Config",
        pickled: bytes,
        settings: WorkerSettings,
        resources: RankResources,
        contacts: Sequence[RankContact],
    ) -> WorkerInfo:
        logs.configure(config.log_level, config.log_format, name)
        model: Model = pickle.loads(pickled)
        if not all(each.folder.is_dir() for each in (model, model.drafter) if each):
            from disagg import served  # It is slow to import, and few ranks need it.

            try:
                model = served.on_this_machine(config, model)
            except SetupError as error:
                raise CheckpointError(str(error)) from None
        return self._rank.load(model, settings, resources, contacts)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._rank.set_vocabulary(vocabulary)

    def run(self) -> None:
        machine.freeze_gc()
        self._rank.run()
