"""How a file is stored never becomes a feature: profiles, scales, band names, masks and transparency."""

import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageDraw

import fewsight
from fewsight import FewsightError
from fewsight.data.loading import load_images
from tests.data import icc
from tests.data.test_decoding import png16
from tests.pictures import striped
from tests.stored.make import HOME, TEXT
from tests.tiny import CONV

pytestmark = pytest.mark.usefixtures("blank_figures")

QUICK = {"folds": 2, "repeats": 1}
sweep = pytest.mark.sweep


def colours(seed=0, side=16):
    """Smooth colours, away from the edge of the gamut, as floats in 0-1."""
    coarse = np.random.default_rng(seed).integers(60, 220, (2, 2, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((side, side), Image.BILINEAR)) / 255


def as_bytes(unit):
    return (unit * 255).round().astype(np.uint8)


def features(data):
    return fewsight.embed(data, "pixels").features


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".tif":
        Image.fromarray(values).save(path, **options)
        return
    layout = {"photometric": "minisblack", "planarconfig": "contig"} if values.ndim == 3 else {}
    tifffile.imwrite(path, values, metadata=None, **layout | options)


def samples(seed, count=6, bands=3):
    """Two classes of 8-bit images, by their paths without a suffix."""
    rng = np.random.default_rng(seed)
    return {
        f"{label}/{number}": striped(rng, kind, 16, bands)
        for kind, label in enumerate("ab")
        for number in range(count)
    }


def save_all(folder, images, suffix, convert=lambda values: values, **options):
    for name, values in images.items():
        save(folder / f"{name}{suffix}", convert(values), **options)
    return folder


def fitted(data, out, encoder="pixels"):
    fewsight.compare(data, encoder, probe="logistic", permutations=0, out=out, settings=QUICK)
    return out


def answers(model, data):
    predictions = fewsight.predict(model, data).predictions
    return np.array([each.probability if each.label == "a" else 1 - each.probability for each in predictions])


def assert_same_answers(model, data, reference):
    expected = answers(model, reference)
    assert (expected > 0.5).tolist() == [True] * (len(expected) // 2) + [False] * (len(expected) // 2)
    np.testing.assert_allclose(answers(model, data), expected, atol=0.02)
    assert sum(each.unfamiliar for each in fewsight.predict(model, data).predictions) < len(expected) / 2


def twelve_bits(values):
    return (values * (4095 / 255)).round().astype(np.uint16)


# Colour profiles


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "in memory"])
def test_a_profile_is_converted_to_srgb(tmp_path, kind):
    image = Image.fromarray(as_bytes(icc.as_adobe(colours())))
    image.info["icc_profile"] = icc.adobe_profile()
    if kind != "in memory":
        lossless = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
        image.save(tmp_path / "a", format=kind, icc_profile=icc.adobe_profile(), **lossless)
    error = features([image] if kind == "in memory" else tmp_path) - colours().ravel()
    assert np.abs(error).mean() < 1 / 255 < np.abs(icc.as_adobe(colours()) - colours()).mean() / 3


@pytest.mark.parametrize("kind", ["png", "tif"])
@pytest.mark.parametrize("is_grey", [False, True])
def test_a_profile_is_converted_at_16_bits(tmp_path, kind, is_grey):
    expected = colours()[..., :1] if is_grey else colours()
    profile = icc.linear_grey_profile() if is_grey else icc.adobe_profile()
    values = ((icc.linear if is_grey else icc.as_adobe)(expected) * 65535).round().astype(np.uint16)
    if kind == "tif":
        tifffile.imwrite(tmp_path / "a", values.squeeze(), iccprofile=profile)
    else:
        body, content = b"iCCPname\0\0" + zlib.compress(profile), png16(values)
        chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        (tmp_path / "a").write_bytes(content[:33] + chunk + content[33:])
    np.testing.assert_allclose(load_images(tmp_path).read(0), expected, atol=1e-3)


def test_grey_and_cmyk_profiles(tmp_path):
    grey = colours()[..., 0]
    save(tmp_path / "grey/a.png", as_bytes(icc.linear(grey)), icc_profile=icc.linear_grey_profile())
    np.testing.assert_allclose(features(tmp_path / "grey")[0], grey.ravel(), atol=2.5 / 255)
    Image.new("CMYK", (16, 16), (255, 0, 0, 0)).save(
        tmp_path / "cyan.jpg", icc_profile=icc.black_ink_profile()
    )
    assert features(tmp_path / "cyan.jpg").min() > 0.97


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_srgb_or_damaged_profile_changes_nothing(tmp_path, is_damaged):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    save(tmp_path / "a.png", as_bytes(colours()), icc_profile=profile[:150] if is_damaged else profile)
    result = fewsight.embed(tmp_path, "pixels")
    assert np.array_equal(result.features, features([as_bytes(colours())]))
    assert any("profile is damaged" in notice for notice in result.notices) == is_damaged


def test_a_profile_changes_cached_features_but_not_which_image_it_is(tmp_path):
    save(tmp_path / "plain.png", as_bytes(colours()))
    save(tmp_path / "tagged.png", as_bytes(colours()), icc_profile=icc.adobe_profile())
    plain, tagged = (fewsight.embed(tmp_path / name, "classical") for name in ("plain.png", "tagged.png"))
    assert not np.array_equal(plain.features, tagged.features)
    assert (
        load_images(tmp_path / "plain.png").fingerprint()
        == load_images(tmp_path / "tagged.png").fingerprint()
    )


@pytest.fixture
def last_release(tmp_path, monkeypatch):
    """Unpacks what version 0.1.0 stored into the working folder."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/0.1.0.zip") as stored:
        stored.extractall(tmp_path)
    for file in (file for file in tmp_path.rglob("*") if file.suffix in TEXT):
        file.write_bytes(file.read_bytes().replace(HOME.encode(), tmp_path.as_posix().encode()))
    monkeypatch.chdir(tmp_path)


@sweep
def test_a_model_of_the_last_release_is_guarded_too(last_release):
    arrays = [np.asarray(Image.open(file)) for file in sorted(Path("images").rglob("*.png"))]
    expected = fewsight.predict("run", arrays).predictions
    assert fewsight.predict("run", [values.astype(np.int64) for values in arrays]).predictions == expected
    own = fewsight.predict("run", fewsight.embed(arrays, "run", "own.npz").out).predictions
    assert [each.label for each in own] == [each.label for each in expected]
    with pytest.raises(FewsightError, match="not what the model was fitted on"):
        fewsight.predict("run", fewsight.embed(arrays, "pretrain", "other.npz").out)


@pytest.mark.parametrize("folder", ["run", pytest.param("compare", marks=sweep)])
def test_a_model_of_the_last_release_ignores_profiles_as_it_did(last_release, folder):
    before, content_hashes = (
        fewsight.predict(folder, "images").predictions,
        load_images("images").content_hashes,
    )
    for file in Path("images").rglob("*.png"):
        Image.open(file).copy().save(file, icc_profile=icc.adobe_profile())
    assert fewsight.predict(folder, "images").predictions == before
    assert np.array_equal(load_images("images").content_hashes, content_hashes)


# Values on different scales

FORMS = {
    "8 bits": lambda values: values,
    "floats to 255": lambda values: values.astype(np.float32),
    "int64": lambda values: values.astype(np.int64),
    "floats to 1": lambda values: (values / 255).astype(np.float32),
    "8 bits in 16": lambda values: values.astype(np.uint16),
    "12 bits": twelve_bits,
    "12 bits as floats": lambda values: twelve_bits(values).astype(np.float32),
    "16 bits": lambda values: values.astype(np.uint16) * 257,
}
COMMON_PAIRS = {("8 bits", "int64"), ("12 bits", "8 bits")}
PAIRS = [
    pytest.param(first, second, marks=() if (first, second) in COMMON_PAIRS else sweep)
    for first in FORMS
    for second in FORMS
    # Between those two, the factor might as well be 10,000, as for reflectance.
    if first != second and {first, second} != {"floats to 1", "12 bits as floats"}
]


@pytest.mark.parametrize(("trained", "given"), PAIRS)
def test_new_images_are_put_on_the_models_scale(tmp_path, trained, given):
    model = fitted(save_all(tmp_path / "train", samples(0), ".tif", FORMS[trained]), tmp_path / "model")
    reference = [FORMS[trained](values) for values in samples(1).values()]
    assert_same_answers(model, [FORMS[given](values) for values in samples(1).values()], reference)


@pytest.mark.parametrize(
    ("first", "second"), [("8 bits", "12 bits"), ("floats to 1", "int64"), ("12 bits", "16 bits")]
)
def test_two_kinds_in_one_set_are_put_on_one_scale(first, second):
    images = list(samples(0).values())
    found = features([FORMS[form](values) for form in (first, second) for values in images])
    np.testing.assert_allclose(found[: len(images)], found[len(images) :], atol=0.005)


def test_an_8_bit_picture_in_a_wider_type_keeps_its_colours():
    images = np.stack([*samples(0).values()])
    np.testing.assert_allclose(features(images.astype(np.int64)), features(images), atol=1e-6)


@sweep
def test_a_dark_class_is_not_taken_for_fewer_bits(tmp_path):
    def with_dark_class(seed):
        return {name: values // (4 if name < "b" else 1) for name, values in samples(seed).items()}

    model = fitted(save_all(tmp_path / "train", with_dark_class(0), ".png"), tmp_path / "model")
    new = [*with_dark_class(1).values()]
    assert_same_answers(model, [*map(twelve_bits, new)], new)
    # Alone, these might as well be bright images of 10 bits.
    with pytest.raises(FewsightError, match="Either"):
        fewsight.predict(model, [*map(twelve_bits, new[:6])])


@sweep
def test_dim_12_bit_images_are_matched_to_their_8_bit_exports(tmp_path):
    def dim(values):
        return twelve_bits(values) // 4

    model = fitted(save_all(tmp_path / "train", samples(0), ".tif", dim), tmp_path / "model")
    new = [*map(dim, samples(1).values())]
    assert_same_answers(model, [as_bytes(values / 4095) for values in new], new)


def stretched(values):
    return as_bytes((values - values.min()) / np.ptp(values))


def test_exports_with_automatic_contrast_stop_the_command(tmp_path):
    deep = save_all(tmp_path / "deep", samples(0), ".tif", twelve_bits)
    model = fitted(deep, tmp_path / "model")
    with pytest.raises(FewsightError, match=r"8-bit values from 0 to 255.*Either"):
        fewsight.predict(model, save_all(tmp_path / "shown", samples(1), ".png", stretched))
    with pytest.raises(FewsightError, match=r"mixes bit depths.*Either"):
        fewsight.inspect(save_all(deep, samples(1), ".png", stretched))


def test_one_stray_on_an_unknown_scale_is_left_out(tmp_path):
    save_all(tmp_path, samples(0, count=10), ".tif", lambda values: values.astype(np.int16) * 9 - 1000)
    save(tmp_path / "a/preview.png", as_bytes(colours()))
    assert [skip.path for skip in fewsight.inspect(tmp_path).skipped] == ["a/preview.png"]


@sweep
def test_standardised_arrays_stop_a_model_of_8_bit_files(tmp_path):
    model = fitted(save_all(tmp_path / "train", samples(0), ".png"), tmp_path / "model")
    with pytest.raises(FewsightError, match="same type and units"):
        fewsight.predict(model, [(values - 110.0) / 40 for values in samples(1).values()])


@sweep
def test_one_dark_frame_is_not_rescaled_or_refused(tmp_path):
    model = fitted(save_all(tmp_path / "train", samples(0), ".tif", twelve_bits), tmp_path / "model")
    assert fewsight.predict(model, [samples(1)["a/0"].astype(np.uint16) // 8]).predictions[0].unfamiliar


@sweep
def test_a_network_rescales_on_a_cached_repeat_too(tmp_path):
    train = save_all(tmp_path / "train", samples(0), ".png")
    settings = CONV | {"optim.batch_size": 4}
    fewsight.pretrain(train, tmp_path / "net", method="supervised", budget="1step", settings=settings)
    new = save_all(tmp_path / "new", samples(1), ".tif", FORMS["floats to 255"])
    expected = fewsight.embed(list(samples(1).values()), tmp_path / "net").features
    for _ in range(2):
        result = fewsight.embed(new, tmp_path / "net")
        np.testing.assert_allclose(result.features, expected, atol=1e-5)
        assert any("one scale" in notice for notice in result.notices)


@sweep
def test_test_images_are_put_on_the_scale_of_the_training_images(tmp_path):
    train = save_all(tmp_path / "train", samples(0), ".tif", twelve_bits)
    scores = [
        [row.value for row in fewsight.evaluate(train, "pixels", test=test).results]
        for test in (
            save_all(tmp_path / "deep", samples(1), ".tif", twelve_bits),
            save_all(tmp_path / "bytes", samples(1), ".png"),
        )
    ]
    assert scores[0] == scores[1]


# GeoTIFFs, written by GDAL itself


def geotiff(path, values, mask=None, sidecar=False, **properties):
    rasterio = pytest.importorskip("rasterio")
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 0)}
    height, width, bands = values.shape
    options = {"photometric": "minisblack", "profile": "GeoTIFF" if sidecar else "GDALGeoTIFF"}
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=not sidecar),
        rasterio.open(
            path, "w", "GTiff", width, height, bands, dtype=values.dtype, **place, **options
        ) as file,
    ):
        file.write(values.transpose(2, 0, 1))
        for name, value in properties.items():
            setattr(file, name, value)
        if mask is not None:
            file.write_mask(mask)


@pytest.mark.parametrize("sidecar", [False, True])
def test_scale_and_offset_are_applied(tmp_path, sidecar):
    values = twelve_bits(samples(0, bands=4)["a/0"])
    geotiff(tmp_path / "a.tif", values, scales=[1e-4] * 4)
    geotiff(tmp_path / "b.tif", values + 1000, sidecar=sidecar, scales=[1e-4] * 4, offsets=[-0.1] * 4)
    assert (tmp_path / "b.tif.aux.xml").exists() == sidecar
    result = fewsight.embed(tmp_path, "pixels")
    np.testing.assert_allclose(result.features[0], result.features[1], atol=1e-6)
    np.testing.assert_allclose(load_images(tmp_path).read(1), values * 1e-4, atol=1e-6)
    assert result.skipped == []


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_every_way_to_mark_no_data_gives_the_same_image(tmp_path, dtype):
    values = samples(0)["a/0"].clip(1, 254).astype(dtype)
    is_valid = np.arange(16) >= np.full((16, 1), 7)

    def filled(value):
        return np.where(is_valid[..., None], values, value).astype(dtype)

    geotiff(tmp_path / "tag.tif", filled(0), nodata=0)
    geotiff(tmp_path / "internal.tif", filled(31), mask=is_valid)
    geotiff(tmp_path / "external.tif", filled(200), mask=is_valid, sidecar=True)
    geotiff(tmp_path / "xml.tif", filled(255))
    bands = "".join(
        f'<PAMRasterBand band="{n}"><NoDataValue>255</NoDataValue></PAMRasterBand>' for n in "123"
    )
    features(tmp_path)  # A sidecar that comes later is not hidden by the cache.
    (tmp_path / "xml.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    assert (tmp_path / "external.tif.msk").exists()
    result = fewsight.embed(tmp_path, "pixels")
    assert (len(result.paths), result.skipped) == (4, [])
    assert not np.ptp(result.features, axis=0).any()


def named(folder, images, order, names=("B2", "B3", "B4", "B8", "B11")):
    for name, values in images.items():
        geotiff(
            folder / f"{name}.tif", twelve_bits(values)[..., order], descriptions=[names[n] for n in order]
        )
    return folder


def test_bands_are_matched_to_the_models_by_name(tmp_path):
    model = fitted(named(tmp_path / "train", samples(0, bands=5), [0, 1, 2, 3]), tmp_path / "model")
    new = samples(1, count=3, bands=5)
    reference = named(tmp_path / "same", new, [0, 1, 2, 3])
    assert_same_answers(model, named(tmp_path / "reordered", new, [1, 0, 3, 2]), reference)
    spelt = ("b02", "b03", "b04", "b08", "b11")
    assert_same_answers(model, named(tmp_path / "more", new, [4, 3, 2, 1, 0], spelt), reference)
    with pytest.raises(FewsightError, match="has the bands B2, B3, B4, B11"):
        fewsight.predict(model, named(tmp_path / "other", new, [0, 1, 2, 4]))


def test_bands_are_matched_by_name_within_a_set(tmp_path):
    images = samples(0, count=2, bands=5)
    named(tmp_path / "x", images, [0, 1, 2, 3])
    named(tmp_path / "y", images, [3, 0, 1, 2])
    found = features(sorted(tmp_path.rglob("*.tif")))
    assert np.array_equal(found[:4], found[4:])
    named(tmp_path / "z", images, [0, 1, 2, 4])
    with pytest.raises(FewsightError, match="B11"):
        features(sorted(tmp_path.rglob("*.tif")))


def test_the_channels_of_ome_files_are_matched_by_name(tmp_path):
    planes, names = samples(0)["a/0"].transpose(2, 0, 1), np.array(["DAPI", "GFP", "Cy5"])
    for number, order in enumerate(([0, 1, 2], [2, 0, 1])):
        metadata = {"axes": "CYX", "Channel": {"Name": names[order].tolist()}}
        tifffile.imwrite(
            tmp_path / f"{number}.ome.tif", planes[order], photometric="minisblack", metadata=metadata
        )
    assert not np.ptp(features(tmp_path), axis=0).any()


# Transparency


def shapes(folder, seed, colours=("white", "white"), count=6):
    """Discs and bars on nothing."""
    rng = np.random.default_rng(seed)
    for label, colour in zip("ab", colours, strict=True):
        for number in range(count):
            image = Image.new("RGBA", (48, 48))
            left, top, right, bottom = rng.integers(0, 7, 4).tolist()
            if label == "a":
                ImageDraw.Draw(image).ellipse((left, top, 47 - right, 47 - bottom), colour)
            else:
                ImageDraw.Draw(image).rectangle((left, 16 + top, 47 - right, 32 - bottom), colour)
            save(folder / label / f"{number}.png", np.asarray(image))
    return folder


@pytest.mark.parametrize(
    ("colours", "background"), [(("white", "white"), 0), (("white", "black"), 128), (("red", "black"), 255)]
)
def test_shapes_are_laid_on_a_background_on_which_they_show(tmp_path, colours, background):
    found = features(shapes(tmp_path, 0, colours))
    assert np.ptp(found, axis=1).min() > 0.4
    assert set(as_bytes(found[6:, 0])) == {background}
    assert len(set(load_images(tmp_path).content_hashes)) == len(found)


def test_predict_uses_the_background_of_the_training_images(tmp_path):
    model = fitted(shapes(tmp_path / "train", 0, ("white", "black")), tmp_path / "model")
    new = shapes(tmp_path / "new", 1, ("white", "black"))
    together = answers(model, new)
    assert (together > 0.5).tolist() == [True] * 6 + [False] * 6
    np.testing.assert_allclose(answers(model, new / "a"), together[:6], atol=1e-6)
    in_memory = [Image.open(path).copy() for path in sorted(new.glob("b/*.png"))]
    np.testing.assert_allclose(answers(model, in_memory), together[6:], atol=1e-6)


@sweep
def test_white_shapes_can_be_learnt(tmp_path):
    assert np.ptp(features(shapes(tmp_path / "train", 0)), axis=0).any()
    model = fitted(tmp_path / "train", tmp_path / "model")
    assert (answers(model, shapes(tmp_path / "new", 1)) > 0.5).tolist() == [True] * 6 + [False] * 6
