"""One copy of the packed weights on a machine, mapped by every CPU worker that needs them.

The first worker writes them into an anonymous file, and the others find it among that worker's open
files. So it lives for exactly as long as some worker does, and nothing is left to clean up.
"""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workers.models.mapping import HUGE_PAGE_BYTES, OpenFile, Window
from workers.models.panels import MatrixInBlocks
from workers.quantization.matrices import Matrix

_SEGMENT_BYTES = 256 << 20  # Many tensors share one mapping.
_HEADER_BYTES = 2048
_LARGE_BYTES = 1 << 20
_MOST_WRITERS = 4  # Writes to one file take turns, so more would only wait.
# Linux's own numbers. A Python that was built for old systems, as conda's is, lacks their names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_WRITE = 2, 4, 8
_COMPLETE = _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_WRITE


class SharedWeights:
    """Every worker must `place` the same matrices in the same order."""

    def __init__(self, descriptor: int, is_complete: bool, writers: ThreadPoolExecutor) -> None:
        self.is_complete = is_complete  # whether another worker has written them already
        self._descriptor = descriptor
        self._writers = writers
        self._windows: list[Window] = []  # one for each segment
        self._segment = torch.empty(0, dtype=torch.uint8)
        self._segment_start = self._used = 0
        self._makes_huge_pages = not is_complete

    def place(self, make: Callable[[], Matrix]) -> Matrix:
        """A matrix lies as its outline, which has tensors with no values, and then their bytes."""
        header = self._take(_HEADER_BYTES)
        made = None if self.is_complete else make()
        if made:
            self._write(header, pickle.dumps(_outline(made)))
        outline: Matrix = pickle.loads(os.pread(self._descriptor, _HEADER_BYTES, header))
        tensors: dict[str, Any] = {}
        starts = {}
        for name, like in outline.tensors.items():
            starts[name] = self._take(like.nbytes)
            memory = self._segment[starts[name] - self._segment_start :][: like.nbytes]
            tensors[name] = memory.view(like.dtype).view(like.shape)
        if isinstance(made, MatrixInBlocks):
            self._write_blocks(made, starts)
        elif made:
            if sum(each.nbytes for each in made.tensors.values()) >= _LARGE_BYTES:
                ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the room that the making took.
            for name, tensor in made.tensors.items():
                self._write_tensor(starts[name], tensor)
        return replace(outline, **tensors)

    def locate(self, tensor: Tensor) -> int | None:
        for window in self._windows:
            if 0 <= (distance := tensor.data_ptr() - window.address) < len(window):
                return window.offset + distance
        return None

    def take_over(self, staged: "SharedWeights") -> None:
        """Map its file at our addresses. Nothing is copied, and the new file is shared too."""
        for ours, theirs in zip(self._windows, staged._windows, strict=True):
            ours.show(theirs.file)

    def release(self, keeps_values: bool) -> None:
        """To keep weights is to keep them in host memory, where these are already."""
        if not keeps_values:
            for window in self._windows:
                window.show(None)

    def reclaim(self) -> None:
        """The addresses were never given up."""

    def _take(self, size: int) -> int:
        """The offset of so many bytes, aligned to a cache line and within one segment."""
        if self._used + size > len(self._segment):
            self._segment_start = self._segment_start + len(self._segment)
            self._used = 0
            length = max(_SEGMENT_BYTES, size + -size % HUGE_PAGE_BYTES)
            if not self.is_complete:
                os.ftruncate(self._descriptor, self._segment_start + length)
            window = Window.onto(OpenFile(self._descriptor), self._segment_start, length)
            self._windows.append(window)
            self._segment = torch.frombuffer(window, dtype=torch.uint8)
        start = self._used
        self._used = self._used + size + -size % 64
        self._make_huge_pages(start)
        return self._segment_start + start

    def _make_huge_pages(self, start: int) -> None:
        """Make a huge page of each stretch of the file that ends in the bytes just taken.

        Steps are then up to 5% quicker. If this came after the weights were written, the system
        would have to copy them.
        """
        for page in range(start // HUGE_PAGE_BYTES, self._used // HUGE_PAGE_BYTES):
            if self._makes_huge_pages:
                offset = page * HUGE_PAGE_BYTES
                self._write(self._segment_start + offset + HUGE_PAGE_BYTES - 1, b"\0")
                self._makes_huge_pages = self._windows[-1].make_huge(offset)

    def _write_blocks(self, matrix: MatrixInBlocks, starts: dict[str, int]) -> None:
        def write(first_panel: int, pack: Callable[[], Matrix]) -> None:
            for name, tensor in pack().tensors.items():
                panel_bytes = tensor.nbytes // len(tensor)
                self._write_tensor(starts[name] + first_panel * panel_bytes, tensor)

        for writing in [self._writers.submit(write, *block) for block in matrix.blocks]:
            writing.result()

    def _write_tensor(self, offset: int, tensor: Tensor) -> None:
        self._write(offset, tensor.reshape(-1).view(torch.uint8).numpy().data)

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], offset + done)


def _outline(matrix: Matrix) -> Matrix:
    if isinstance(matrix, MatrixInBlocks):
        return matrix.outline
    return matrix.map(lambda tensor: tensor.to("meta"))


@contextlib.contextmanager
def shared_weights(key: str) -> Iterator[SharedWeights]:
    """`key` must cover all that decides the tensors' bytes. Others wait while the first writes."""
    name = f"disagg-weights-{key}"
    with _lock(name) as lock:
        found = _find(name)
        descriptor = _anonymous_file(name) if found is None else found
        if found is not None:
            lock.close()
        writers = ThreadPoolExecutor(min(_MOST_WRITERS, len(os.sched_getaffinity(0))), "weights")
        try:
            yield SharedWeights(descriptor, found is not None, writers)
            if found is None:
                fcntl.fcntl(descriptor, _F_ADD_SEALS, _COMPLETE)
        finally:
            writers.shutdown(cancel_futures=True)
            os.close(descriptor)


def _anonymous_file(name: str) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.memfd_create(name.encode(), _MFD_ALLOW_SEALING | _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _lock(name: str) -> socket.socket:
    """An abstract socket's name is free again as soon as its holder ends, however it does."""
    lock = socket.socket(socket.AF_UNIX)
    while True:
        try:
            lock.bind(f"\0{name}")
            return lock
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            time.sleep(0.02)


def _find(name: str) -> int | None:
    for path in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # Processes end, and most are not ours to read.
            if os.readlink(path) == f"/memfd:{name} (deleted)":
                descriptor = os.open(path, os.O_RDONLY)
                is_ours = os.fstat(descriptor).st_uid == os.geteuid()
                if is_ours and fcntl.fcntl(descriptor, _F_GET_SEALS) & _COMPLETE == _COMPLETE:
                    return descriptor
                os.close(descriptor)
    return None
