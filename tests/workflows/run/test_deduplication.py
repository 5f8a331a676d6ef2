import numpy as np
import pytest

from fewsight.data.loading import load_images
from fewsight.workflows.run.training_data import thinned


@pytest.mark.parametrize(("originals", "left"), [(20, 20), (5, 5), (2, 40), (40, 40)])
def test_copies_are_thinned_but_not_the_frames_of_a_fixed_camera(originals, left):
    rng = np.random.default_rng(0)
    pictures = rng.integers(250, size=(originals, 16, 16, 3))[np.arange(40) % originals]
    pool = load_images((pictures + rng.integers(3, size=pictures.shape)).astype(np.uint8))
    result = thinned(pool)
    assert (len(result.pool), result.near_duplicates) == (left, 40 - left)
