import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from scipy import ndimage

from fewsight.core.files import cache_root
from fewsight.data.dataset import joined_by
from fewsight.data.loading import load_images
from fewsight.data.near_duplicates import candidates, thumbnails
from fewsight.data.near_duplicates import search as searching
from fewsight.data.near_duplicates.alignment import align
from fewsight.data.splits import groups_across
from tests.pictures import photograph, striped, with_noise


def noisy_pairs(count):
    rng = np.random.default_rng(0)
    pictures = np.stack([photograph(rng, 32) for _ in range(count)])
    return np.concatenate([pictures, with_noise(rng, pictures, 2)])


@pytest.mark.parametrize("seed", range(5))
def test_joined_rows_match_the_transitive_closure(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.integers(40, size=30).astype(np.uint64)
    names = [None if number > 9 else str(number) for number in rng.integers(20, size=30)]
    linked = (numbers[:, None] == numbers) | np.array(
        [[a is not None and a == b for a in names] for b in names]
    )
    for _ in range(5):
        linked = linked @ linked
    assert joined_by(numbers, names).tolist() == np.unique(linked.argmax(1), return_inverse=True)[1].tolist()


def test_sampling_and_blurring_match_scipy():
    rng = np.random.default_rng(0)
    images = rng.random((2, 3, 8, 8), np.float32)
    points = rng.uniform(-1.2, 1.2, (2, 2, 50)).astype(np.float32)
    expected = ndimage.map_coordinates(images[1, 2], (points[1, ::-1] + 1) * 4 - 0.5, order=1, mode="nearest")
    assert thumbnails.sample(images, points)[1, 2] == pytest.approx(expected, abs=2e-3)
    assert thumbnails.blur(images, 1.5) == pytest.approx(
        ndimage.gaussian_filter(images, (0, 0, 1.5, 1.5)), abs=1e-5
    )


def test_alignment_recovers_a_turn():
    picture = Image.fromarray(photograph(np.random.default_rng(0), 128)).convert("L")
    first, second = (
        thumbnails.local_contrast(np.asarray(image.resize((32, 32)), np.float32)[None])
        for image in (picture, picture.rotate(6, Image.Resampling.BILINEAR))
    )
    transforms, correlation = align(first, second, np.eye(3, dtype=np.float32)[None], steps=8)
    cos, sin = np.cos(np.radians(6)), np.sin(np.radians(6))
    assert transforms[0, :2] == pytest.approx(np.array([[cos, sin, 0], [-sin, cos, 0]]), abs=0.02)
    assert correlation > 0.9


@pytest.mark.parametrize(("most_searched_exactly", "least_found"), [(2000, 1.0), (300, 0.95)])
def test_neighbours_match_a_full_search(most_searched_exactly, least_found, monkeypatch):
    monkeypatch.setattr(candidates, "_MOST_SEARCHED_EXACTLY", most_searched_exactly)
    rng = np.random.default_rng(0)
    vectors = (np.tile(rng.normal(size=(600, 40)), (2, 1)) + 0.3 * rng.normal(size=(1200, 40))).astype("f")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    owners = rng.integers(100, size=1200)
    cosines = np.where(owners[:, None] == owners, -1, vectors @ vectors.T)
    found, _ = candidates.nearest_neighbours(vectors, owners, 2)
    assert (found[:, 0] == cosines.argmax(axis=1)).mean() >= least_found
    assert (owners[found[:, 0]] != owners).all()


def test_an_index_on_disk_gives_the_candidates_of_one_in_memory(monkeypatch):
    monkeypatch.setattr(candidates, "_MOST_SEARCHED_EXACTLY", 300)
    pictures = thumbnails.Thumbnails(load_images(noisy_pairs(40)).parts)
    families = np.where(np.arange(80) < 70, np.arange(80), -1)
    in_memory = candidates.Index(pictures).candidates(families)
    monkeypatch.setattr("fewsight.data.io.large_arrays.MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(candidates, "_ROWS_READ_AT_ONCE", 100)
    on_disk = candidates.Index(pictures).candidates(families)
    assert len(in_memory.pairs) > 30 and np.array_equal(on_disk.pairs, in_memory.pairs)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's account of mapped pages.")
def test_thumbnails_that_were_taken_do_not_stay_resident(class_folders):
    def resident():
        maps = psutil.Process().memory_maps()
        return sum(each.rss for each in maps if each.path.startswith(str(cache_root())))

    small = thumbnails.Thumbnails(load_images(class_folders).parts)
    every = np.arange(len(small))
    small.prepare(128, every)
    before = resident()
    first = small.take(128, every)
    assert resident() - before < 128 * 128 * 3
    assert first.any() and (small.take(128, every) == first).all()


def test_keys_depend_on_neither_the_order_nor_the_subset():
    pixels = noisy_pairs(10)
    order = np.random.default_rng(0).permutation(20)
    images = load_images(pixels)
    assert images.copies().tolist() == [*range(10)] * 2
    assert load_images(pixels[order]).copy_keys().tolist() == images.copy_keys()[order].tolist()
    assert images.subset([13, 4]).copy_keys().tolist() == images.copy_keys()[[3, 14]].tolist()
    assert images.group_ids(near_duplicates=False).tolist() == [*range(20)]


def test_units_hold_across_sets_of_other_bands():
    pixels = noisy_pairs(6)
    grey = load_images([Image.fromarray(picture).convert("L") for picture in pixels[9:]])
    colour = load_images(pixels[:6])
    first, nothing, second = groups_across([colour, colour.subset([]), grey])
    assert (first.tolist(), nothing.tolist(), second.tolist()) == ([0, 1, 2, 3, 4, 5], [], [3, 4, 5])


def test_a_search_is_cached_and_a_damaged_entry_is_made_again(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
    for row, picture in enumerate(noisy_pairs(3)):
        Image.fromarray(picture).save(tmp_path / f"{row}.png")
    searches = []
    search = searching.search
    monkeypatch.setattr(searching, "search", lambda images: searches.append(1) or search(images))
    for _ in range(2):
        images = load_images(tmp_path)
        assert images.copies().tolist() == [0, 1, 2] * 2
    assert len(searches) == 1
    (entry,) = cache_root().glob("images/*.copies.npy")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert load_images(tmp_path).copies().tolist() == [0, 1, 2] * 2
    assert len(searches) == 2


def smooth_blobs(rng, _):
    return np.asarray(Image.fromarray(rng.integers(255, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32)))


@pytest.mark.parametrize("draw", [smooth_blobs, lambda rng, kind: striped(rng, kind, 32)])
def test_chance_likeness_in_a_small_set_joins_nothing(draw):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        images = load_images(np.stack([draw(rng, number % 3) for number in range(27)]))
        assert len(set(images.copies())) == 27, seed
