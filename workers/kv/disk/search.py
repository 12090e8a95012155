"""Finds how much of a prefix is on disk, by asking for few files: each may cost a round trip."""

import bisect
from collections.abc import Callable

from transceiver.layout import Layout
from workers.kv.disk.commands import DiskFind
from workers.protocol import disk_name


def longest_prefix(layout: Layout, find: DiskFind, exists: Callable[[bytes], bool]) -> int:
    """The most blocks after which a prefill could begin. It may overlook a hole.

    A prefix is evicted from its end, so full attention's blocks can be bisected. From there it goes
    back to a place that also has its windows and its recurrent state.
    """
    full = [n for n, group in enumerate(layout.groups) if not (group.recurrent or group.window)]

    def has(group: int, place: int) -> bool:
        return exists(disk_name(find.keys[place], group))

    def lacks_full(place: int) -> bool:
        return not all(has(group, place) for group in full)

    def last_lacking(end: int) -> int | None:
        """A place whose window block or state is needed at `end`, and is not there."""
        for index, group in enumerate(layout.groups):
            if group.recurrent:
                places = range(end - 1, end)
            elif group.window:
                needed = group.needed(end * layout.block_tokens, layout.block_tokens)
                places = range(max(needed.start, find.start), end)
            else:
                continue
            for place in reversed(places):
                if not has(index, place):
                    return place
        return None

    if lacks_full(find.start):
        return find.start
    end = bisect.bisect_left(range(len(find.keys)), True, find.start + 1, key=lacks_full)
    while end > find.start and (place := last_lacking(end)) is not None:
        end = place
    return end
