import errno
import os

import numpy as np
import pytest

import fewsight
from fewsight.core.errors import MachineFault
from fewsight.data.io.keyed_store import open_store

KEYS = np.array([2**64 - 1, 5, 2**63, 7], np.uint64)
ARRAYS = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path))
    return tmp_path


def add(rows):
    with open_store("features", "test") as store:
        store.add_arrays(KEYS[rows], ARRAYS[rows])


def assert_holds(rows):
    with open_store("features", "test") as store:
        assert np.flatnonzero(store.has(KEYS)).tolist() == rows
        assert np.array_equal(store.read_arrays(KEYS).take(rows), ARRAYS[rows])


def test_missing_keys_are_named_once_and_never_read_as_zeros():
    add([0, 2])
    assert_holds([0, 2])
    with open_store("features", "test") as store:
        assert store.missing(KEYS[[3, 0, 3, 1, 2]]).tolist() == [0, 3]
        with pytest.raises(KeyError):
            store.read_arrays(KEYS).take([1])


def test_two_writers_keep_one_copy_and_see_each_other(cache):
    with open_store("features", "test") as first:
        first.add_arrays(KEYS[:3], ARRAYS[:3])
        add([1, 2, 3])
        assert np.array_equal(first.read_arrays(KEYS).take(range(4)), ARRAYS)
    assert next(cache.rglob("data")).read_bytes().count(ARRAYS[1].tobytes()) == 1


@pytest.mark.parametrize(("name", "rest"), [("index", b"torn"), ("index", bytes(48)), ("data", b"torn")])
def test_what_a_kill_or_a_power_cut_leaves_at_the_end_does_no_harm(cache, name, rest):
    add([0, 1])
    with next(cache.rglob(name)).open("ab") as file:
        file.write(rest)
    add([3])
    assert_holds([0, 1, 3])


def test_a_full_disk_keeps_what_was_there_and_gives_the_room_back(cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    add([0])
    size = next(cache.rglob("data")).stat().st_size
    with monkeypatch.context() as patch, pytest.raises(MachineFault, match="No space left"):
        patch.setattr(os, "fsync", full)
        add([1])
    assert next(cache.rglob("data")).stat().st_size == size
    assert_holds([0])


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot delete an open file")
def test_an_open_store_outlasts_a_clear():
    add([0])
    with open_store("features", "test") as store:
        fewsight.cache(clear=True)
        add([3])
        store.add_arrays(KEYS[1:2], ARRAYS[1:2])
        assert np.array_equal(store.read_arrays(KEYS).take([0, 1]), ARRAYS[:2])
    assert_holds([3])
