"""Finds a folder for compiled kernels, even where the install and the home folder are read-only."""

import os
import stat
import tempfile
from pathlib import Path


def choose(*preferred: str | Path | None) -> Path:
    for folder in (Path(each) for each in preferred if each):
        if os.access(next(p for p in (folder, *folder.parents) if os.path.exists(p)), os.W_OK):
            return folder
    folder = Path(tempfile.gettempdir(), f"kernels-of-disagg-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    # We run what lies in there, so it must not be a folder that someone else prepared.
    is_ours = status.st_uid == os.getuid() and status.st_mode & 0o170077 == stat.S_IFDIR
    return folder if is_ours else Path(tempfile.mkdtemp(prefix=folder.name))
