"""Painting an image's shapes into a mask of class indices."""

import math
from collections.abc import Sequence

import numpy as np
from skimage.draw import polygon

from fewsight.core.errors import FewsightError
from fewsight.data.annotations.shapes import BACKGROUND, FRACTIONS, Drawing, DrawnShape
from fewsight.data.decoding.picture import Depth, Picture
from fewsight.data.image_dataset import ImageDataset
from fewsight.targets.masks import VOID

_STROKE = 10
"""The width of lines and points, in the image's pixels, as LabelMe paints them."""
_ELLIPSE_CORNERS = 180
_SLACK = 0.02
"""How far, as a share of a side, a shape may stick out, or two sizes differ in proportion."""


def drawing_of(images: ImageDataset, index: int) -> Drawing | None:
    """Return what was drawn on an image, or ``None`` if nobody is known to have looked for shapes in it."""
    part, row = images.places[index].tolist()
    listing = images.parts[part].listed.listing
    return listing.drawings.get(listing.paths[row])


def class_mask(images: ImageDataset, index: int, classes: Sequence[str]) -> np.ndarray | None:
    """Return [H, W] int16 for the upright image, or ``None`` if it has no drawing.

    The background is 0, and ``classes[i]`` is i + 1. Ignored regions and other labels are ``VOID``. A pixel
    belongs to the topmost shape that covers its centre.
    """
    drawing = drawing_of(images, index)
    if drawing is None:
        return None
    height, width = images.sizes[index].tolist()
    orientation = int(images.facts()["orientation"][index])
    try:
        canvas, is_as_stored = _canvas(drawing, width, height, orientation)
        if not is_as_stored:
            return _painted(drawing.shapes, canvas, width, height, classes)
        stored = _painted(drawing.shapes, canvas, height, width, classes)
    except (ValueError, OSError) as error:
        raise FewsightError(
            f"The shapes in {drawing.file} cannot be laid on {images.paths[index]}: {error}. Check them in "
            "the labelling tool, and export them again."
        ) from None
    picture = Picture(stored[..., None], Depth(images.depths[index]))
    return np.ascontiguousarray(picture.upright(orientation).pixels[..., 0])


def _canvas(drawing: Drawing, width: int, height: int, orientation: int) -> tuple[tuple[float, float], bool]:
    """Return the size on which the shapes were drawn, and whether that was before EXIF turned the image."""
    canvas = drawing.canvas or (width, height)
    if canvas == FRACTIONS or _is_in_proportion(canvas, width, height):
        return canvas, False
    if orientation < 5 or not _is_in_proportion(canvas, height, width):
        raise ValueError(f"they are for {canvas[0]:g} x {canvas[1]:g} pixels, and it has {width} x {height}")
    # Tools copy the stored size from the file's header, whichever way up they showed the image.
    upright = (canvas[1], canvas[0])
    fits_upright = _fit(drawing.shapes, upright)
    if drawing.shapes and fits_upright == _fit(drawing.shapes, canvas):
        raise ValueError(
            "its EXIF tag turns it, the file gives its size as stored, and it cannot be told which way up "
            "they were drawn (if upright, swap the width and the height in the file)"
        )
    return (upright, False) if fits_upright else (canvas, True)


def _is_in_proportion(canvas: tuple[float, float], width: int, height: int) -> bool:
    return math.isclose(canvas[0] * height, canvas[1] * width, rel_tol=_SLACK)


def _fit(shapes: Sequence[DrawnShape], canvas: tuple[float, float]) -> bool:
    return all((_points(shape) <= np.multiply(canvas, 1 + _SLACK)).all() for shape in shapes)


def _points(shape: DrawnShape) -> np.ndarray:
    """Return [n, 2] the x and y of a shape's outline."""
    points = np.reshape(shape.coordinates, (-1, 2))
    if shape.kind != "ellipse":
        return points
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    return points[0] + np.stack([np.cos(angles), np.sin(angles)], axis=1) @ (points[1:] - points[0])


def _painted(
    shapes: Sequence[DrawnShape], canvas: tuple[float, float], width: int, height: int, classes: Sequence[str]
) -> np.ndarray:
    indices = {BACKGROUND: 0} | {name: index for index, name in enumerate(classes, 1)}
    mask = np.zeros((height, width), np.int16)
    for shape in shapes:
        points = _points(shape) * (width / canvas[0], height / canvas[1])
        index = indices.get(shape.label, VOID)
        if shape.pixels is not None:
            _paint_pixels(mask, points, shape.pixels(), index)
        elif shape.kind in ("line", "point"):
            ends = points[1:] if shape.kind == "line" else points
            for start, end in zip(points, ends, strict=False):
                _paint_stroke(mask, start, end, index)
        else:
            # scikit-image puts a pixel's centre at whole numbers.
            mask[polygon(points[:, 1] - 0.5, points[:, 0] - 0.5, mask.shape)] = index
    return mask


def _pixels_between(mask: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and the rows whose centres lie between two corners."""
    size = mask.shape[::-1]
    start, stop = np.clip(np.ceil(np.stack([low, high]) - 0.5), 0, size).astype(int)
    return np.arange(start[0], stop[0]), np.arange(start[1], stop[1])


def _paint_pixels(mask: np.ndarray, corners: np.ndarray, pixels: np.ndarray, index: int) -> None:
    (left, top), (right, bottom) = corners
    columns, rows = _pixels_between(mask, *corners)
    own_columns = ((columns + 0.5 - left) / (right - left) * pixels.shape[1]).astype(int)
    own_rows = ((rows + 0.5 - top) / (bottom - top) * pixels.shape[0]).astype(int)
    down, across = np.nonzero(pixels[np.ix_(own_rows, own_columns)])
    mask[rows[down], columns[across]] = index


def _paint_stroke(mask: np.ndarray, start: np.ndarray, end: np.ndarray, index: int) -> None:
    radius = _STROKE / 2
    columns, rows = _pixels_between(mask, np.minimum(start, end) - radius, np.maximum(start, end) + radius)
    x = columns[None] + 0.5 - start[0]
    y = rows[:, None] + 0.5 - start[1]
    dx, dy = end - start
    along = np.clip((x * dx + y * dy) / (dx * dx + dy * dy or 1), 0, 1)
    down, across = np.nonzero(np.hypot(x - along * dx, y - along * dy) <= radius)
    mask[rows[down], columns[across]] = index
