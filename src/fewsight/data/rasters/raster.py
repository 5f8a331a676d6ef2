"""A raster that is read in windows, with all that gives its values their meaning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from fewsight.data.decoding.files import as_unreadable
from fewsight.data.decoding.gdal_metadata import BandMetadata
from fewsight.data.decoding.picture import USUAL_NO_DATA
from fewsight.data.rasters.georeference import Georeference

WindowReader = Callable[[int, int, int, int], np.ndarray]
"""Takes top, left, height and width."""
Alpha = Literal["straight", "premultiplied"]

_PROBES_A_SIDE = 5
_PROBE_SIDE = 16
_GLASS_SMOOTHING = 8
"""In pixels. The next three are in levels of 255, after that smoothing."""
_DARKEST_GLASS = 195
_TINT_OF_GLASS = 20
_UNEVENNESS_OF_GLASS = 12


@dataclass(frozen=True)
class Raster:
    """An open raster."""

    height: int
    width: int
    window: WindowReader
    """Gives [height, width, bands] as stored."""
    metadata: BandMetadata
    place: Georeference | None = None
    mask: WindowReader | None = None
    """Gives [height, width], which is false where the file's mask says that there is no data."""
    alpha: Alpha | None = None
    """How the last band gives opacity, if it does."""
    profile: bytes | None = None
    """The ICC colour profile."""
    files: tuple[Path, ...] = ()
    """All that it is read from: its own file, and any sidecars or sources."""
    are_channels: bool = False
    """Whether its bands are known not to be red, green and blue."""

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return a window as [height, width, bands], or raise ``Unreadable``."""
        with as_unreadable():
            return self.window(top, left, height, width)

    def read_mask(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return a window of the mask as [height, width], which is false where there is no data."""
        if self.mask is None:
            return np.ones((height, width), bool)
        with as_unreadable():
            return self.mask(top, left, height, width)

    def absent(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return [H, W], which is true where no band of this window has data."""
        usual = USUAL_NO_DATA if values.dtype.kind in "if" else ()
        absent = np.ones(mask.shape, bool)
        # Band by band, because reducing over a short last axis is many times slower.
        data_bands = values.shape[2] - 1 if self.alpha else values.shape[2]
        for band in range(data_bands):
            plane = values[..., band]
            declared = self.metadata.no_data[band]
            markers = usual if declared is None else (declared, *usual)
            missing = ~np.isfinite(plane)
            with np.errstate(over="ignore"):
                for marker in markers:
                    missing |= plane == marker
            absent &= missing
        if self.alpha:
            absent |= values[..., -1] == 0
        return absent | ~mask

    def usable_share(self) -> float:
        """Estimate, from a few small windows, the share of the raster that has data and is not flat."""
        side = min(_PROBE_SIDE, self.height, self.width)
        shares = (np.arange(_PROBES_A_SIDE) + 0.5) / _PROBES_A_SIDE
        usable = 0
        for top in (shares * (self.height - side)).astype(int).tolist():
            for left in (shares * (self.width - side)).astype(int).tolist():
                values = self.read(top, left, side, side)
                absent = self.absent(values, self.read_mask(top, left, side, side))
                usable += bool(absent.mean() <= 0.5 and not is_flat(values, absent))
        return max(1, usable) / _PROBES_A_SIDE**2

    def upright(self, orientation: object) -> "Raster":
        """Turn the raster as the TIFF orientation tag says. Each pixel keeps its place on the ground."""
        if not isinstance(orientation, int) or not 2 <= orientation <= 8:
            return self
        is_transposed = orientation >= 5
        reverses_columns = orientation in (2, 3, 6, 7)
        reverses_rows = orientation in (3, 4, 7, 8)
        height, width = (self.width, self.height) if is_transposed else (self.height, self.width)

        def turned(read: WindowReader) -> WindowReader:
            def read_upright(top: int, left: int, high: int, wide: int) -> np.ndarray:
                top = height - top - high if reverses_rows else top
                left = width - left - wide if reverses_columns else left
                if is_transposed:
                    values = read(left, top, wide, high).swapaxes(0, 1)
                else:
                    values = read(top, left, high, wide)
                return values[:: -1 if reverses_rows else 1, :: -1 if reverses_columns else 1]

            return read_upright

        column = [-1, 0, width] if reverses_columns else [1, 0, 0]
        row = [0, -1, height] if reverses_rows else [0, 1, 0]
        to_stored = np.array([row, column, [0, 0, 1]] if is_transposed else [column, row, [0, 0, 1]])
        return replace(
            self,
            height=height,
            width=width,
            window=turned(self.window),
            mask=self.mask and turned(self.mask),
            place=self.place and self.place.remapped(to_stored),
        )


def is_flat(values: np.ndarray, absent: np.ndarray) -> bool:
    """Tell whether all pixels that have data are of one colour."""
    known = values[~absent][None] if absent.any() else values
    return all((line == known[0, 0]).all() for line in known)


def is_glass(values: np.ndarray) -> bool:
    """Tell whether 8-bit colours are an empty slide's: bright, nearly grey, and flat but for noise."""
    side = min(_GLASS_SMOOTHING, *values.shape[:2])
    rows, columns = (length // side for length in values.shape[:2])
    blocks = (
        values[: rows * side, : columns * side, :3].reshape(rows, side, columns, side, 3).mean(axis=(1, 3))
    )
    is_bright_and_grey = blocks.min() >= _DARKEST_GLASS and np.ptp(blocks, axis=2).max() <= _TINT_OF_GLASS
    return bool(is_bright_and_grey and np.ptp(blocks, axis=(0, 1)).max() <= _UNEVENNESS_OF_GLASS)
