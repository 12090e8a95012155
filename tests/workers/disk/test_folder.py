"""The folder keeps to its size and to its owner, whoever else uses it."""

import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from workers.disk.folder import Folder, NewFile

SIZE = 8192
ROOT = "disagg-kv-v1"
MODEL = "0" * 16
_ticks = itertools.count(time.time_ns() - 10**12, 1000)


def folder_for(path, blocks, model=MODEL):
    return Folder(str(path), model, blocks * SIZE + 4096)


def name(number):
    return number.to_bytes(17, "little")


def store(folder, numbers, publishes=True):
    """As one prefix, whose first block is the most recently used."""
    now_ns = next(_ticks)
    used_ns = {name(number): now_ns - place for place, number in enumerate(numbers)}
    files = [NewFile(each, b"", SIZE, ns) for each, ns in used_ns.items()]
    tag = f"{now_ns:x}"
    count, evicted = folder.create(files, tag)
    if publishes:
        folder.publish(dict(list(used_ns.items())[:count]), tag)
    return evicted


def present(folder):
    return {number for number in range(64) if folder.has(name(number))}


def used_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_the_least_recently_used_prefix_is_evicted_from_its_end(tmp_path):
    folder = folder_for(tmp_path, 6)
    store(folder, [1, 2, 3])
    store(folder, [11, 12, 13])
    assert store(folder, [21]) == [name(3)]
    assert folder.touch(name(2), next(_ticks))
    assert store(folder, [31, 32]) == [name(1), name(13)]


def test_a_prefix_that_is_longer_than_the_folder_keeps_its_beginning(tmp_path):
    folder = folder_for(tmp_path, 3)
    store(folder, range(5))
    assert present(folder) == {0, 1, 2}


def test_servers_of_several_models_together_keep_to_the_size(tmp_path):
    def serve(seed):
        rng = random.Random(seed)
        folder = folder_for(tmp_path, 10, f"{seed % 2:016x}")
        for _ in range(30):
            # One in ten dies before it has named its files.
            store(folder, rng.sample(range(40), 3), publishes=rng.random() < 0.9)
            with folder._locked():
                assert used_bytes(tmp_path) <= 10 * SIZE + 4096

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert used_bytes(tmp_path) > 5 * SIZE


@pytest.mark.parametrize("ledger", [b"", b"\0" * 20, b"rubbish" * 9])
def test_a_damaged_ledger_is_made_anew_and_a_smaller_size_holds_at_once(tmp_path, ledger):
    store(folder_for(tmp_path, 6), range(6))
    (tmp_path / ROOT / "ledger").write_bytes(ledger)
    smaller = folder_for(tmp_path, 2)
    assert smaller.open() == smaller.open()
    assert present(smaller) == {0, 1}


def test_files_that_someone_deleted_free_their_room(tmp_path):
    folder = folder_for(tmp_path, 3)
    store(folder, [1, 2, 3])
    for number in (1, 2, 3):
        os.unlink(folder.path_of(name(number)))
    store(folder, [4, 5, 6])
    assert present(folder) == {4, 5, 6}


def test_a_full_file_system_makes_new_blocks_replace_old_ones(tmp_path, monkeypatch):
    folder = folder_for(tmp_path, 100)
    store(folder, [1, 2, 3])
    full = os.statvfs_result((4096, 4096, 1000, 0, 0, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: full)
    store(folder, [4])
    assert present(folder) == {1, 2, 4}


def test_only_this_models_blocks_are_cleared_and_no_other_file_is_ever_deleted(tmp_path):
    ours = folder_for(tmp_path, 4)
    theirs = folder_for(tmp_path, 4, "1" * 16)
    store(ours, [1])
    notes = [tmp_path / "notes", tmp_path / ROOT / MODEL / "01" / "notes"]
    for file in notes:
        file.write_bytes(bytes(10 * SIZE))
        os.utime(file, (0, 0))
    store(ours, [2, 3])
    store(theirs, [1, 2])
    ours.clear()
    assert (present(ours), present(theirs)) == (set(), {1, 2})
    assert all(file.exists() for file in notes)


def test_all_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        store(folder_for(tmp_path / "new", 4), [1])
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_not_used(tmp_path):
    (tmp_path / ROOT).mkdir()
    os.chown(tmp_path / ROOT, 12345, 12345)
    with pytest.raises(PermissionError, match="another user"):
        folder_for(tmp_path, 4).check()


def test_a_folder_that_was_in_the_path_before_is_left_as_it_was(tmp_path):
    theirs = tmp_path / "v1"
    theirs.mkdir()
    theirs.chmod(0o755)
    (theirs / "ledger").write_text("someone's accounts")
    store(folder_for(tmp_path, 4), [1])
    assert theirs.stat().st_mode & 0o777 == 0o755
    assert (theirs / "ledger").read_text() == "someone's accounts"


def test_a_model_whose_blocks_were_all_evicted_leaves_no_folders(tmp_path):
    store(folder_for(tmp_path, 3, "1" * 16), [1, 2, 3])
    ours = folder_for(tmp_path, 3)
    for number in range(4):
        store(ours, [number])
    assert sorted(path.name for path in (tmp_path / ROOT).iterdir()) == [MODEL, "ledger"]


def test_a_scan_that_cannot_remember_every_file_remembers_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.disk.old_files._MOST_FILES", 5)
    monkeypatch.setattr("workers.disk.old_files._MERGED_AT_ONCE", 3)
    folder = folder_for(tmp_path, 20)
    numbers = random.Random(0).sample(range(60), 40)
    evicted = [each for number in numbers for each in store(folder, [number])]
    assert evicted == [name(number) for number in numbers[:20]]
