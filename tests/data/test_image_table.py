import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy import fft

from fewsight.core.errors import FewsightError
from fewsight.core.run_folder import IMAGE_TABLE_FILE
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.data.near_duplicates.signatures import are_copies_of
from tests.data.samples import noise
from tests.pictures import photograph


@pytest.fixture
def images():
    return load_images(noise(0, (6, 20, 24, 3)))


def test_a_stored_table_tells_who_learned_from_what(images, tmp_path):
    def hashes(*rows):
        return sorted(images.content_hashes[list(rows)].tolist())

    start = ImageTable.joined(
        ImageTable.of({"unlabelled": images.subset([0])}),
        ImageTable.of({"labelled": images.subset([1])}, origin="head"),
    )
    ImageTable.joined(
        start.inherited("start"),
        ImageTable.of(
            {"unlabelled": images.subset([2, 3, 2]), "validation": None, "test": images.subset([5])}
        ),
        ImageTable.of({"labelled": images.subset([3, 4])}, origin="head"),
    ).save(tmp_path)
    table = ImageTable.load(tmp_path)
    assert len(table) == 6
    assert (table.learned_from.tolist(), table.used_labels) == (hashes(0, 2, 3, 4), True)
    assert (table.of_encoder().learned_from.tolist(), table.of_encoder().used_labels) == (
        hashes(0, 2, 3),
        False,
    )
    assert table.hashes("test").tolist() == hashes(5)


def test_groups_are_stored_as_hashes_that_spellings_share(images, tmp_path):
    named = replace(images, groups=["Smith-01", "smith1", "Jones-02", None, None, None])
    table = ImageTable.of({"test": named})
    table.save(tmp_path)
    by_image = dict(zip(table.content_hashes.tolist(), table.group_hashes.tolist(), strict=True))
    first, second, third, fourth = (by_image[each] for each in images.content_hashes[:4].tolist())
    assert first == second != third != fourth == 0
    assert b"smith" not in (tmp_path / IMAGE_TABLE_FILE).read_bytes().lower()


@pytest.mark.parametrize(
    ("recipe", "used_labels"), [('method = "dino"', False), ('method = "supervised"', True)]
)
def test_the_hashes_of_format_1_are_read_as_a_table(tmp_path, recipe, used_labels):
    save_file({"digests": np.array([3, -1])}, tmp_path / IMAGE_TABLE_FILE)
    (tmp_path / "recipe.toml").write_text(recipe)
    table = ImageTable.load(tmp_path)
    assert (table.learned_from.tolist(), table.used_labels) == ([3, 2**64 - 1], used_labels)


def test_an_empty_table_is_read_back_and_a_cut_off_one_is_refused(tmp_path):
    ImageTable.empty().save(tmp_path)
    assert len(ImageTable.load(tmp_path)) == 0
    (tmp_path / IMAGE_TABLE_FILE).write_bytes((tmp_path / IMAGE_TABLE_FILE).read_bytes()[:20])
    with pytest.raises(FewsightError, match="cut off"):
        ImageTable.load(tmp_path)


def test_a_signature_is_the_signs_of_the_dct(images):
    coefficients = fft.dctn(images.read(0) @ np.array([0.299, 0.587, 0.114]))[1:17, 1:17]
    assert np.array_equal(np.unpackbits(images.signatures()[0]), coefficients.ravel() > 0)


def test_a_resized_and_recompressed_copy_has_a_close_signature():
    rng = np.random.default_rng(0)
    originals = [Image.fromarray(photograph(rng)) for _ in range(8)]
    copies = []
    for original in originals:
        file = io.BytesIO()
        original.resize((400, 300)).save(file, "JPEG", quality=70)
        copies.append(Image.open(file))
    own, other = (np.unpackbits(load_images(each).signatures(), axis=1) for each in (originals, copies))
    distances = (own[:, None] != other).sum(axis=2)
    assert distances.diagonal().max() < 32
    assert distances[~np.eye(8, dtype=bool)].min() > 80


@pytest.mark.parametrize(("copies", "found"), [(18, 20), (10, 10)])
def test_the_few_unrecognised_images_of_a_set_that_was_saved_again_count_as_copies(copies, found):
    rng = np.random.default_rng(0)
    known = rng.integers(256, size=(40, 32), dtype=np.uint8)
    signatures = np.concatenate([known[:copies], rng.integers(256, size=(20 - copies, 32), dtype=np.uint8)])
    signatures[:, 0] ^= 1
    assert are_copies_of(signatures, known).sum() == found
