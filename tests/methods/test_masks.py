import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fewsight.methods.masks import block_mask, hidden_count


@given(st.integers(2, 16), st.floats(0, 1), st.integers(0, 1000))
def test_a_mask_hides_something_leaves_something_and_keeps_its_budget(grid, ratio, seed):
    hidden = block_mask(np.random.default_rng(seed), grid, ratio).sum()
    assert 1 <= hidden <= hidden_count(grid**2, ratio) < grid**2


def test_masks_are_blocks_that_nearly_fill_their_budget():
    rng = np.random.default_rng(0)
    masks = np.stack([block_mask(rng, 14, 0.3).reshape(14, 14) for _ in range(200)])
    assert 0.27 < masks.mean() <= 0.302
    assert np.mean([ndimage.label(mask)[1] for mask in masks]) < 4
    assert masks.any(axis=0).all()
