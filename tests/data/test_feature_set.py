import numpy as np
import pytest

from fewsight.core.errors import FewsightError
from fewsight.data.checks import check
from fewsight.data.loading import load_data, load_images
from fewsight.data.stored_features import write_features
from tests.data.samples import write_images


def test_written_features_read_back_without_pickles(tmp_path):
    images = load_images(write_images(tmp_path / "data", "train/é/a.png", "train/007/b.png", "test/c.png"))
    write_features(tmp_path / "f.npz", images, np.eye(3))
    with np.load(tmp_path / "f.npz", allow_pickle=False) as saved:
        assert saved["labels"].tolist() == ["", "007", "é"]
    features = load_data(tmp_path / "f.npz")
    for column in ("paths", "labels", "groups", "splits", "content_hashes"):
        assert list(getattr(features, column)) == list(getattr(images, column))
    assert features.labelled().features.tolist() == [[0, 1, 0], [0, 0, 1]]
    with pytest.raises(FewsightError, match="needs images"):
        load_images(tmp_path / "f.npz")


def test_a_file_from_elsewhere(tmp_path):
    np.savez(
        tmp_path / "f.npz", features=[[0.0, 1], [2, 3], [-0.0, 1]], labels=[1.0, np.nan, 2], groups=[b"a"] * 3
    )
    features = load_data(tmp_path / "f.npz")
    assert (features.labels, features.groups) == (["1", None, "2"], ["a"] * 3)
    assert check(features).conflicting_duplicates == [["0", "2"]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(2)}, "no array called 'features'"),
        ({"features": np.ones(3)}, r"shape \[3\]"),
        ({"features": [["a"]]}, "must be numbers"),
        ({"features": [[1], [np.nan], [1e300]]}, r"2 rows \(1, 2"),
        ({"features": np.eye(2), "labels": ["a"]}, "'labels' has shape"),
        ({"features": np.eye(2), "labels": np.array(["a", None])}, "pickled"),
        ({"features": np.eye(2), "splits": ["train", "other"]}, "split 'other'"),
        (None, "Cannot read"),
    ],
)
def test_bad_files(tmp_path, arrays, message):
    if arrays:
        np.savez(tmp_path / "f.npz", **arrays)
    else:
        (tmp_path / "f.npz").write_text("text")
    with pytest.raises(FewsightError, match=message):
        load_data(tmp_path / "f.npz")
