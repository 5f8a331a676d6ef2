"""``pretrain --knn-every`` watches a training without changing it, and never reads the test images."""

import pytest

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.loading import load_images
from fewsight.workflows.pretrain.knn_curve import KnnCurve
from tests.pictures import write_class_folders
from tests.tiny import CONV

pytestmark = pytest.mark.usefixtures("blank_figures")

TINY = {"method": "simclr", "budget": "5epochs", "batch_size": 16, "settings": CONV}


def test_the_curve_has_the_start_each_span_and_the_end_and_changes_no_weight(tmp_path):
    images = write_class_folders(tmp_path / "images", per_class=20)
    watched = fewsight.pretrain(images, tmp_path / "watched", knn_every="2epochs", **TINY)
    plain = fewsight.pretrain(images, tmp_path / "plain", **TINY)

    assert [point.epoch for point in KnnCurve.read(tmp_path / "watched").points] == [0, 2, 4, 5]
    assert (tmp_path / "watched/encoder.safetensors").read_bytes() == (
        tmp_path / "plain/encoder.safetensors"
    ).read_bytes()
    assert "kNN as training went" in watched.report.read_text("utf-8")
    assert "kNN as training went" not in plain.report.read_text("utf-8")
    for folder, every in (("plain", "2epochs"), ("watched", None)):
        with pytest.raises(FewsightError, match=r"knn.every"):
            fewsight.pretrain(images, tmp_path / folder, knn_every=every, **TINY)


@pytest.mark.sweep
def test_the_curve_is_the_same_whatever_the_test_images(tmp_path):
    images = load_images(write_class_folders(tmp_path / "images", per_class=24))
    rows = range(len(images))
    train = images.subset([row for row in rows if row % 4 > 1])
    for rest in (0, 1):
        test = images.subset([row for row in rows if row % 4 == rest])
        fewsight.pretrain(train, tmp_path / str(rest), test=test, knn_every="2epochs", **TINY)

    assert KnnCurve.read(tmp_path / "0").points == KnnCurve.read(tmp_path / "1").points != []


@pytest.mark.parametrize(
    ("change", "message"),
    [({"knn_every": "20s"}, "like 20epochs"), ({"method": "supervised"}, "labels that it trains on")],
)
def test_a_curve_that_cannot_be_fair_is_refused_before_the_folder_is_made(
    class_folders, tmp_path, change, message
):
    with pytest.raises(FewsightError, match=message):
        fewsight.pretrain(class_folders, tmp_path / "out", **TINY | {"knn_every": "1epochs"} | change)
    assert not (tmp_path / "out").exists()


def test_a_curve_needs_labels(tmp_path):
    images = write_class_folders(tmp_path / "images", per_class=20)
    with pytest.raises(FewsightError, match="--labelled"):
        fewsight.pretrain(next(images.iterdir()), tmp_path / "out", knn_every="1epochs", **TINY)


@pytest.mark.sweep
def test_a_time_budget_has_a_curve_too(tmp_path):
    images = write_class_folders(tmp_path / "images", per_class=20)
    result = fewsight.pretrain(images, tmp_path / "out", knn_every="500steps", **TINY | {"budget": "5s"})

    steps = [point.step for point in KnnCurve.read(tmp_path / "out").points]
    assert steps == [*range(0, result.steps, 500), result.steps]
