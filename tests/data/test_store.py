import errno
import os
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.data.io import first_reading, listing, store
from fewsight.data.io.assembly import listed_images
from fewsight.data.loading import concatenate, load_images
from fewsight.data.structure import Structure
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
    monkeypatch.setattr(listing, "read_file", lambda path, z: calls.append(path) or read_file(path, z))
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


@pytest.mark.parametrize(
    ("shape", "size", "scaled", "corner"),
    [((40, 100), (20, 20), (20, 50), (0, 15)), ((90, 30), (8, 16), (48, 16), (20, 0))],
)
def test_a_crop_is_the_centre_of_the_image_scaled_to_cover_it(tmp_path, shape, size, scaled, corner):
    image = Image.fromarray(noise(0, (*shape, 3)))
    image.save(tmp_path / "a.png")
    images = load_images(tmp_path / "a.png")
    (top, left), (height, width) = corner, size
    cropped = image.resize(scaled[::-1], Image.BICUBIC).crop((left, top, left + width, top + height))
    for fit, expected in (("stretch", image.resize(size[::-1], Image.BICUBIC)), ("crop", cropped)):
        assert np.array_equal(images.store(size, fit).take([0]), [expected])
        assert np.array_equal(images.resized([0], size, fit), [expected])
    with pytest.raises(FewsightError, match="stretch"):
        images.store(size, "strech")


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


def bytes_in(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


@pytest.mark.parametrize("is_kept", [True, False])
def test_an_added_file_is_decoded_alone_and_takes_only_its_own_room(
    folder, cache, decoded, monkeypatch, is_kept
):
    monkeypatch.setattr(first_reading, "_LARGEST_KEPT_IMAGE", 1000 if is_kept else 0)
    keys = load_images(folder).pixel_keys()
    assert_whole(folder)
    before = bytes_in(cache)
    decoded.clear()
    images = load_images(write_images(folder, "0.png"))
    assert np.array_equal(images.store((5, 5)).take([0])[0], bicubic(pixels_of("0.png"), 5))
    assert set(decoded) == {str(folder / "0.png")}
    assert np.array_equal(images.pixel_keys()[1:], keys)
    assert bytes_in(cache) - before <= before / len(NAMES)


def test_renamed_moved_and_copied_files_are_not_decoded_or_resized_again(folder, decoded, monkeypatch):
    assert_whole(folder)
    decoded.clear()
    monkeypatch.setattr(store, "resize", None)
    moved = folder.rename(folder.with_name("moved"))
    assert_whole(shutil.copytree(moved, folder.with_name("copied")))
    (moved / "00.png").rename(moved / "z.png")
    shutil.copy(moved / "01.png", moved / "zz.png")
    batch = load_images(moved).store((5, 5)).take([-2, -1])
    assert np.array_equal(batch, [bicubic(pixels_of(name), 5) for name in NAMES[:2]])
    assert decoded == []


def test_an_unchanged_file_is_not_read_again(folder, monkeypatch):
    assert_whole(folder)
    monkeypatch.setattr(listing, "hash_file", None)
    monkeypatch.setattr(listing, "read_file", None)
    assert_whole(folder)


def test_folders_that_swap_names_are_noticed_though_sizes_and_times_agree(tmp_path, monkeypatch):
    root = write_images(tmp_path / "images", "a/0.png", "b/0.png")
    plain_stat = os.stat

    def coarse_stat(path, **options):
        status = plain_stat(path, **options)
        return os.stat_result((*status[:6], 1, 0, 0, 0), {"st_mtime_ns": 0, "st_ctime_ns": 0})

    with monkeypatch.context() as patch:
        patch.setattr(listing, "os", SimpleNamespace(**vars(os) | {"stat": coarse_stat}))
        load_images(root)
        for old, new in ("ac", "ba", "cb"):
            (root / old).rename(root / new)
        assert np.array_equal(load_images(root).read(0), pixels_of("b/0.png"))


def test_a_sidecar_that_comes_changes_and_goes_is_noticed(tmp_path):
    (tmp_path / "images").mkdir()
    tifffile.imwrite(tmp_path / "images/a.tif", np.full((4, 4), 0.25, np.float32))
    sidecar = tmp_path / "images/a.tif.aux.xml"
    for scale in (1, 2, 3, 1):
        sidecar.write_text(f"<PAMDataset><PAMRasterBand><Scale>{scale}</Scale></PAMRasterBand></PAMDataset>")
        if scale == 1:
            sidecar.unlink()
        assert np.allclose(load_images(tmp_path / "images").store((2, 2)).take([0]), 0.25 * scale)


def test_the_same_bytes_are_converted_for_the_set_that_they_are_in(tmp_path):
    """A transparent image is laid on the background that its set needs, whatever was cached before."""
    corners = []
    for name, level in (("dark", 0), ("light", 255)):
        (tmp_path / name).mkdir()
        for file, shade in (("a.png", 128), ("b.png", level), ("c.png", level)):
            pixels = np.zeros((16, 16, 4), np.uint8)
            pixels[5:11, 5:11] = (shade, shade, shade, 255)
            Image.fromarray(pixels).save(tmp_path / name / file)
        corners.append(load_images(tmp_path / name).store((8, 8)).take([0])[0, 0, 0, 0])
    assert corners == [255, 0]


def test_a_file_that_is_replaced_while_it_is_decoded_spoils_nothing(folder, monkeypatch):
    read_file = listing.read_file

    def replacing(path, z):
        if path.endswith(NAMES[3]):
            Image.fromarray(noise(2)).save(path)
        return read_file(path)

    with monkeypatch.context() as patch, pytest.raises(FewsightError, match="changed"):
        patch.setattr(listing, "read_file", replacing)
        load_images(folder)
    assert_whole(write_images(folder, NAMES[3]))


def test_a_pickled_set_carries_only_its_own_pixels(folder):
    load_images(folder)
    content = pickle.dumps(load_images(folder / NAMES[-1]))
    assert pixels_of(NAMES[0]).tobytes() not in content
    assert np.array_equal(pickle.loads(content).read(0), pixels_of(NAMES[-1]))


def test_rows_are_known_before_anything_is_decoded(folder, decoded):
    (folder / NAMES[1]).write_bytes(b"")
    source = listing.Files(folder, NAMES)
    images = listed_images("images", listing.Listing(source, NAMES, labels=["a", "b"] * 20)).subset([3, 1])
    assert (images.paths, images.classes, images.file(0)) == (["03.png", "01.png"], ["b"], source.path(3))
    with pytest.raises(FewsightError, match="no table describes"):
        load_images(folder, Structure.of("patient"))
    assert decoded == []
    assert np.array_equal(images.read(0), pixels_of(NAMES[3]))
    with pytest.raises(FewsightError, match=r"01\.png: an empty file"):
        images.read(1)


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
    monkeypatch.setattr(first_reading, "_LARGEST_KEPT_IMAGE", 0)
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
def test_a_kill_leaves_nothing_false_and_loses_little(folder, decoded, function):
    preamble = (
        "import itertools, os\nfrom fewsight.data.io import keyed_store, listing, parallel, store\n"
        "keyed_store._MOST_PENDING_BYTES = 1000\n"
        # How far one thread gets ahead of another depends on the machine's load.
        "parallel._SECONDS_TO_WARM_UP = float('inf')\n"
        f"calls, real = itertools.count(), {function}\n"
        f"{function} = lambda *given: os._exit(9) if next(calls) == 35 else real(*given)"
    )
    assert start(folder, preamble).wait() == 9
    assert_whole(folder)
    assert len(decoded) < len(NAMES) / 2


def test_two_processes_fill_one_cache(folder):
    assert [process.wait() for process in [start(folder), start(folder)]] == [0, 0]


def test_clearing_the_cache_spares_other_files_and_running_commands(folder, cache, cli):
    images = load_images(folder)
    (write_images(cache, "images/holiday.png") / "notes.txt").touch()
    assert cli("cache", "--json").json["used"]["images"] > 40 * 6 * 8 * 3
    assert cli("cache", "--clear", "--json").json["freed"] > 0
    assert sorted(path.name for path in cache.rglob("*")) == ["holiday.png", "images", "notes.txt"]
    assert np.array_equal(images.store((5, 5)).take([0])[0], bicubic(pixels_of(NAMES[0]), 5))
