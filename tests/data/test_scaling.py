import numpy as np
import pytest
import tifffile
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.data.bands import parse_bands, preview, to_rgb8
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from tests.data.samples import load, noise


def test_8_bit_statistics_equal_numpys():
    pixels = noise(0, (5, 6, 8, 3), top=90)
    scaling = PixelScaling.fit(load_images(pixels))
    assert scaling.is_identity
    assert np.allclose(scaling.mean, (pixels / 255).mean(axis=(0, 1, 2)))
    assert np.allclose(scaling.std, (pixels / 255).std(axis=(0, 1, 2)))


def test_a_stored_scaling_is_reused_on_new_images_not_fitted_again():
    ramp = np.arange(4096, dtype=np.uint16).reshape(1, 64, 64)
    stored = PixelScaling.model_validate_json(PixelScaling.fit(load_images(ramp)).model_dump_json())
    darker = load_images(ramp // 2)
    assert stored.to_unit(darker.read(0)).max() == pytest.approx(2047 / 4095)


def test_no_data_and_a_constant_band(tmp_path):
    values = noise(1, (16, 16, 5), 500, np.float32) + 100
    values[..., 4] = 7
    marked = values.copy()
    marked[0], marked[1] = np.nan, -9999
    tifffile.imwrite(tmp_path / "a.tif", marked, photometric="minisblack", planarconfig="contig")
    images, notices = load(tmp_path)
    scaling = PixelScaling.fit(images)
    assert "-9999" in notices
    assert np.allclose(scaling.low, values[2:].min(axis=(0, 1)))
    mean = np.add(scaling.low, scaling.mean * np.subtract(scaling.high, scaling.low))
    assert np.allclose(mean, values[2:].mean(axis=(0, 1)))
    assert np.allclose(scaling.to_unit(images.read(0))[:2], scaling.mean)
    assert np.isfinite((scaling.to_unit(images.store((9, 9)).take([0])) - scaling.mean) / scaling.std).all()


def test_one_picture_as_8_bit_and_as_floats_is_scaled_once(tmp_path):
    picture = noise(2, (20, 20, 3), top=200)
    Image.fromarray(picture).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "b.tif", (picture / 255).astype(np.float32), photometric="rgb")
    for data in (tmp_path, tmp_path / "a.png", tmp_path / "b.tif"):
        images = load_images(data)
        unit = PixelScaling.fit(images).to_unit(images.store((20, 20)).take(range(len(images))))
        assert np.allclose(unit, picture / 255, atol=1e-6)


def test_hot_pixels_do_not_crush_the_rest():
    values = noise(3, (8, 32, 32), 1000, np.uint16)
    values[0, 0, 0] = 65535
    assert 999 <= PixelScaling.fit(load_images(values)).high[0] * 65535 < 1300


def test_a_stray_depth_does_not_set_the_range():
    images, notices = load([noise(seed, top=4096, dtype=np.uint16) for seed in range(4)] + [noise(9)])
    assert PixelScaling.fit(images).high[0] * 65535 < 4096
    assert "mixes bit depths" in notices


@pytest.mark.parametrize(
    ("top", "dtype", "warned"), [(4096, "uint16", False), (256, "uint8", True), (60, "uint16", True)]
)
def test_new_images_on_another_scale_are_noticed(top, dtype, warned):
    scaling = PixelScaling.fit(load_images(noise(4, (4, 8, 8), 4096, np.uint16)))
    with collect_notices() as notices:
        scaling.notify_if_unsuited(load_images(noise(5, (4, 8, 8), top, dtype)))
    assert bool(notices) == warned


def test_named_bands_become_red_green_and_blue():
    pixels = noise(6, (2, 8, 8, 5))
    pixels[0, 0, :2] = [[0], [255]]  # Each channel is scaled by its own range.
    scaling = PixelScaling.fit(load_images(pixels))
    assert np.array_equal(to_rgb8(pixels, scaling, parse_bands("3, 2,1")), pixels[..., 3:0:-1])
    assert np.array_equal(to_rgb8((pixels / 255).astype("f4"), scaling, [4]), pixels[..., [4, 4, 4]])
    assert np.array_equal(preview(pixels, scaling, (9, 9, 9)), pixels[..., :3])
    for bands in (None, (0, 1, 5)):
        with pytest.raises(FewsightError, match="--bands"):
            to_rgb8(pixels, scaling, bands)
    with pytest.raises(FewsightError, match="3 bands"):
        scaling.to_unit(pixels[..., :3])


@pytest.mark.parametrize("bands", ["", "1,2", "r,g,b", "0,1,-1", [0.5, 1, 2], 3])
def test_bad_bands(bands):
    with pytest.raises(FewsightError, match="--bands 3,2,1"):
        parse_bands(bands)
