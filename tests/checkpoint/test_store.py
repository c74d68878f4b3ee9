import errno
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rankmesh import CheckpointError, ConfigError
from rankmesh.checkpoint.store import open_store


def test_files_are_written_listed_read_and_removed(url):
    store = pickle.loads(pickle.dumps(open_store(url + "/")))
    assert (store.url, store.entries(), store.read("a")) == (url, {}, None)
    store.write("a", b"old")
    store.write("a", b"0123456789")
    store.write_stream("in/b", [b"xy", memoryview(b"z")])
    assert store.entries() == {"a": 10, "in": None}
    assert store.child("in").read("b") == b"xyz"
    ranges = [("a", 2, 5), ("a", 4, 4), ("a", 8, 99), ("a", 50, 60), ("gone", 0, 1)]
    assert store.read_ranges(ranges) == [b"234", b"", b"89", b"", None]
    with pytest.raises(CheckpointError, match="larger than the 9 bytes"):
        store.read("a", limit=9)
    store.remove("a")
    store.remove("a")
    store.check_writable()
    assert store.entries() == {"in": None}


def test_exactly_one_of_several_racing_creates_wins(url):
    store, barrier = open_store(url), threading.Barrier(4)

    def race(name, racer):
        barrier.wait()
        return store.create(name, b"%d" % racer)

    with ThreadPoolExecutor(4) as pool:
        for name in map(str, range(25)):
            won = list(pool.map(race, [name] * 4, range(4)))
            assert sum(won) == 1
            assert store.read(name) == b"%d" % won.index(True)


def test_a_create_whose_reply_was_lost_counts_as_won(monkeypatch, tmp_path):
    real = MemoryFileSystem.pipe_file

    def lose_reply(*arguments, **options):
        real(*arguments, **options)
        raise ConnectionError

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lose_reply)
    store = open_store(f"memory://{tmp_path.name}")
    assert store.create("a", b"ours")
    assert not store.create("a", b"theirs")


def test_create_stays_exclusive_without_hard_links(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    store = open_store(tmp_path)
    assert [store.create("a", b"1"), store.create("a", b"2")] == [True, False]
    assert store.entries() == {"a": 1}


def test_a_failed_stream_leaves_no_file(url):
    def chunks():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(CheckpointError, match="No space left"):
        open_store(url).write_stream("a", chunks())
    assert open_store(url).entries() == {}


def test_a_new_file_and_every_new_folder_above_it_are_synced(monkeypatch, tmp_path):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    open_store(tmp_path / "a").create("b/c", b"x")
    assert set(synced) == {(tmp_path / name).stat().st_ino for name in ("", "a", "a/b", "a/b/c")}


def test_every_spelling_of_a_local_folder_becomes_one_absolute_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelling in ("r [1]", "./r [1]/", "~/r [1]", Path("r [1]"), f"file://{tmp_path}/r [1]"):
        assert open_store(spelling).url == str(tmp_path / "r [1]")


def test_a_chained_url_works(tmp_path):
    store = open_store(f"simplecache::memory://{tmp_path.name}/a").child("b")
    store.write("c", b"x")
    assert open_store(f"memory://{tmp_path.name}/a/b").read("c") == b"x"


@pytest.mark.parametrize("bad", ["", None, 3, Path("memory://bucket/run")])
def test_what_is_no_url_is_refused(bad):
    with pytest.raises(ConfigError, match="URL"):
        open_store(bad)


def test_a_file_is_not_taken_for_an_empty_folder(url):
    open_store(url).write("file", b"x")
    with pytest.raises(CheckpointError, match="Give a folder"):
        open_store(f"{url}/file").entries()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(CheckpointError, match=r"rankmesh\[gcs\]"):
        open_store("gs://bucket/run")


def test_an_unknown_protocol_is_named():
    with pytest.raises(CheckpointError, match="s4"):
        open_store("s4://bucket/run")
