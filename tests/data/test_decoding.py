import io
import os
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fewsight.core.errors import FewsightError
from fewsight.data.decoding.files import plain_jpeg_values, read_file
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from tests.data.samples import load, noise, reasons, unit_pixels, write_images

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)


def smooth(height=32, width=48):
    y, x = np.mgrid[:height, :width]
    return np.stack([y * 250 // height, x * 250 // width, (x + y) * 2], axis=2).astype(np.uint8)


def png16(values):
    """Written from the standard, so that no decoder's own encoder is the oracle."""
    height, width, bands = np.atleast_3d(values).shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


def encoded(pixels, kind, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format=kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "WEBP"])
@pytest.mark.parametrize("name", ["a.jpg", "a.TIF", "a", "a.dat"])
def test_lossless_formats_are_known_by_content(tmp_path, kind, name):
    (tmp_path / name).write_bytes(encoded(noise(0), kind, lossless=True))
    assert np.array_equal(load_images(tmp_path).read(0), noise(0))


@pytest.mark.parametrize("kind", ["JPEG", "AVIF", "HEIF"])
def test_lossy_formats(tmp_path, kind):
    pytest.importorskip("pillow_heif").register_heif_opener()
    (tmp_path / "a.png").write_bytes(encoded(smooth(), kind, quality=95))
    assert np.abs(unit_pixels(tmp_path) - smooth() / 255).mean() < 0.01


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"subsampling": 1}])
@pytest.mark.parametrize("shape", [(33, 47, 3), (20, 9)])
def test_the_quick_jpeg_path_equals_pillow(options, shape):
    content = encoded(noise(1, shape), "JPEG", **options)
    assert np.array_equal(plain_jpeg_values(content), np.atleast_3d(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("form", ["png", "<", ">", "jp2", "pgm"])
def test_a_12_bit_ramp_keeps_every_level(tmp_path, form):
    path = tmp_path / "ramp"
    if form in "<>":
        tifffile.imwrite(path, RAMP, byteorder=form)
    elif form == "pgm":
        path.write_bytes(b"P5 64 64 65535\n" + RAMP.astype(">u2").tobytes())
    else:
        path.write_bytes(png16(RAMP) if form == "png" else imagecodecs.jpeg2k_encode(RAMP, level=0))
    images = load_images(tmp_path)
    assert np.array_equal((images.read(0)[..., 0] * 65535).round(), RAMP)
    unit = PixelScaling.fit(images).to_unit(images.read(0))
    assert np.allclose(unit[..., 0], RAMP / 4095, atol=1e-6)


@pytest.mark.parametrize("form", ["png", "tiff", "ppm"])
def test_16_bit_colour_keeps_its_low_bytes(tmp_path, form):
    values = noise(2, top=4096, dtype=np.uint16)
    if form == "tiff":
        tifffile.imwrite(tmp_path / "a", values, photometric="rgb")
    else:
        ppm = b"P6\n8 6\n65535\n" + values.astype(">u2").tobytes()
        (tmp_path / "a").write_bytes(png16(values) if form == "png" else ppm)
    assert np.array_equal((unit_pixels(tmp_path) * 65535).round(), values)


def test_13_bands_planar_and_interleaved_with_a_stray_colour_file(tmp_path):
    values = noise(3, (5, 7, 13), 10_000, np.uint16)
    planes = values.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "b.tif", planes, photometric="minisblack", planarconfig="separate")
    tifffile.imwrite(tmp_path / "c.tif", planes, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "d.ome.tif", planes, metadata={"axes": "CYX"})
    images, notices = load(write_images(tmp_path, "stray.png"))
    assert (len(images), images.bands) == (4, 13)
    assert all(np.array_equal((images.read(index) * 65535).round(), values) for index in range(4))
    assert "3 bands" in reasons(images)["stray.png"]
    assert "stray.png" in notices
    assert len(set(PixelScaling.fit(images).mean)) == 13


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "11 pages"),
        ({"metadata": None}, "11 pages"),
        ({"imagej": True, "metadata": {"axes": "TYX"}}, "11 time"),
    ],
)
def test_an_11_page_tiff_is_skipped_with_its_reason(tmp_path, options, reason):
    tifffile.imwrite(tmp_path / "stack.tif", noise(4, (11, 8, 8)), **options)
    assert reason in reasons(load_images(write_images(tmp_path, "a.png")))["stack.tif"]


def test_a_pyramid_is_read_at_full_size(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(smooth(), metadata=None)
        tiff.write(smooth()[::2, ::2], subfiletype=1, metadata=None)
    assert np.array_equal(load_images(tmp_path).read(0), smooth())


def test_a_huge_tiff_is_refused_from_its_header_and_tiles_are_advised(tmp_path):
    tile = zlib.compress(bytes(2000 * 2000))
    shape = {"shape": (20_000, 20_000), "dtype": np.uint8, "tile": (2000, 2000)}
    tifffile.imwrite(tmp_path / "scene.tif", iter([tile] * 100), compression="zlib", **shape)
    with pytest.raises(FewsightError, match=r"scene.tif \(too large \(20,000 x 20,000.*tiles"):
        load_images(tmp_path)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_png_that_claims_a_huge_size_is_refused(tmp_path, side):
    content = bytearray(png16(RAMP))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(FewsightError, match="too large"):
        load_images(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_orientation_is_applied_once(tmp_path, kind, orientation):
    stored = Image.fromarray(smooth())
    stored.getexif()[274] = orientation
    stored.save(
        tmp_path / "a", format=kind, exif=stored.getexif(), **({} if kind == "TIFF" else {"quality": 98})
    )
    expected = np.asarray(ImageOps.exif_transpose(stored))
    assert load_images(tmp_path).sizes.tolist() == [list(expected.shape[:2])]
    assert np.abs(unit_pixels(tmp_path) - expected / 255).mean() < 0.01


def test_copies_turned_by_their_tag_are_duplicates_but_share_no_cached_features(tmp_path):
    image = Image.fromarray(smooth())
    for orientation in range(1, 9):
        image.getexif()[274] = orientation
        image.save(tmp_path / f"{orientation}.jpg", exif=image.getexif())
    images = load_images(tmp_path)
    assert len(set(images.content_hashes)) == 1
    assert len({images.subset([index]).content_fingerprint() for index in range(8)}) == 8


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_what_lies_under_transparent_pixels_does_not_matter(tmp_path, kind):
    for name in (1, 2):
        layers = np.dstack([noise(0), np.full((6, 8), 255, np.uint8)])
        layers[:2] = np.dstack([noise(name)[:2], np.zeros((2, 8), np.uint8)])
        layers[2, :, 3] = 100
        (tmp_path / str(name)).write_bytes(encoded(layers, kind, lossless=True, exact=True))
    images, notices = load(tmp_path)
    expected = Image.alpha_composite(Image.new("RGBA", (8, 6), "white"), Image.fromarray(layers))
    assert np.abs(images.read(0) - np.asarray(expected, int)[..., :3]).max() <= 1
    assert images.content_hashes[0] == images.content_hashes[1]
    assert "white" in notices


@pytest.mark.parametrize("last", [noise(4, (6, 8), 5000, np.uint16), 0, 7, 900 * np.eye(6, 8)])
def test_a_measurement_that_is_tagged_as_alpha_stays_a_band(tmp_path, last):
    values = noise(5, (6, 8, 4), 5000, np.uint16)
    values[..., 3] = last
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    images, notices = load(tmp_path)
    assert np.array_equal((images.read(0) * 65535).round(), values)
    assert "tagged as transparency" in notices


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("P", "PNG"), ("P", "TIFF"), ("1", "PNG"), ("1", "TIFF"), ("CMYK", "TIFF"), ("LA", "PNG")],
)
def test_colour_modes(tmp_path, mode, kind):
    image = Image.fromarray(smooth()).convert(mode)
    image.save(tmp_path / "a", format=kind)
    assert np.abs(unit_pixels(tmp_path) - np.asarray(image.convert("RGB")) / 255).max() < 0.005


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.fromarray(smooth()).convert("CMYK").save(tmp_path / "a.jpg", quality=98)
    assert np.abs(unit_pixels(tmp_path) - smooth() / 255).mean() < 0.01


def test_a_tiff_in_which_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(6, (6, 8)), photometric="miniswhite")
    assert np.array_equal(load_images(tmp_path).read(0)[..., 0], 255 - noise(6, (6, 8)))


@pytest.mark.parametrize(("dtype", "marker"), [("uint16", 0), ("int16", -1), ("float32", -3.4e38)])
def test_a_tagged_no_data_value(tmp_path, dtype, marker):
    values = (noise(7, (6, 8), 200) + 1).astype(dtype)
    values[0] = marker
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, str(marker))])
    assert np.isnan(unit_pixels(tmp_path)).any(axis=(1, 2)).tolist() == [True] + [False] * 5


def test_each_bad_file_is_listed_with_its_reason(tmp_path):
    whole = {kind: encoded(noise(8, (64, 64, 3)), kind) for kind in ("JPEG", "PNG", "TIFF", "WEBP", "BMP")}
    for kind, content in whole.items():
        (tmp_path / f"cut.{kind}").write_bytes(content[: len(content) // 2])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "notes.txt").write_text("Batch two")
    (tmp_path / "dead.jpg").symlink_to("nowhere.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    images, notices = load(write_images(tmp_path, "good.png"))
    expected = {f"cut.{kind}": "cut off" for kind in whole} | {
        "empty.jpg": "empty",
        "page.jpg": "not an image",
        "notes.txt": "not an image",
        "dead.jpg": "link to nothing",
        "pipe.jpg": "not a regular file",
    }
    assert images.paths == ["good.png"]
    assert {path: expected[path] in reason for path, reason in reasons(images).items()} == dict.fromkeys(
        expected, True
    )
    assert "10 files" in notices


def test_an_animation_gives_its_first_frame_and_says_so(tmp_path):
    frames = [Image.fromarray(noise(seed)) for seed in range(3)]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    images, notices = load(tmp_path)
    assert np.array_equal(images.read(0), noise(0))
    assert "first frame" in notices


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP"])
@given(edits=st.dictionaries(st.integers(0, 150), st.integers(0, 255), max_size=3), cut=st.integers(0, 200))
def test_a_damaged_file_gives_pixels_or_a_reason(tmp_path_factory, kind, edits, cut):
    content = bytearray(encoded(noise(9, (12, 12, 3)), kind))
    for position, byte in edits.items():
        content[position % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[: len(content) - cut])
    try:
        assert read_file(str(path)).pixels.ndim == 3
    except Unreadable as reason:
        assert str(reason)


def test_without_its_extra_a_heic_photo_names_a_package_that_pip_can_find(tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.data.decoding.files.readable_formats", lambda: ("JPEG", "PNG"))
    (photo := tmp_path / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    with pytest.raises(Unreadable, match='pip install "pillow-heif'):
        read_file(str(photo))
