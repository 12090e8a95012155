"""The least recently used files that a scan of the folder has met.

They are kept in arrays, which NumPy sorts without the GIL. To sort as many tuples would stop the
engine's threads, and so every stream, for over half a second.
"""

import itertools
from collections.abc import Iterable

import numpy as np

_MOST_FILES = 200_000
_MERGED_AT_ONCE = 8192


class OldFiles:
    def __init__(self, files: Iterable[tuple[int, str]]) -> None:
        """Each file is the time of its last use, and its path in ASCII."""
        self._used_ns = np.empty(0, np.int64)  # oldest first
        self._paths = np.empty(0, np.bytes_)
        rest = iter(files)
        while some := list(itertools.islice(rest, _MERGED_AT_ONCE)):
            self._merge(some)

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def oldest(self) -> tuple[int, str]:
        return self._used_ns.item(0), self._paths.item(0).decode()

    def drop_oldest(self) -> None:
        self._used_ns = self._used_ns[1:]
        self._paths = self._paths[1:]

    def _merge(self, files: list[tuple[int, str]]) -> None:
        used_ns = np.append(self._used_ns, [its_ns for its_ns, _ in files])
        paths = np.append(self._paths, [path.encode() for _, path in files])
        order = np.argsort(used_ns, kind="stable")[:_MOST_FILES]
        self._used_ns = used_ns[order]
        self._paths = paths[order]
