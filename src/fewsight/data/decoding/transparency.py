"""Choosing a background on which the shapes of transparent images show."""

import numpy as np

from fewsight.data.decoding.picture import Layers, full_scale

WHITE = 255
BACKGROUNDS = {WHITE: "white", 0: "black", 128: "grey"}
"""Grey levels with their names, the preferred one first."""
_FAINTEST_CONTRAST = 24
"""In levels of 255."""
_PIXELS_SAMPLED = 4096


def is_hidden(layers: Layers, background: int, contrast: int = _FAINTEST_CONTRAST) -> bool:
    """Whether most of the shape's outline, or nearly all of it, is within ``contrast`` of ``background``."""
    assert layers.alpha is not None
    alpha = layers.alpha[..., 0]
    shape = alpha > alpha.max() / 2
    padded = np.pad(shape, 1, mode="edge")
    inside = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    outline = shape & ~inside
    if not outline.any():
        return False

    def share_that_blends_in(region: np.ndarray) -> float:
        places = np.flatnonzero(region)
        rows, columns = np.unravel_index(places[:: 1 + len(places) // _PIXELS_SAMPLED], region.shape)
        white = alpha[rows, columns, None] if layers.is_premultiplied else full_scale(layers.colour.dtype)
        levels = layers.colour[rows, columns].astype(np.float32) / white * 255
        return float((np.abs(levels - background) <= contrast + 0.5).all(axis=1).mean())

    return share_that_blends_in(outline) > 0.5 or share_that_blends_in(shape) > 0.9
