"""Each command is stopped at one of its changes to the disk. With EVERY_CHANGE=1, at each of them in turn."""

import errno
import os
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import tifffile

import fewsight
from tests.faults.commands import COMMANDS, WITH_OUTPUT
from tests.faults.disk import Killed, ctrl_c, disk, full, kill, refusing


@pytest.fixture
def moments(trial, whole):
    def at(share):
        changes = whole(trial.name).changes
        for moment in range(changes) if os.environ.get("EVERY_CHANGE") else [int(share * changes)]:
            (place := trial.place / str(moment)).mkdir()
            yield replace(trial, place=place), moment

    return at


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.first_case
def test_kill(moments, attempt, assert_carries_on):
    for trial, moment in moments(0.7):
        with suppress(Killed), disk(trial.place, kill, moment) as tally:
            attempt(trial)
        assert tally.changes > moment
        assert_carries_on(trial)


@pytest.mark.sweep
@pytest.mark.parametrize("name", COMMANDS)
def test_ctrl_c(moments, attempt, assert_carries_on):
    for trial, moment in moments(0.5):
        with disk(trial.place, ctrl_c, moment):
            stopped = attempt(trial)
        assert (stopped.code, stopped.out) == (130, "") and "Repeat the command" in stopped.err
        assert_carries_on(trial)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.first_case
def test_a_full_disk(moments, attempt, whole, assert_carries_on):
    for trial, moment in moments(0.4):
        with disk(trial.place, full, moment):
            stopped = attempt(trial)
        if stopped.code == 0:
            # All that was left to write was a cache, which is then done without.
            assert trial.outcome(stopped.json) == whole(trial.name).outcome
        else:
            assert stopped.code == 2 and "No space left" in stopped.err and "Free some space" in stopped.err
            assert_carries_on(trial)


@pytest.mark.sweep
@pytest.mark.parametrize("name", COMMANDS)
def test_a_write_that_the_system_cuts_short(trial, attempt, monkeypatch):
    """A limit on file size is a real refusal in mid-write, which each library passes on in its own way."""
    resource = pytest.importorskip("resource")
    # Python would leave cut-off bytecode behind.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    writes_little = trial.name in ("evaluate", "predict", "tile", "scaling", "export")
    resource.setrlimit(resource.RLIMIT_FSIZE, (500 if writes_little else 12_000, usual[1]))
    try:
        stopped = attempt(trial)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert stopped.code == 2 and "Cannot write" in stopped.err
    assert not list(trial.place.rglob("*.partial"))


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("name", WITH_OUTPUT)
def test_a_read_only_folder_is_refused_before_any_features_are_made(trial, code, attempt):
    trial.out.mkdir()
    with disk(trial.out, refusing(code)):
        refused = attempt(trial)
    assert (
        refused.code == 2 and f"Cannot write {trial.out}" in refused.err and os.strerror(code) in refused.err
    )
    assert not list(trial.out.iterdir())
    assert not (trial.place / "cache" / "features").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("name", WITH_OUTPUT)
def test_a_folder_that_turns_read_only(trial, attempt, assert_carries_on):
    with disk(trial.out, refusing(errno.EROFS), 2):
        stopped = attempt(trial)
    assert stopped.code == 2 and "Read-only" in stopped.err
    assert_carries_on(trial)


@pytest.mark.parametrize("name", [each for each in COMMANDS if each not in ("tile", "export", "scaling")])
def test_a_read_only_cache_names_the_way_to_move_it(trial, attempt):
    with disk(trial.place / "cache", refusing(errno.EROFS)):
        refused = attempt(trial)
    assert refused.code == 2 and "FEWSIGHT_CACHE" in refused.err


def test_a_full_cache_leaves_no_encoder_out_of_a_comparison(home, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path))
    fewsight.embed(home / "images", "pixels")
    # Only the second encoder needs the images at another size.
    earlier_stores = {str(path) for path in tmp_path.rglob("data")}
    with (
        disk(
            tmp_path,
            lambda kind, path, first: (
                path.endswith("data") and path not in earlier_stores and full(kind, path, first)
            ),
        ),
        pytest.raises(fewsight.FewsightError, match="No space left"),
    ):
        fewsight.compare(home / "images", ["pixels", "random"], permutations=0)


def test_a_scene_that_cannot_be_unpacked_for_space_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("fewsight.data.rasters.tiff_windows._LARGEST_SEGMENT", 0)
    tifffile.imwrite(tmp_path / "a.tif", np.eye(32, dtype="uint8"), compression="lzw")
    with disk(tmp_path / "cache", full), pytest.raises(fewsight.FewsightError, match=r"^Cannot write to the"):
        fewsight.tile(tmp_path / "a.tif", 16, tmp_path / "out")
