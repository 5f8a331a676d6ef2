"""Padding and windows, the way from a network's maps back to the image, and the pooling of patches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fewsight.data.loading import load_images
from fewsight.data.transforms.resizing import resize
from fewsight.data.transforms.windows import mosaic, window_counts, window_starts, windows_of
from fewsight.encoders.loading import load_encoder, load_stored
from fewsight.encoders.preprocessing import EIGHT_BIT_COLOUR, Preprocessing
from fewsight.nn.transformer import _attend
from fewsight.workflows.predict.blending import ScoredWindow, blended
from tests.painted import part
from tests.released_models import save_released

SIDES = st.integers(1, 70)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_released(tmp_path_factory.mktemp("model"), "dinov2")


@given(SIDES, SIDES)
def test_windows_are_counted_rightly_and_go_back_to_where_they_were_cut(height, width):
    image = np.random.default_rng(0).random((height, width, 1), np.float32)
    windows = windows_of(image, (16, 24))
    assert window_counts(np.array([[height, width]]), (16, 24)).tolist() == [len(windows)]
    rows, columns = Preprocessing((16, 24), EIGHT_BIT_COLOUR, "windows").ways_back((height, width), (16, 24))
    joined = mosaic(np.moveaxis(windows, 3, 1), (height, width), (16, 24), "windows")
    np.testing.assert_allclose(rows @ joined[0] @ columns.T, image[..., 0], atol=1e-5)


def test_a_stretched_map_goes_back_as_bilinear_interpolation_does():
    cells = torch.rand(1, 1, 4, 6, generator=torch.Generator().manual_seed(0))
    rows, columns = Preprocessing((32, 48), EIGHT_BIT_COLOUR).ways_back((50, 41), (4, 6))
    theirs = functional.interpolate(cells, (50, 41), mode="bilinear")
    np.testing.assert_allclose(rows @ cells[0, 0].numpy() @ columns.T, theirs[0, 0], atol=1e-5)


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_a_spot_goes_back_to_its_place(fit):
    image = np.zeros((60, 150, 1), np.uint8)
    image[12:18, 88:94] = 255
    rows, columns = Preprocessing((40, 40), EIGHT_BIT_COLOUR, fit).ways_back((60, 150), (40, 40))
    heat = rows @ resize(image, (40, 40), fit)[..., 0] @ columns.T
    assert image.flat[heat.argmax()] == 255


@given(st.integers(8, 70), st.integers(8, 70))
def test_a_map_that_is_blended_in_strips_is_that_of_the_whole_scene(height, width):
    scores = np.random.default_rng(0).random((3, height, width), np.float32)
    windows = [
        ScoredWindow(top, left, scores[:, top : top + 8, left : left + 8])
        for top in window_starts(height, 8)
        for left in window_starts(width, 8)
    ]
    np.testing.assert_array_equal(
        np.vstack([*blended(windows, (height, width), 3, 8)]), scores.argmax(axis=0)
    )


def test_an_images_features_are_the_mean_of_its_windows(model):
    images = [part(0, shape=(50, 70)), part(1, shape=(32, 32))]
    whole, windowed = (
        load_encoder(model, scaling=EIGHT_BIT_COLOUR, fit=fit) for fit in ("stretch", "windows")
    )
    expected = [whole.embed(load_images(list(windows_of(each, (32, 32))))).mean(axis=0) for each in images]
    np.testing.assert_allclose(windowed.embed(load_images(images)), expected, atol=1e-4)


def test_pooled_patches_show_a_spot_more_than_the_mean_does_and_are_stored(model, tmp_path):
    good = load_images([part(seed, shape=(64, 64)) for seed in range(12)])
    spotted = load_images([part(seed, (12 + 2 * seed, 28), (64, 64)) for seed in range(12)])
    encoder = load_encoder(f"{model}@patches", scaling=EIGHT_BIT_COLOUR, size=64, images=good)

    def shift(embed):
        return np.linalg.norm((embed(spotted) - embed(good)).mean(axis=0)) / np.linalg.norm(
            embed(good).mean(axis=0)
        )

    assert shift(encoder.embed) > 3 * shift(
        lambda images: encoder.network.embed(images, "patches").mean(axis=(1, 2))
    )
    encoder.save(tmp_path)
    np.testing.assert_allclose(load_stored(tmp_path, "cpu").embed(good), encoder.embed(good), atol=1e-5)


def test_attention_head_by_head_is_attention():
    query, key, value = torch.randn(3, 1, 2, 720, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    theirs = functional.scaled_dot_product_attention(query.float(), key.float(), value.float())
    torch.testing.assert_close(_attend(query, key, value, None).float(), theirs, atol=0.02, rtol=0)
