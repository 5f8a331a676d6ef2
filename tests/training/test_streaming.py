"""Training and embedding without a decoded copy, and the cache's limit."""

import gc
import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.io.workers import in_workers
from fewsight.data.loading import load_images
from tests.pictures import photograph
from tests.shards import jpegs, write_files, write_hub_parquet, write_tars
from tests.tiny import flags, make_trainer, settings_for

IMAGES = jpegs(36)
WRITERS = {
    "tars": lambda path: write_tars(path, IMAGES, labelled=False),
    "files": lambda path: write_files(path, IMAGES),
    "parquet": lambda path: write_hub_parquet(path / "train.parquet", IMAGES),
}
pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))


def used():
    return sum(fewsight.cache().used.values())


def weights(folder):
    return (folder / "encoder.safetensors").read_bytes()


@pytest.mark.first_case
@pytest.mark.parametrize("kind", WRITERS)
def test_a_streamed_training_is_the_stored_one_and_both_say_which(kind, tmp_path, monkeypatch, capsys):
    data = WRITERS[kind](tmp_path / "data")
    options = {"method": "simclr", "budget": "14steps", "settings": settings_for("simclr")}
    with monkeypatch.context() as patch:
        patch.setenv("FEWSIGHT_CACHE_LIMIT", "0")
        streamed = fewsight.pretrain(data, tmp_path / "streamed", **options)
    assert used() < 36 * 24 * 24 * 3 / 2
    gc.collect()
    assert not multiprocessing.active_children()
    stored = fewsight.pretrain(data, tmp_path / "stored", **options)
    assert weights(tmp_path / "streamed") == weights(tmp_path / "stored")
    assert "decoded at every step" in " ".join(streamed.notices)
    assert "decoded at every step" not in " ".join(stored.notices)
    assert "which the cache has room for" in capsys.readouterr().err


def test_four_shards_and_two_workers_give_each_row_once_a_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.data.io.workers.core_count", lambda: 2)
    images = load_images(write_tars(tmp_path / "data", IMAGES, 4))
    batches = np.random.default_rng(0).permutation(36).reshape(6, 6)
    before = torch.get_rng_state()

    def make(rows):
        return np.array([[os.getpid(), images.resized([row], (4, 4)).sum()] for row in rows], np.int64)

    made = list(in_workers(make, batches, 100))
    pids, sums = np.concatenate([found for _, found in made]).T
    assert (np.stack([rows for rows, _ in made]) == batches).all()
    assert (sums == images.resized(batches.ravel(), (4, 4)).sum(axis=(1, 2, 3))).all()
    assert (torch.get_rng_state() == before).all()
    assert sys.platform != "linux" or (len(set(pids)) == 2 and os.getpid() not in pids)
    # Where shared memory cannot hold a batch, a thread does the work.
    assert {found[0, 0] for _, found in in_workers(make, batches, 10**18)} == {os.getpid()}


def test_embedding_through_workers_gives_the_same_and_a_lost_file_is_a_plain_error(tmp_path, monkeypatch):
    data = write_files(tmp_path / "data", IMAGES)
    monkeypatch.setenv("FEWSIGHT_CACHE_LIMIT", "0")
    monkeypatch.setattr("fewsight.encoders.preprocessing._MOST_BYTES_STORED", 0)
    expected = fewsight.embed(data, "random")
    monkeypatch.setattr("fewsight.encoders.preprocessing._FEWEST_IMAGES_FOR_WORKERS", 1)
    assert (fewsight.embed(data, "random").features == expected.features).all()
    assert "Features are not being cached" in " ".join(expected.notices)
    images = load_images(data)
    (data / "00020.jpg").unlink()
    with pytest.raises(FewsightError, match=r"^An image changed or went away"):
        list(in_workers(lambda rows: images.resized(rows, (4, 4)), [np.arange(36)], 100))


@pytest.mark.first_case
@pytest.mark.parametrize(("kind", "limit_on_resuming"), [("tars", "0"), ("parquet", "1GB")])
def test_a_killed_run_ends_as_an_unbroken_one(kind, limit_on_resuming, tmp_path, monkeypatch, capsys):
    data = WRITERS[kind](tmp_path / "data")
    settings = settings_for("simclr") | {"speed.checkpoint_seconds": 0.05}
    options = {"method": "simclr", "budget": "120steps", "settings": settings}
    monkeypatch.setenv("FEWSIGHT_CACHE_LIMIT", "0")
    out = tmp_path / "killed"
    command = [sys.executable, "-m", "fewsight", "pretrain", data, "--out", out, "--method", "simclr"]
    child = psutil.Popen([*command, "--budget", "120steps", *flags(settings)], stderr=subprocess.DEVNULL)
    log = out / "metrics.jsonl"
    while not (out / "checkpoint.safetensors").exists() or log.read_text().count("\n") < 20:
        assert child.poll() is None
        time.sleep(0.005)
    workers = child.children()
    child.kill()
    child.wait()
    assert workers or sys.platform != "linux"
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers):
        time.sleep(0.01)

    monkeypatch.setenv("FEWSIGHT_CACHE_LIMIT", limit_on_resuming)
    fewsight.pretrain(data, out, **options)
    assert "Carrying on from step" in capsys.readouterr().err
    fewsight.pretrain(data, tmp_path / "unbroken", **options)
    assert weights(out) == weights(tmp_path / "unbroken")


def test_parquet_is_copied_for_shuffling_only_where_there_is_room(tmp_path, monkeypatch):
    data = WRITERS["parquet"](tmp_path / "data")
    settings = settings_for("simclr") | {"views.source_size": 200}
    options = {"method": "simclr", "budget": "4steps", "settings": settings}
    for limit, copies in (("0", 0), ("2MB", 1)):
        monkeypatch.setenv("FEWSIGHT_CACHE_LIMIT", limit)
        notices = " ".join(fewsight.pretrain(data, tmp_path / limit, **options).notices)
        assert len(list(tmp_path.glob("cache/**/*.copy"))) == copies
        assert ("costs its whole row group" in notices) == (not copies) and "at every step" in notices
    assert weights(tmp_path / "0") == weights(tmp_path / "2MB")


def test_what_was_used_longest_ago_makes_room_and_what_is_in_use_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE_LIMIT", "3.2MB")
    (tmp_path / "cache/images").mkdir(parents=True)
    mine = tmp_path / "cache/images/mine.npy"
    mine.write_bytes(bytes(10**7))
    images = load_images(write_files(tmp_path / "data", IMAGES))

    def stored_sides():
        sizes = {file.stat().st_size for file in tmp_path.glob("cache/images/*/*/data")}
        return [side for side in (100, 101, 102, 103) if 36 * 3 * side**2 in sizes]

    held = images.store(100)
    images.store(101)
    images.store(102)
    assert stored_sides() == [100, 102] and used() <= 3.2e6
    del held
    images.store(100)
    last = images.store(103)
    assert stored_sides() == [100, 103] and not last.streamed_parts
    assert images.store(300).streamed_parts and stored_sides() == [100, 103] and mine.exists()


def test_a_store_that_is_full_of_other_images_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE_LIMIT", "2MB")
    for seed in range(2):
        assert (
            not load_images(write_files(tmp_path / f"{seed}", jpegs(36, seed=seed))).store(100).streamed_parts
        )
    assert used() <= 2e6


def test_the_usual_limit_is_half_of_the_disk_that_the_cache_could_have(tmp_path, monkeypatch):
    monkeypatch.delenv("FEWSIGHT_CACHE_LIMIT", raising=False)
    images = load_images(write_files(tmp_path / "data", IMAGES))
    usage = psutil.disk_usage(str(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=2_000_000))
    assert fewsight.cache().limit == (2_000_000 + used()) // 2
    assert images.store(100).streamed_parts and not images.store(50).streamed_parts


@pytest.mark.parametrize("text", ["200", "1,5GB", "much", "-1GB"])
def test_a_limit_that_could_be_misread_is_refused(text, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE_LIMIT", text)
    with pytest.raises(FewsightError, match="such as 200GB"):
        fewsight.cache()


def test_large_images_give_the_same_views_as_bytes_as_they_do_as_floats(monkeypatch):
    rng = np.random.default_rng(0)
    images = load_images(np.stack([photograph(rng, 224) for _ in range(4)]).astype(np.uint8))
    trainer, _ = make_trainer("dino", {"views.source_size": 224, "optim.batch_size": 4}, images=images)
    feed, method = trainer.feed, trainer.method
    threads = torch.get_num_threads()
    of_bytes = feed.batch(method, 0).views
    assert torch.get_num_threads() == threads
    monkeypatch.setattr("fewsight.data.transforms.tensors._SMALLEST_CROPPED_AS_BYTES", 225)
    for ours, theirs in zip(of_bytes, feed.batch(method, 0).views, strict=True):
        assert 0 < (ours - theirs).abs().mean() < 0.02
