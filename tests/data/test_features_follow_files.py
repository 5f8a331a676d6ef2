"""What the readers promise, seen from the far end: in the features that `embed` writes."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.samples import noise, write_images


@pytest.fixture
def embed(cli, tmp_path_factory):
    def features(folder):
        out = tmp_path_factory.mktemp("features") / "f.npz"
        outcome = cli("embed", folder, "--encoder", "pixels", "--out", out)
        assert outcome.code == 0, outcome.err
        with np.load(out) as saved:
            return dict(zip(saved["paths"].tolist(), saved["features"], strict=True))

    return features


def test_an_overwritten_and_a_deleted_image_give_fresh_features(embed, tmp_path):
    before = embed(write_images(tmp_path, "a.png", "b.png", "c.png"))
    Image.fromarray(noise(0)).save(tmp_path / "a.png")
    (tmp_path / "b.png").unlink()
    after = embed(tmp_path)
    assert list(after) == ["a.png", "c.png"]
    assert not np.allclose(after["a.png"], before["a.png"], atol=0.2)


def test_one_picture_saved_in_three_ways_has_near_equal_features(embed, tmp_path):
    picture = Image.fromarray(noise(0, (3, 4, 3))).resize((64, 48))
    picture.save(tmp_path / "upright.png")
    tifffile.imwrite(tmp_path / "float.tif", np.asarray(picture, np.float32) / 255, photometric="rgb")
    turned = picture.rotate(90, expand=True)
    turned.getexif()[274] = 6
    turned.save(tmp_path / "turned.jpg", exif=turned.getexif(), quality=95)
    features = embed(write_images(tmp_path, "other.png"))
    distance = {name: np.linalg.norm(row - features["upright.png"]) for name, row in features.items()}
    assert max(distance["float.tif"], distance["turned.jpg"]) < distance["other.png"] / 20


def test_no_data_and_a_constant_band_give_finite_features(embed, tmp_path):
    values = noise(1, (20, 20, 5), dtype=np.float32)
    values[..., 4], values[:5], values[5] = 3, np.nan, -9999
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", planarconfig="contig")
    assert np.isfinite(embed(tmp_path)["a.tif"]).all()
