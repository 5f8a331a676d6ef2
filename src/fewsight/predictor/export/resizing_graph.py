"""Pillow's and torchvision's antialiased resizing in ONNX, for images of any size.

ONNX's own ``Resize`` rounds neither as they do nor alike in every runtime. So each pass is a product with a
matrix of weights, which the graph works out from the image's size as the libraries do.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from fewsight.encoders.preprocessing import Crop
from fewsight.predictor.export.symbols import Symbol

_PILLOW_WEIGHT_BITS = 22
_LARGEST_TORCHVISION_WEIGHT = 2**15 - 0.5


@dataclass(frozen=True)
class Resampling:
    """What becomes of one axis: it is resized to ``scaled``, and ``count`` pixels are kept from ``start``."""

    length: Symbol
    scaled: Symbol
    start: Symbol
    count: int

    def weights(self, interpolation: str) -> Symbol:
        """Return [count, length] float64: how much each new pixel takes from each old one."""
        distance = (self._offsets() / self._stretch()).apply("Abs")
        if interpolation == "bilinear":
            weights = (distance.like(1) - distance).apply("Max", 0)
        else:
            # Keys' cubic with a = -0.5.
            near = (distance * 1.5 - 2.5) * distance * distance + 1
            far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
            weights = far.replaced(distance < 1, near).replaced(distance > 2, 0)
        return weights / weights.indexed("ReduceSum", [1])

    def reach(self) -> Symbol:
        """Return [count, length], 1 for the old pixels that Pillow's bicubic reads for a new one, else 0."""
        # Pillow skips a pass that would change nothing.
        support = (self._stretch() * 2).replaced((self.length - self.scaled).apply("Abs") < 0.5, 0.5)
        offsets = self._offsets()
        return ((offsets > support * -1) & ~(offsets > support)).cast(np.float64)

    def _stretch(self) -> Symbol:
        return (self.length / self.scaled).apply("Max", 1)

    def _offsets(self) -> Symbol:
        """Return [count, length]: from each new pixel's centre to each old one's, in old pixels."""
        centres = (self.start + (np.arange(self.count)[:, None] + 0.5)) * (self.length / self.scaled)
        return self.length.like(0).apply("Range", self.length, 1) + 0.5 - centres


def resamplings(images: Symbol, size: tuple[int, int], fit: str, crop: Crop | None) -> list[Resampling]:
    """Return what becomes of the rows and the columns of ``images`` [B, C, H, W], as in ``Preprocessing``."""
    height, width = lengths = [images.length(2), images.length(3)]
    if fit == "stretch":
        scaled = [height.like(side) for side in size]
    elif crop is None:
        factor = (height.like(size[0]) / height).apply("Max", width.like(size[1]) / width)
        scaled = [(length * factor).apply("Round") for length in lengths]
    elif isinstance(crop.resized, int):
        scaled = [(length * crop.resized / height.apply("Min", width)).apply("Floor") for length in lengths]
    else:
        scaled = [height.like(side) for side in crop.resized]
    rounding = "Round" if crop is not None and crop.library == "timm" else "Floor"
    return [
        Resampling(length, new, ((new - count) / 2).apply(rounding), count)
        for length, new, count in zip(lengths, scaled, size, strict=True)
    ]


def resized_bytes(levels: Symbol, rows: Resampling, columns: Resampling, crop: Crop | None) -> Symbol:
    """Resize whole numbers in 0..255, which are rounded and clipped after each pass."""
    # The libraries' sums are integers of 32 bits, which float32 would round the wrong way at a half.
    exact = levels.cast(np.float64)
    interpolation = "bicubic" if crop is None else crop.interpolation
    is_pillow = crop is None or crop.library == "timm"
    row_weights, column_weights = (
        _in_fixed_point(axis, interpolation, is_pillow) for axis in (rows, columns)
    )

    def rounded(values: Symbol) -> Symbol:
        return (values + 0.5).apply("Floor").apply("Clip", 0, 255)

    def across_first() -> Symbol:
        return rounded(_down(row_weights, rounded(_across(column_weights, exact)))).cast(np.float32)

    def down_first() -> Symbol:
        return rounded(_across(column_weights, rounded(_down(row_weights, exact)))).cast(np.float32)

    if not (is_pillow and _pillow_chooses_its_order()):
        return across_first()
    lost_rows = rows.length - rows.scaled
    is_tall = (lost_rows > 0) & (lost_rows > (columns.length - columns.scaled) * 2)
    return levels.recording.either(is_tall, down_first, across_first)


def resized_floats(values: Symbol, missing: Symbol | None, rows: Resampling, columns: Resampling) -> Symbol:
    """Resize by bicubic. Beside no-data, as ``resize`` does, give the mean of what is known, or NaN."""

    def resized(planes: Symbol, interpolation: str) -> Symbol:
        return _down(rows.weights(interpolation), _across(columns.weights(interpolation), planes))

    if missing is None:
        return resized(values, "bicubic")
    known = values.replaced(missing, 0)
    is_near_a_gap = _down(rows.reach(), _across(columns.reach(), missing.cast(np.float32))) > 0
    share = resized((~missing).cast(np.float32), "bilinear")
    # A share of exactly a half may come out a little lower.
    mean_of_known = (resized(known, "bilinear") / share).replaced(share < 0.5 - 1e-6, np.nan)
    return resized(known, "bicubic").replaced(is_near_a_gap, mean_of_known)


def _across(weights: Symbol, planes: Symbol) -> Symbol:
    return planes @ weights.cast(planes.dtype).apply("Transpose")


def _down(weights: Symbol, planes: Symbol) -> Symbol:
    return weights.cast(planes.dtype) @ planes


def _in_fixed_point(axis: Resampling, interpolation: str, is_pillow: bool) -> Symbol:
    """Return the weights, rounded to as many bits as the library keeps of them."""
    weights = axis.weights(interpolation)
    if is_pillow:
        unit = weights.like(2**_PILLOW_WEIGHT_BITS)
    else:
        # The largest weight must fit in 16 bits, and it may be at an edge that the crop leaves out.
        edge = Resampling(axis.length, axis.scaled, axis.start.like(0), 2).weights(interpolation)
        largest = weights.apply("ReduceMax").apply("Max", edge.apply("ReduceMax"))
        bits = (largest.like(_LARGEST_TORCHVISION_WEIGHT) / largest).apply("Log") / np.log(2)
        unit = bits.like(2).apply("Pow", bits.apply("Floor"))
    return (weights * unit).apply("Round") / unit


@cache
def _pillow_chooses_its_order() -> bool:
    """Tell whether this Pillow resizes a tall image down first. Older releases always go across first."""
    tall = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 20), dtype=np.uint8))
    return tall.resize((9, 9)).tobytes() != tall.resize((9, 60)).resize((9, 9)).tobytes()
