"""One block's file, in version 1 of the format: a header, a checksum for each cell, and the cells.

A *cell* is one head of one part of one layer. No layout of ranks divides a cell, so any rank can
write or check its own cells, whichever ranks wrote the rest.
"""

import math
import os
import struct
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from transceiver.layout import Integers, Layout, Part, Shard
from workers.checksum import Bytes, Checksums, checksum, checksums
from workers.disk.folder import VERSION

_MAGIC = b"DISAGGKV"
# The magic, the version, the group, the block's key, the number of cells, and their bytes.
_HEADER = struct.Struct("<8sII16sQQ")
_CHECKSUM = np.dtype("<u8")


class DamagedFileError(OSError):
    pass


class _Run(NamedTuple):
    """Cells that are neighbours in the file, and so in a `_Share`'s buffer."""

    cells: slice  # among the share's
    data: slice  # in the buffer
    checksums_at: int  # in the file, as is the next
    data_at: int


class _Share:
    """Some of a file's cells. They pass through a buffer, in the file's order."""

    def __init__(self, cells: Integers, data_at: int, unit: int) -> None:
        """Each row has a cell's number, its start among the file's data and in a page, its size."""
        numbers, starts, page_starts, sizes = cells.T
        ends = sizes.cumsum()
        self.size = int(sizes.sum())
        self.numbers = numbers.astype(np.uint64)
        self.pieces = np.stack([ends - sizes, sizes], axis=1)
        # The buffer is gathered from a page, or scattered to one, in units of one size.
        self.unit = unit
        shifts = np.repeat((page_starts - (ends - sizes)) // self.unit, sizes // self.unit)
        self.page_units = np.arange(self.size // self.unit) + shifts
        self.runs = []
        breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
        for run in np.split(np.arange(len(cells)), breaks) if len(cells) else ():
            first = int(run[0])
            last = int(run[-1])
            self.runs.append(
                _Run(
                    cells=slice(first, last + 1),
                    data=slice(int(ends[first] - sizes[first]), int(ends[last])),
                    checksums_at=_HEADER.size + int(numbers[first]) * _CHECKSUM.itemsize,
                    data_at=data_at + int(starts[first]),
                )
            )

    def checksums_of(self, buffer: Bytes, name: bytes) -> Checksums:
        """A cell in another place, or in another block's file, has another checksum."""
        seed = np.uint64(checksum(np.frombuffer(bytearray(name), np.uint8)))
        return checksums(buffer, self.pieces, seed + self.numbers)


class BlockFile:
    """The files of one group's blocks, as one rank sees them."""

    def __init__(self, layout: Layout, group: int) -> None:
        kind = layout.groups[group]
        self._data_bytes = kind.page_bytes
        self._cell_count = len(kind.layers) * sum(part.heads for part in kind.parts)
        data_at = _HEADER.size + self._cell_count * _CHECKSUM.itemsize
        self.size = data_at + self._data_bytes
        held, is_written = _cells_of(layout, group)
        unit = math.gcd(*(part.head_bytes for part in kind.parts))
        self._read = _Share(held, data_at, unit)
        self._written = _Share(held[is_written], data_at, unit)
        self._buffer_units = np.argsort(self._read.page_units)  # for each unit of a page

    def header(self, name: bytes) -> bytes:
        return _HEADER.pack(
            _MAGIC, VERSION, name[-1], name[:-1], self._cell_count, self._data_bytes
        )

    def write(self, file: int, name: bytes, page: Bytes, scratch: Bytes) -> None:
        """Write this rank's cells. `scratch` is at least as large as the page."""
        share = self._written
        if not share.size:
            return
        buffer = scratch[: share.size]
        _take_units(page, share.page_units, share.unit, buffer)
        sums = share.checksums_of(buffer, name).astype(_CHECKSUM)
        for run in share.runs:
            _write_all(file, buffer[run.data].data, run.data_at)
            _write_all(file, sums[run.cells].view(np.uint8).data, run.checksums_at)

    def read(self, file: int, name: bytes, page: Bytes, scratch: Bytes) -> None:
        """Fill the page, or raise `OSError`."""
        share = self._read
        if not share.size:
            return
        if os.fstat(file).st_size != self.size or os.pread(file, _HEADER.size, 0) != self.header(
            name
        ):
            raise DamagedFileError("its size or its header is wrong")
        buffer = scratch[: share.size]
        sums = np.empty(len(share.numbers), _CHECKSUM)
        for run in share.runs:
            _read_all(file, sums[run.cells].view(np.uint8).data, run.checksums_at)
            _read_all(file, buffer[run.data].data, run.data_at)
        if not np.array_equal(sums, share.checksums_of(buffer, name)):
            raise DamagedFileError("its checksum is wrong")
        _take_units(buffer, self._buffer_units, share.unit, page)


def _write_all(file: int, data: memoryview, at: int) -> None:
    while data:
        count = os.pwrite(file, data, at)
        data = data[count:]
        at += count


def _read_all(file: int, into: memoryview, at: int) -> None:
    while into:
        if not (count := os.preadv(file, [into], at)):
            raise DamagedFileError("it is cut short")
        into = into[count:]
        at += count


def _take_units(source: Bytes, units: Integers, unit: int, target: Bytes) -> None:
    # In its default mode, `take` would copy everything twice.
    np.take(source.reshape(-1, unit), units, axis=0, out=target.reshape(-1, unit), mode="clip")


def _cells_of(layout: Layout, group: int) -> tuple[Integers, np.ndarray]:
    """The rank's cells, as `_Share` takes them, and which of those it writes."""
    kind = layout.groups[group]
    shard = layout.shard
    cells = []
    is_written = []
    number = 0
    start = 0
    for index, part in enumerate(kind.parts):
        heads = shard.heads(part.heads)
        places = {layer: layout.place(group, layer, index) for layer in shard.layers(kind)}
        for head in range(part.heads):
            for layer in kind.layers:
                if head in heads and (place := places.get(layer)):
                    page_start = place.start + (head - heads.start) * place.head_stride
                    cells.append((number, start, page_start, part.head_bytes))
                    is_written.append(_is_first_holder(shard, part, head))
                number += 1
                start += part.head_bytes
    return np.array(cells, np.int64).reshape(-1, 4), np.array(is_written, bool)


def _is_first_holder(shard: Shard, part: Part, head: int) -> bool:
    """Where there are more ranks than heads, neighbours hold the same head."""
    return not shard.index or head not in replace(shard, index=shard.index - 1).heads(part.heads)
