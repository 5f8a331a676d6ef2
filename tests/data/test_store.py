import errno
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.data.io import decoded as decoding
from fewsight.data.io import listing, store
from fewsight.data.loading import concatenate, load_images
from tests.data.samples import noise, pixels_of, write_images

NAMES = [f"{number:02}.png" for number in range(40)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "images", *NAMES)


@pytest.fixture
def decoded(monkeypatch):
    calls, read_file = [], listing.read_file
    monkeypatch.setattr(listing, "read_file", lambda path: calls.append(path) or read_file(path))
    return calls


def bicubic(pixels, side):
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.BICUBIC))


def assert_whole(folder, side=5):
    batch = load_images(folder).store((side, side)).take(range(len(NAMES)))
    assert np.array_equal(batch, [bicubic(pixels_of(name), side) for name in NAMES])


def test_mixed_shapes_are_stretched_exactly_as_pillow_does(tmp_path):
    shapes = [(64, 128, 3), (128, 64, 3), (65, 97), (400, 300, 3)]
    originals = [Image.fromarray(noise(seed, shape)) for seed, shape in enumerate(shapes)]
    (tmp_path / "images").mkdir()
    for number, image in enumerate(originals):
        image.save(tmp_path / "images" / f"{number}.png")
    images = load_images(tmp_path / "images")
    assert images.sizes.tolist() == [list(shape[:2]) for shape in shapes]
    expected = [bicubic(np.asarray(image.convert("RGB")), 48) for image in originals]
    assert np.array_equal(images.store((48, 48)).take([0, 1, 2, 3]), expected)


def test_no_data_does_not_spread_when_resized():
    values = np.full((1, 32, 32), 5, np.float32)
    values[0, :16], values[0, 25, 25] = np.nan, np.nan
    small = load_images(values).store((8, 8)).take([0])[0]
    assert np.isnan(small[:4]).all()
    assert np.allclose(small[4:], 5)


def test_subsets_keep_their_order_and_batches_are_private(folder):
    part = load_images(folder).subset([7, 3, 30]).subset([2, 0])
    part.store((5, 5)).take([0])[:] = 0
    assert np.array_equal(part.store((5, 5)).take([1, 0]), [bicubic(pixels_of(NAMES[n]), 5) for n in (7, 30)])
    assert np.array_equal(part.read(0), pixels_of(NAMES[30]))
    assert part.subset([]).store((5, 5)).take([]).shape == (0, 5, 5, 3)
    assert_whole(folder)


def test_concatenated_sets_keep_each_image_with_its_name(folder):
    grey = noise(1, (2, 6, 8), 65536, np.uint16)
    colour = load_images(folder)
    joined = concatenate([colour.subset([4]), load_images((grey, ["x", "y"])), colour.subset([4])])
    assert (joined.bands, joined.labels, len(set(joined.paths))) == (3, [None, "x", "y", None], 4)
    assert np.allclose(joined.read(2), grey[1, ..., None] / 65535)
    assert np.allclose(joined.store((5, 5)).take([1, 3])[1], bicubic(pixels_of(NAMES[4]), 5) / 255)
    with pytest.raises(FewsightError, match="5 bands"):
        concatenate([colour, load_images(noise(2, (1, 8, 8, 5)))])


def test_colour_turns_grey_as_in_pillow(folder):
    grey = load_images(folder).with_bands(1).read(0)[..., 0]
    assert np.abs(grey - np.asarray(Image.fromarray(pixels_of(NAMES[0])).convert("L"), int)).max() <= 1


def test_each_file_is_decoded_and_resized_once(folder, decoded, monkeypatch):
    assert_whole(folder, 4)
    assert_whole(folder, 5)
    monkeypatch.setattr(store, "resize", None)
    assert_whole(folder, 5)
    assert len(decoded) == len(NAMES)


def test_an_overwritten_and_a_deleted_file_are_noticed(folder):
    Image.fromarray(noise(1)).save(folder / "00.bmp")
    before = load_images(folder)
    before.store((5, 5))
    status = (folder / "00.bmp").stat()
    Image.fromarray(noise(2)).save(folder / "00.bmp")
    os.utime(folder / "00.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(load_images(folder).store((5, 5)).take([0])[0], bicubic(noise(2), 5))
    (folder / "01.png").unlink()
    after = load_images(folder)
    assert len(after) == len(before) - 1
    assert after.content_fingerprint() != before.content_fingerprint()


def test_a_file_that_changes_during_a_command_is_an_error(folder, monkeypatch):
    monkeypatch.setattr(decoding, "_LARGEST_KEPT_IMAGE", 0)
    images = load_images(folder)
    Image.fromarray(noise(2)).save(folder / NAMES[3])
    with pytest.raises(FewsightError, match="changed"):
        images.store((5, 5))


@pytest.mark.parametrize("name", ["index", "data"])
@pytest.mark.parametrize("which", range(4))
def test_a_cut_off_cache_file_is_made_again(folder, cache, decoded, name, which):
    assert_whole(folder)
    victims = sorted(cache.rglob(name))
    assert len(victims) == 4
    os.truncate(victims[which], victims[which].stat().st_size // 2 + 1)
    assert_whole(folder)
    decoded.clear()
    assert_whole(folder, 7)
    assert decoded == []


@pytest.mark.parametrize("stage", ["reading", "resizing"])
def test_a_full_disk_is_named_and_leaves_nothing_false(folder, monkeypatch, stage):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    images = load_images(folder) if stage == "resizing" else None
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(FewsightError, match="No space left"):
            (images or load_images(folder)).store((5, 5))
    assert_whole(folder)


def start(folder, preamble=""):
    code = f"{preamble}\nfrom tests.data.test_store import assert_whole\nassert_whole({str(folder)!r})"
    return subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )


@pytest.mark.parametrize("function", ["listing.read_file", "store.resize"])
def test_a_kill_leaves_nothing_false(folder, function):
    preamble = (
        "import itertools, os\nfrom fewsight.data.io import listing, store\n"
        f"calls, real = itertools.count(), {function}\n"
        f"{function} = lambda *given: os._exit(9) if next(calls) == 35 else real(*given)"
    )
    assert start(folder, preamble).wait() == 9
    assert_whole(folder)


def test_two_processes_fill_one_cache(folder):
    assert [process.wait() for process in [start(folder), start(folder)]] == [0, 0]


def test_clearing_the_cache_spares_other_files_and_running_commands(folder, cache, cli):
    images = load_images(folder)
    (write_images(cache, "images/holiday.png") / "notes.txt").touch()
    assert cli("cache", "--json").json["used"]["images"] > 40 * 6 * 8 * 3
    assert cli("cache", "--clear", "--json").json["freed"] > 0
    assert sorted(path.name for path in cache.rglob("*")) == ["holiday.png", "images", "notes.txt"]
    assert np.array_equal(images.store((5, 5)).take([0])[0], bicubic(pixels_of(NAMES[0]), 5))
