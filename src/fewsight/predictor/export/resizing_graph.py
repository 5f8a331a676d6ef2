"""Pillow's and torchvision's antialiased resizing in ONNX, for images of any size.

ONNX's own ``Resize`` rounds neither as they do nor alike in every runtime. So each pass is a product with a
matrix of weights, which the graph works out from the image's size as the libraries do.

No float64 product has a transpose or a constant factor beside it. Older releases of ONNX Runtime would fuse
those into an operator that they have only for float32.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from PIL import Image

from fewsight.encoders.preprocessing import Crop
from fewsight.encoders.runtime.symbols import Symbol

_PILLOW_WEIGHT_BITS = 22
_LARGEST_TORCHVISION_WEIGHT = 2**15 - 0.5


@dataclass(frozen=True)
class Resampling:
    """What becomes of one axis: it is resized to ``scaled``, and ``count`` pixels are kept from ``start``."""

    length: Symbol
    scaled: Symbol
    start: Symbol
    count: int
    old_axis: int
    """The axis of its matrices along which the old pixels lie: 1 for rows, and 0 for columns."""

    def weights(self, interpolation: str) -> Symbol:
        """Return a float64 matrix of how much each new pixel takes from each old one."""
        distance = (self._offsets() / self._stretch()).apply("Abs")
        if interpolation == "bilinear":
            weights = (distance.like(1) - distance).apply("Max", 0)
        else:
            # Keys' cubic with a = -0.5.
            near = (distance * 1.5 - 2.5) * distance * distance + 1
            far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
            weights = far.replaced(distance < 1, near).replaced(distance > 2, 0)
        return weights / weights.indexed("ReduceSum", [self.old_axis])

    def reach(self) -> Symbol:
        """Return a matrix with 1 for the old pixels that Pillow's bicubic reads for a new one, else 0."""
        # Pillow skips a pass that would change nothing.
        support = (self._stretch() * 2).replaced((self.length - self.scaled).apply("Abs") < 0.5, 0.5)
        offsets = self._offsets()
        return ((offsets > support * -1) & ~(offsets > support)).cast(np.float64)

    def _stretch(self) -> Symbol:
        return (self.length / self.scaled).apply("Max", 1)

    def _offsets(self) -> Symbol:
        """Return a matrix of the steps from each new pixel's centre to each old one's, in old pixels."""
        new = self.start + np.expand_dims(np.arange(self.count) + 0.5, self.old_axis)
        new = new.apply("Max", 0.5).apply("Min", self.scaled - 0.5)  # Padding repeats the edge.
        old = self.length.like(0).apply("Range", self.length, 1).indexed("Unsqueeze", [1 - self.old_axis])
        return old + 0.5 - new * (self.length / self.scaled)


def resamplings(images: Symbol, size: tuple[int, int], fit: str, crop: Crop | None) -> list[Resampling]:
    """Return what becomes of the rows and the columns of ``images`` [B, C, H, W], as in ``Preprocessing``."""
    height, width = lengths = [images.length(2), images.length(3)]
    if fit == "stretch":
        scaled = [height.like(side) for side in size]
    elif crop is None:
        factor = (height.like(size[0]) / height).apply(
            "Min" if fit == "pad" else "Max", width.like(size[1]) / width
        )
        scaled = [(length * factor).apply("Round").apply("Max", 1) for length in lengths]
    elif isinstance(crop.resized, int):
        scaled = [(length * crop.resized / height.apply("Min", width)).apply("Floor") for length in lengths]
    else:
        scaled = [height.like(side) for side in crop.resized]
    rounding = "Round" if crop is not None and crop.library == "timm" else "Floor"
    return [
        Resampling(length, new, ((new - count) / 2).apply(rounding), count, old_axis)
        for length, new, count, old_axis in zip(lengths, scaled, size, (1, 0), strict=True)
    ]


def resized_bytes(levels: Symbol, rows: Resampling, columns: Resampling, crop: Crop | None) -> Symbol:
    """Resize whole numbers in 0..255, which are rounded and clipped after each pass."""
    interpolation = "bicubic" if crop is None else crop.interpolation
    is_pillow = crop is None or crop.library == "timm"

    def resized(first: Resampling, second: Resampling) -> Symbol:
        half_done = _pass_over_bytes(levels, first, interpolation, is_pillow)
        return _pass_over_bytes(half_done, second, interpolation, is_pillow).cast(np.float32)

    if not (is_pillow and _pillow_chooses_its_order()):
        return resized(columns, rows)
    lost_rows = rows.length - rows.scaled
    is_tall = (lost_rows > 0) & (lost_rows > (columns.length - columns.scaled) * 2)
    return levels.recording.either(is_tall, lambda: resized(rows, columns), lambda: resized(columns, rows))


def resized_floats(values: Symbol, missing: Symbol | None, rows: Resampling, columns: Resampling) -> Symbol:
    """Resize by bicubic. Beside no-data, as ``resize`` does, give the mean of what is known, or NaN."""

    def resized(planes: Symbol, interpolation: str) -> Symbol:
        narrowed = _product(planes, columns.weights(interpolation), columns)
        return _product(narrowed, rows.weights(interpolation), rows)

    if missing is None:
        return resized(values, "bicubic")
    known = values.replaced(missing, 0)
    gaps_across = _product(missing.cast(np.float32), columns.reach(), columns)
    is_near_a_gap = _product(gaps_across, rows.reach(), rows) > 0
    share = resized((~missing).cast(np.float32), "bilinear")
    # A share of exactly a half may come out a little lower.
    mean_of_known = (resized(known, "bilinear") / share).replaced(share < 0.5 - 1e-6, np.nan)
    return resized(known, "bicubic").replaced(is_near_a_gap, mean_of_known)


def _product(planes: Symbol, matrix: Symbol, axis: Resampling) -> Symbol:
    matrix = matrix.cast(planes.dtype)
    return matrix @ planes if axis.old_axis else planes @ matrix


def _pass_over_bytes(levels: Symbol, axis: Resampling, interpolation: str, is_pillow: bool) -> Symbol:
    """Resize one axis, with weights of as many bits as the library keeps, and round to whole levels."""
    weights = axis.weights(interpolation)
    if is_pillow:
        unit = weights.like(2**_PILLOW_WEIGHT_BITS)
    else:
        # The largest weight must fit in 16 bits, and it may be at an edge that the crop leaves out.
        edge = replace(axis, start=axis.start.like(0), count=2).weights(interpolation)
        largest = weights.apply("ReduceMax").apply("Max", edge.apply("ReduceMax"))
        bits = (largest.like(_LARGEST_TORCHVISION_WEIGHT) / largest).apply("Log") / np.log(2)
        unit = bits.like(2).apply("Pow", bits.apply("Floor"))
    whole_weights = (weights * unit).apply("Round")
    # The libraries' sums are integers of 32 bits, which float32 would round the wrong way at a half.
    sums = _product(levels.cast(np.float64), whole_weights, axis)
    return ((sums + unit / 2) / unit).apply("Floor").apply("Clip", 0, 255)


@cache
def _pillow_chooses_its_order() -> bool:
    """Tell whether this Pillow resizes a tall image down first. Older releases always go across first."""
    tall = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 20), dtype=np.uint8))
    return tall.resize((9, 9)).tobytes() != tall.resize((9, 60)).resize((9, 9)).tobytes()
