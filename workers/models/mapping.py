"""Stretches of addresses that stay where they are, while the file that they show changes."""

import ctypes
import errno
import mmap
import os
import weakref

HUGE_PAGE_BYTES = 2 << 20

# Linux's own numbers, which Python does not name
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class OpenFile:
    """A descriptor of its own, which is closed once nothing refers to this."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


class Window(mmap.mmap):
    """It keeps open the file that it shows. A write to it changes only this process's copy."""

    file: OpenFile | None = None
    offset = 0

    @classmethod
    def onto(cls, file: OpenFile, offset: int, length: int) -> "Window":
        window = cls(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        window.offset = offset
        window.show(file)
        return window

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self))

    def show(self, file: OpenFile | None) -> None:
        """With no file, it shows zeros that take no memory."""
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | (0 if file else mmap.MAP_ANONYMOUS)
        source = (file.descriptor, self.offset) if file else (-1, 0)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mmap(self.address, len(self), access, flags, *source) != self.address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.file = file

    def make_huge(self, start: int) -> bool:
        """Ask that a stretch of the file be one huge page, for every process that maps it.

        Something must have been written in the stretch. Returns whether to try further ones.
        """
        failed = _libc.madvise(self.address + start, HUGE_PAGE_BYTES, _MADV_COLLAPSE)
        return not failed or ctypes.get_errno() == errno.EAGAIN
