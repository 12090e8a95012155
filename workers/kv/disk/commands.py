"""The engine's commands to its ranks' disk threads, and their answers.

Every rank reads and writes its own share of a block's file. Rank 0 alone does all the rest. A
block is known by its `disk_name`.
"""

from msgspec import Struct

from workers.protocol import DiskListing


class Staged(Struct, frozen=True, array_like=True):
    name: bytes
    extent: int  # of the host arena. The block is its first page.


class DiskOpened(Struct, frozen=True, tag=True):
    """The folder can be used. Workers that get the same id see the same blocks."""

    id: str


class DiskFind(Struct, frozen=True, tag=True):
    """How far does the disk continue a prefix whose first `start` blocks are in memory?"""

    number: int
    keys: list[bytes]
    start: int


class DiskFound(Struct, frozen=True, tag=True):
    number: int
    end: int  # in blocks


class DiskRead(Struct, frozen=True, tag=True):
    number: int
    dp_rank: int
    blocks: list[Staged]


class DiskReadEnded(Struct, frozen=True, tag=True):
    """From every rank."""

    number: int
    failed: list[bytes]  # the blocks that are missing, or were damaged and have been deleted


class DiskTouch(Struct, frozen=True, tag=True):
    """These blocks were just used. Those at later places are to be evicted first."""

    places: dict[bytes, int]


class DiskTouched(Struct, frozen=True, tag=True):
    missing: list[bytes]


class DiskCreate(Struct, frozen=True, tag=True):
    """Make room for blocks of the last `DiskTouch`, and a temporary file for each."""

    names: list[bytes]


class DiskCreated(Struct, frozen=True, tag=True):
    tag: str  # a part of the temporary files' names
    count: int  # how many of the first blocks have one
    evicted: list[bytes]
    has_failed: bool = False


class DiskWrite(Struct, frozen=True, tag=True):
    dp_rank: int
    tag: str
    blocks: list[Staged]


class DiskWritten(Struct, frozen=True, tag=True):
    """From every rank."""

    has_failed: bool


class DiskPublish(Struct, frozen=True, tag=True):
    """Give the temporary files their blocks' names or, unless they are whole, delete them."""

    tag: str
    names: list[bytes]
    are_whole: bool


class DiskPublished(Struct, frozen=True, tag=True):
    names: list[bytes]


class DiskClear(Struct, frozen=True, tag=True):
    """Delete all the blocks of this model."""


class DiskCleared(Struct, frozen=True, tag=True):
    has_failed: bool


class DiskList(Struct, frozen=True, tag=True):
    router: str


class DiskListed(Struct, frozen=True, tag=True):
    """One `DiskList` may have many."""

    router: str
    listing: DiskListing


WriterCommand = DiskTouch | DiskCreate | DiskWrite | DiskPublish | DiskClear
WriterEvent = DiskTouched | DiskCreated | DiskWritten | DiskPublished | DiskCleared
DiskCommand = DiskFind | DiskRead | DiskList | WriterCommand
DiskEvent = DiskOpened | DiskFound | DiskReadEnded | DiskListed | WriterEvent
