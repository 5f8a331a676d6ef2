"""The cache deletes only its own files, keeps them private, and never makes a passing fault last."""

import builtins
import errno
import os
import shutil
import stat
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import fewsight
from fewsight.data.io import archives, listing
from fewsight.data.loading import load_images
from tests.data.samples import write_images

NAMES = [f"{label}/{number}.png" for label in "ab" for number in range(6)]
has_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "images", *NAMES)


@pytest.fixture
def archive(tmp_path, folder):
    return shutil.make_archive(tmp_path / "packed", "zip", folder)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_clearing_deletes_all_of_our_files_and_no_others(cache, archive):
    own = {
        "images/000002b66c9c498e.jpg",
        f"images/{'a' * 24}/{'b' * 24}/photo.jpg",
        f"archives/{'c' * 24}/scan.png",
        f"features/{'d' * 32}.npy",
    }
    write_images(cache, *own)
    fewsight.embed(archive, "classical")
    assert all(fewsight.cache().used.values())
    fewsight.cache(clear=True)
    assert files_in(cache) == own


def test_clearing_deletes_what_the_last_release_cached(tmp_path, monkeypatch):
    monkeypatch.delenv("FEWSIGHT_CACHE")
    monkeypatch.setattr("fewsight.core.files.user_cache_path", lambda name: tmp_path / name)
    entry = f"{'a' * 24}/{'b' * 24}"
    old = [f"images/{entry}/{name}" for name in ("survey.npz", "decoded", "8x8x3.uint8")]
    old += [f"archives/{entry}/skipped.json", f"archives/{entry}/files/a.png", f"features/{'c' * 32}.npy"]
    write_images(tmp_path / "fewsight", *old)
    assert fewsight.cache(clear=True).freed > 0
    assert files_in(tmp_path / "fewsight") == set()


@has_modes
@pytest.mark.parametrize("is_users_folder", [False, True])
def test_the_cache_is_its_owners_alone(cache, archive, is_users_folder):
    if is_users_folder:
        cache.mkdir()
        cache.chmod(0o755)
    fewsight.embed(archive, "classical")
    assert [path for path in cache.rglob("*") if path.stat().st_mode & 0o077] == []
    assert stat.S_IMODE(cache.stat().st_mode) == (0o755 if is_users_folder else 0o700)


def clear_from_another_thread():
    thread = threading.Thread(target=lambda: fewsight.cache(clear=True))
    thread.start()
    thread.join()


@pytest.mark.parametrize(("module", "function"), [(archives, "_write"), (listing, "read_file")])
def test_clearing_spares_what_a_command_is_using(archive, monkeypatch, module, function):
    calls, work = [], getattr(module, function)

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 6:
            clear_from_another_thread()
        return work(*arguments)

    monkeypatch.setattr(module, function, interrupted)
    assert len(fewsight.embed(archive, "pixels").paths) == len(NAMES)
    assert len(fewsight.embed(archive, "pixels").paths) == len(NAMES)


def test_loaded_images_outlast_a_clear_and_a_new_version_of_their_archive(archive, cache):
    images = load_images(archive)
    with zipfile.ZipFile(archive, "a") as packed:
        packed.writestr("notes.txt", "")
    load_images(archive)
    fewsight.cache(clear=True)
    assert all(os.path.exists(images.file(row)) for row in range(len(images)))  # noqa: PTH110
    del images
    fewsight.cache(clear=True)
    assert files_in(cache) == set()


@pytest.mark.sweep
def test_four_threads_share_a_cache_that_is_being_cleared(archive):
    expected = fewsight.embed(archive, "classical").features

    def embed_and_clear(_):
        found = fewsight.embed(archive, "classical").features
        fewsight.cache(clear=True)
        return found

    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(found, expected) for found in pool.map(embed_and_clear, range(12)))


def test_files_lost_from_an_unpacked_archive_are_restored(archive, cache):
    before = fewsight.embed(archive, "pixels").features
    shutil.rmtree(next(cache.glob("archives/*/*/files/a")))
    next(cache.glob("archives/*/*/files/b/0.png")).write_bytes(b"cut")
    assert np.array_equal(fewsight.embed(archive, "pixels").features, before)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOENT, errno.EACCES, errno.EMFILE])
def test_a_failure_to_read_is_not_cached(folder, monkeypatch, code):
    plain_open = open

    def failing(path, *arguments, **options):
        if str(path).startswith(str(folder / "b")):
            raise OSError(code, os.strerror(code), path)
        return plain_open(path, *arguments, **options)

    with monkeypatch.context() as patch, suppress(fewsight.FewsightError):
        patch.setattr(builtins, "open", failing)
        fewsight.embed(folder, "pixels")
    assert len(fewsight.embed(folder, "pixels").paths) == len(NAMES)


def test_a_folder_that_goes_away_while_it_is_read_stops_the_command(folder, monkeypatch):
    read_file = listing.read_file

    def moving(path, z):
        if path.endswith("5.png") and (folder / "b").exists():
            (folder / "b").rename(folder.parent / "away")
        return read_file(path)

    with monkeypatch.context() as patch, pytest.raises(fewsight.FewsightError, match="away while"):
        patch.setattr(listing, "read_file", moving)
        fewsight.embed(folder, "pixels")
    (folder.parent / "away").rename(folder / "b")
    assert len(fewsight.embed(folder, "pixels").paths) == len(NAMES)


def test_a_failure_to_read_an_archive_is_not_cached(archive, monkeypatch):
    read = zipfile.ZipExtFile.read

    def failing(member, *arguments):
        if member.name.startswith("b/"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(member, *arguments)

    with monkeypatch.context() as patch, suppress(fewsight.FewsightError):
        patch.setattr(zipfile.ZipExtFile, "read", failing)
        fewsight.embed(archive, "pixels")
    assert len(fewsight.embed(archive, "pixels").paths) == len(NAMES)


def test_an_archive_of_deeply_nested_folders_is_refused(tmp_path, folder):
    with zipfile.ZipFile(tmp_path / "deep.zip", "w") as packed:
        packed.write(folder / NAMES[0], "d/" * 80 + "a.png")
    with pytest.raises(fewsight.FewsightError, match="nested more than"):
        fewsight.embed(tmp_path / "deep.zip", "pixels")
