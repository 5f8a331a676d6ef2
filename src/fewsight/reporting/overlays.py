"""Heat maps and masks, laid over pictures."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

_HEAT_OPACITY = 0.75
_MASK_OPACITY = 0.55
_VOID_GREY = 200


def heat_colours() -> np.ndarray:
    """Return [256, 3] uint8, from black to pale yellow, each brighter than the last."""
    from matplotlib import colormaps

    return colormaps["inferno"](np.arange(256), bytes=True)[:, :3]


def distinct_colours(count: int) -> np.ndarray:
    """Return [count, 3] uint8. Steps of the golden ratio keep any number of hues apart."""
    colours = [colorsys.hsv_to_rgb(index * 0.618 % 1, 0.65, 0.9 - index % 2 / 5) for index in range(count)]
    return (255 * np.reshape(colours, (-1, 3))).round().astype(np.uint8)


def under_heat(picture: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return a picture [H, W, 3] in grey, under uint8 ``levels`` [H, W]. Where they are 0 it shows alone."""
    grey = Image.fromarray(picture).convert("L").point(lambda level: 40 + 0.6 * level).convert("RGB")
    opacity = Image.fromarray(levels).point(lambda level: _HEAT_OPACITY * min(255, 2 * level))
    return np.asarray(Image.composite(Image.fromarray(heat_colours()[levels]), grey, opacity))


def under_mask(picture: np.ndarray, indices: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Return a picture under each pixel's class colour. A negative index is drawn in plain grey."""
    blend = _MASK_OPACITY * colours[indices] + (1 - _MASK_OPACITY) * picture
    return np.where(indices[..., None] < 0, _VOID_GREY, blend).astype(np.uint8)


def thumbnail_size(shape: Sequence[int], longest: int) -> tuple[int, int]:
    """Return the height and width at which an image of this ``shape`` is shown."""
    scale = longest / max(shape[:2])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def nearest_resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a map [H, W] at another size, with no value that it did not have."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, values.shape, strict=True)
    )
    return values[rows][:, columns]
