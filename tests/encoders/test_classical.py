import numpy as np
import pytest

from fewsight.data.loading import load_images
from fewsight.encoders.baselines import GaussianEncoder, colour_and_texture
from fewsight.heads.transforms import distances_to, reference_histograms


def test_stripes_have_the_statistics_worked_out_by_hand():
    stripes = np.zeros((8, 8, 3), dtype=np.uint8)
    stripes[:, ::2] = 255
    # Neighbours across differ by all 31 levels and neighbours down by none; each way has two kinds of pair.
    expected = [0, 0, 0.5, 0.5, 1 / (1 + 31**2), 1, 0.1, 0.1]
    np.testing.assert_allclose(colour_and_texture(stripes)[:8], expected, atol=1e-6)


def test_three_classes_give_fourteen_features_with_distances_to_each():
    colours = np.array([[255, 0, 0], [120, 60, 60], [30, 30, 30]], dtype=np.uint8)
    rows = np.stack([colour_and_texture(np.tile(colour, (4, 4, 1))) for colour in colours])
    half_and_half = colour_and_texture(np.tile(colours[:2], (4, 2, 1)))
    features = distances_to(reference_histograms(rows, np.arange(3), 3), np.vstack([rows, half_and_half]))
    assert features.shape == (4, 14)
    np.testing.assert_allclose(features[:3, 8:], np.tile(1 - np.eye(3), 2), atol=1e-6)
    assert features[3, 8] == pytest.approx(np.sqrt(1 - np.sqrt(0.5)))


def test_gaussian_draws_follow_the_image_and_the_seed(class_folders):
    images = load_images(class_folders)
    features = GaussianEncoder(1).embed(images)
    assert np.array_equal(GaussianEncoder(1).embed(images.subset([5, 2])), features[[5, 2]])
    assert abs(np.corrcoef(features.ravel(), GaussianEncoder(2).embed(images).ravel())[0, 1]) < 0.03
    assert features.std(axis=0).mean() == pytest.approx(1, abs=0.05)
