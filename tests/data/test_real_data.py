import hashlib
import warnings

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight.data.loading import load_images
from tests.data.samples import reasons

pytestmark = pytest.mark.real_data

TURNS = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: np.fliplr(np.rot90(pixels, -1)),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.fliplr(np.rot90(pixels)),
    8: np.rot90,
}


def as_gdal_reads(path):
    """[H, W, bands] in nominal units, from another library's decoders and the documented rules."""
    import rasterio

    if path.suffix in (".avif", ".bmp"):
        return getattr(imagecodecs, f"{path.suffix[1:]}_decode")(path.read_bytes()) / 255
    if path.name == "iss634.webp":  # GDAL reads no animations.
        return imagecodecs.webp_decode(path.read_bytes(), index=0)[..., :3] / 255
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as raster:
        stored = raster.read().transpose(1, 2, 0)
        kinds = [kind.name for kind in raster.colorinterp]
        bits = int(raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * stored.itemsize))
        if kinds == ["palette"]:
            return np.array([colour[:3] for colour in raster.colormap(1).values()])[stored[..., 0]] / 255
        values = stored / (1 if stored.dtype.kind == "f" else 2**bits - 1)
        if bits > 8 and raster.nodata is not None:
            values[stored == stored.dtype.type(raster.nodata)] = np.nan
        if bits == 8 and path.parent.name == "geotiff":
            colour = values[..., :-1] if kinds[-1] == "alpha" else values
            return np.where(raster.dataset_mask()[..., None] == 0, np.nan, colour)
    if path.name == "icc_profile_big.jpg":
        profiles = Image.open(path).info["icc_profile"], imagecodecs.cms_profile("srgb")
        return imagecodecs.cms_transform(np.ascontiguousarray(stored), *profiles, colorspace="rgb") / 255
    if kinds[-1] == "alpha":
        values, alpha = values[..., :-1], values[..., -1:]
        if path.name == "RGBA.uint16.tif":
            return np.where(alpha == 0, np.nan, values)
        values = (values if "RGBa" in path.name else values * alpha) + 1 - alpha
    named_turn = path.stem[-1] if "orientation" in str(path) else 1
    return TURNS.get(int(named_turn), np.asarray)(values)


def test_every_ordinary_file_equals_an_independent_decoder_or_has_a_true_reason(real_data):
    root = real_data / "formats"
    images = load_images(root)
    skipped = reasons(images)
    assert {*images.paths, *skipped} == {
        path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()
    }
    assert f"{Image.open(root / 'tiff/multipage.tiff').n_frames} pages" in skipped.pop("tiff/multipage.tiff")
    measurements = ["geotiff/float_nan.tif", "geotiff/float_raster_with_nodata.tif"]
    assert all("on another scale" in skipped.pop(name) for name in measurements)
    assert all("LICENSE" in path for path in skipped)
    wrong = {}
    for name in (*images.paths, *measurements):
        # Each is read alone, as a set brings its images to one scale.
        alone = load_images(root / name)
        ours = alone.read(0) / (255 if alone.dtype == np.uint8 else 1)
        theirs = as_gdal_reads(root / name)
        error = np.abs(np.nan_to_num(ours, nan=-9) - np.nan_to_num(theirs, nan=-9))
        # JPEG decoders differ in how they upsample colour; the rest may differ only in rounding.
        lossy = name.endswith((".jpg", "cogeo.tif", "goes.tif", "_jpeg.tif"))
        level = 1 / 255 if alone.depths[0] == 0 else 1 / 65535
        if error.mean() > 2 * level if lossy else error.max() > 1.001 * level:
            wrong[name] = error.mean(), error.max()
    assert wrong == {}


def test_eurosat_has_13_bands_at_full_depth(real_data):
    images = load_images(real_data / "eurosat-ms")
    assert (len(images), images.bands, len(images.classes)) == (100, 13, 10)
    for index, name in enumerate(images.paths):
        assert np.allclose(
            images.read(index), as_gdal_reads(real_data / "eurosat-ms" / name), rtol=0, atol=1e-7
        )


def test_tiny_imagenet_has_200_validation_classes(real_data):
    found = fewsight.inspect(real_data / "tiny-imagenet-200")
    classes = (real_data / "tiny-imagenet-200/wnids.txt").read_text().split()
    assert found.classes_by_split == {"train": dict.fromkeys(classes, 40), "val": dict.fromkeys(classes, 10)}


def test_the_gems_duplicates_and_misnamed_png(real_data):
    root = real_data / "gems300"
    copies, formats = {}, []
    for path in sorted(root.glob("*/*")):
        with Image.open(path) as image:
            formats.append((path.suffix, image.format))
            content = hashlib.md5(image.convert("RGBA").tobytes()).digest()
        copies.setdefault(content, []).append(path.relative_to(root).as_posix())
    found = fewsight.inspect(root)
    assert (".jpg", "PNG") in formats
    assert (found.images, found.skipped) == (300, [])
    assert sorted(found.duplicates) == sorted(paths for paths in copies.values() if len(paths) > 1)
    assert found.conflicting_duplicates
