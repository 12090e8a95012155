"""What a router knows of the blocks in one folder on disk, in 8 bytes a block.

It is only a hint for picking workers: a worker always asks the disk itself. Workers report what
they store and evict. Other servers may use the folder too, so now and then a worker lists it all.
"""

import bisect
from array import array

from workers.protocol import PING_S, DiskListing, short_name

_LEAST_LISTING_PERIOD_S = 60.0
_LISTED_PER_S = 5000  # blocks. A large folder is listed more seldom, so that it costs little.


class DiskIndex:
    def __init__(self) -> None:
        self._shards = [array("Q") for _ in range(256)]  # sorted, by a name's first byte
        self._until_listing_s = 0.0

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def __contains__(self, name: bytes) -> bool:
        return self._find(name)[1]

    def note(self, name: bytes, is_there: bool) -> None:
        place, was_there = self._find(name)
        if is_there and not was_there:
            self._shards[name[0]].insert(place, short_name(name))
        elif was_there and not is_there:
            del self._shards[name[0]][place]

    def note_listing(self, listing: DiskListing) -> None:
        for shard, names in listing.shards.items():
            self._shards[shard] = array("Q", names)

    def clear(self) -> None:
        self._shards = [array("Q") for _ in self._shards]

    def tick(self) -> None:
        self._until_listing_s -= PING_S

    def begin_listing(self) -> bool:
        """Whether a listing is due. If so, the caller must ask for it."""
        if self._until_listing_s > 0:
            return False
        self._until_listing_s = max(_LEAST_LISTING_PERIOD_S, len(self) / _LISTED_PER_S)
        return True

    def _find(self, name: bytes) -> tuple[int, bool]:
        shard = self._shards[name[0]]
        short = short_name(name)
        place = bisect.bisect_left(shard, short)
        return place, place < len(shard) and shard[place] == short
