"""A worker's part in the KV store: it loads prefixes, keeps blocks on disk, and forgets on demand.

`lender.py` is the other part, which serves peers' fetches.
"""

from transceiver.layout import Layout
from workers.engine.outbox import Outbox
from workers.kv.disk.commands import (
    DiskEvent,
    DiskFound,
    DiskList,
    DiskListed,
    DiskOpened,
    DiskReadEnded,
    DiskWritten,
)
from workers.kv.disk.reader import DiskReader
from workers.kv.disk.writer import DiskWriter
from workers.kv.inbound import Inbound
from workers.kv.manager import KVCacheManager
from workers.kv.sizing import Sizes
from workers.parallel.acks import RankAcks
from workers.protocol import ListDisk, ResetCache
from workers.scheduler.cost import CostModel
from workers.scheduler.loading import PrefixLoader


class KVStore:
    def __init__(
        self,
        cache: KVCacheManager,
        layout: Layout,
        sizes: Sizes,
        costs: CostModel,
        inbound: Inbound,
        acks: RankAcks,
    ) -> None:
        self.disk_id = ""
        self.reader = DiskReader(cache, layout, sizes.reading_extents)
        self.writer = DiskWriter(cache, layout, sizes.writing_extents)
        self._uses_disk = bool(sizes.reading_extents)
        self.loader = PrefixLoader(cache, costs, inbound, self.reader if self._uses_disk else None)
        self._cache = cache
        self._acks = acks

    def drive_disk(self, outbox: Outbox, now: float) -> None:
        """Call this in every turn, before its copies are flushed."""
        if self._uses_disk:
            outbox.work += self.reader.take_commands(now)
            outbox.work += self.writer.take_commands()

    def list_disk(self, message: ListDisk, outbox: Outbox) -> None:
        if self._uses_disk:
            outbox.work.append(DiskList(message.router))

    def reset(self, message: ResetCache, outbox: Outbox, now: float) -> None:
        outbox.send(self.loader.give_up_all(now))
        self._cache.forget_all()
        if self._uses_disk:
            self.writer.reset(message.name)
        else:
            outbox.store_news.resets[message.name] = True

    def handle(self, event: DiskEvent, outbox: Outbox, now: float) -> None:
        match event:
            case DiskOpened():
                self.disk_id = event.id
            case DiskListed(router, listing):
                outbox.news[router].disk_listings.append(listing)
            case DiskFound(number):
                self.reader.note_found(number, now)
                self.loader.note_found(event)
            case DiskReadEnded(number):
                if of_all_ranks := self._acks.completes(event):
                    failed = {name for each in of_all_ranks for name in each.failed}
                    if lease := self.reader.finish_read(number, failed, now):
                        self.loader.end_read(lease, now)
            case DiskWritten():
                if of_all_ranks := self._acks.completes(event):
                    whole = DiskWritten(any(each.has_failed for each in of_all_ranks))
                    self.writer.receive(whole, outbox.store_news)
            case _:
                self.writer.receive(event, outbox.store_news)
