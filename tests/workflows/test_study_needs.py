"""The estimates of a dry run, against what a small study really takes."""

from pathlib import Path

import pytest

import fewsight
from tests.pictures import write_class_folders
from tests.small_runs import STUDY

pytestmark = pytest.mark.usefixtures("blank_figures")

LARGE = """
data = "not-here"
images = {images}
recipe = "mae-imagenet"
budget = "10epochs"
seeds = {seeds}
"""


def needs_of(tmp_path, images=1_000_000, seeds=(0,)):
    (tmp_path / "large.toml").write_text(LARGE.format(images=images, seeds=list(seeds)))
    return fewsight.study(tmp_path / "large.toml", dry_run=True)


def test_hours_add_up_over_cells_and_what_they_share_does_not(tmp_path):
    one, three = (needs_of(tmp_path, seeds=range(count)) for count in (1, 3))
    training_hours = one.cells[0].flops / 100e12 / 3600
    assert training_hours < one.needs.gpu_hours < 1.5 * training_hours
    assert three.needs.gpu_hours == pytest.approx(3 * one.needs.gpu_hours)
    assert three.needs.decoded_disk == one.needs.decoded_disk == 1_000_000 * 224 * 224 * 3
    assert three.needs.memory == one.needs.memory
    # Each further cell keeps a ViT-B of 86 million weights.
    assert (three.needs.disk - one.needs.disk) / 2 == pytest.approx(4 * 86e6, rel=0.2)


def test_finished_cells_need_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_folders(Path("images"), per_class=8, side=16)
    Path("study.toml").write_text(STUDY)
    assert fewsight.study("study.toml", "out", dry_run=True).needs.images < 24
    fewsight.study("study.toml", "out", device="cpu")
    assert fewsight.study("study.toml", "out", dry_run=True).needs is None
