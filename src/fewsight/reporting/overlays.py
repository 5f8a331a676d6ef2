"""Maps and graphs drawn over a picture [H, W, 3] uint8."""

import math

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

_GRAPH_SIDE = 192


def enlarged(picture: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize((side, side), Image.Resampling.BICUBIC))


def with_heat(picture: np.ndarray, values: np.ndarray) -> np.ndarray:
    """``values`` [N] lie on a square grid, in raster order."""
    grid = values.reshape(math.isqrt(len(values)), -1).astype(np.float32)
    grid = (grid - grid.min()) / (np.ptp(grid) or 1)
    smooth = np.asarray(Image.fromarray(grid).resize(picture.shape[1::-1], Image.Resampling.BILINEAR))
    heat = colormaps["inferno"](smooth)[..., :3] * 255
    return (0.35 * picture.mean(axis=2, keepdims=True) + 0.65 * heat).astype(np.uint8)


def with_graph(picture: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """``neighbours`` [N, k] lists, for each patch of a square grid, the patches that it is joined to."""
    image, grid = Image.fromarray(enlarged(picture, _GRAPH_SIDE)), math.isqrt(len(neighbours))
    centres = [
        ((node % grid + 0.5) * _GRAPH_SIDE / grid, (node // grid + 0.5) * _GRAPH_SIDE / grid)
        for node in range(grid**2)
    ]
    pen = ImageDraw.Draw(image)
    for centre, others in zip(centres, neighbours, strict=True):
        for other in others:
            pen.line([centre, centres[other]], fill="#ffd400")
    for centre in centres:
        pen.circle(centre, 2.5, fill="white", outline="black")
    return np.asarray(image)
