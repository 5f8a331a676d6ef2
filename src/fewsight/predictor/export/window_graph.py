"""``data/transforms/windows.py`` as ONNX nodes: cutting windows, and laying maps back on the image."""

import numpy as np

from fewsight.data.transforms.windows import OVERLAP
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.encoders.runtime.symbols import Symbol
from fewsight.predictor.export.resizing_graph import resamplings


def _starts(length: Symbol, side: int) -> Symbol:
    """Return [windows] as float64."""
    spare = (length - side).apply("Max", 0)
    gaps = (spare / (side * (1 - OVERLAP))).apply("Ceil")
    return (length.like(0).apply("Range", gaps + 1, 1) * (spare / gaps.apply("Max", 1)) + 0.5).apply("Floor")


def cut_into_windows(images: Symbol, size: tuple[int, int], channels: int) -> Symbol:
    """Return [B, windows, C, h, w] for images [B, C, H, W]."""
    lengths = images.length(2), images.length(3)
    for axis, length, side in zip((2, 4), lengths, size, strict=True):
        places = (_starts(length, side).indexed("Unsqueeze", [1]) + np.arange(side)).apply("Min", length - 1)
        images = images.apply("Gather", places.cast(np.int64), axis=axis)
    return images.apply("Transpose", perm=[0, 2, 4, 1, 3, 5]).reshaped(0, -1, channels, *size)


def on_the_image(maps: Symbol, shape: tuple[int, ...], image: Symbol, preprocessing: Preprocessing) -> Symbol:
    """Return [B, K, H, W] from the maps [B, windows, K, h, w] of an ``image`` [B, H, W, bands].

    Args:
        shape: K, h and w.
    """
    planes = image.apply("Transpose", perm=[0, 3, 1, 2])
    lengths = planes.length(2), planes.length(3)
    if preprocessing.fit == "windows":
        ways = [
            (length, _starts(length, side)) for length, side in zip(lengths, preprocessing.size, strict=True)
        ]
    else:
        ways = [
            (axis.scaled, axis.start.reshaped(1))
            for axis in resamplings(planes, preprocessing.size, preprocessing.fit, None)
        ]
    rows, columns = (
        _way_back(length, scaled, starts, side, cells)
        for length, (scaled, starts), side, cells in zip(
            lengths, ways, preprocessing.size, shape[1:], strict=True
        )
    )
    down = ways[0][1].apply("Shape", dtype=np.int64)
    by_row = maps.apply("Reshape", down.like([0]).apply("Concat", down, [-1, *shape], axis=0))
    joined = by_row.apply("Transpose", perm=[0, 3, 1, 4, 2, 5])
    joined = joined.apply("Reshape", down.like([0, 0]).apply("Concat", down * shape[1], [-1], axis=0))
    return rows @ joined @ columns.apply("Transpose", perm=[1, 0])


def _way_back(length: Symbol, scaled: Symbol, starts: Symbol, side: int, cells: int) -> Symbol:
    centres = (length.like(0).apply("Range", length, 1) + 0.5) * (scaled / length)
    places = (centres.indexed("Unsqueeze", [1]) - starts).cast(np.float32)
    say = places.apply("Min", places.like(side) - places).apply("Max", 0)
    say = say / say.indexed("ReduceSum", [1]).apply("Max", 1e-9)
    in_cells = (places * (cells / side) - 0.5).apply("Clip", 0, cells - 1).indexed("Unsqueeze", [2])
    weights = (in_cells.like(1) - (in_cells - np.arange(cells)).apply("Abs")).apply("Max", 0)
    return (weights * say.indexed("Unsqueeze", [2])).reshaped(0, -1)
