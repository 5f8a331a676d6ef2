"""The images as a browser can show them, all on one scale so that they can be compared by eye."""

import base64
import io
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.data.band_names import colour_positions
from fewsight.data.bands import check_bands, preview
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.reading import reading_of

SMALL_SIDE = 320
LARGE_SIDE = 2048
_IMAGES_FOR_BRIGHTNESS = 32
_MID_TONE = 0.4
_SECONDS_FOR_QUICK_ONES = 0.1
_LARGEST_QUICK_SIDE = 1024


class Pictures:
    """Draws one image of a set at a time, in any thread."""

    band_names: list[str]
    """For images that are not plain colour or grey: what each band is called."""
    shown_bands: Sequence[int] | None

    def __init__(self, images: ImageDataset, bands: Sequence[int] | None) -> None:
        check_bands(bands, images.bands)
        self._images = images
        self._scaling = PixelScaling.fit(images)
        is_thread_safe = all(part.is_thread_safe for part in images.parts)
        self._decoding = nullcontext() if is_thread_safe else threading.Lock()
        names = reading_of(images).band_names
        is_plain = images.bands == 1 or (images.bands == 3 and not self._scaling.are_channels)
        self.band_names = [] if is_plain else list(names or map("band {}".format, range(images.bands)))
        self.shown_bands = bands or (
            None if is_plain else colour_positions(names) or (0, 1, 2 % images.bands)
        )
        self._curve = np.arange(256, dtype=np.uint8)
        # A grey scan has had its window applied, and its black background is meant.
        if images.dtype != np.uint8 and images.bands > 1:
            sample = images.sample(_IMAGES_FOR_BRIGHTNESS)
            pixels = sample.resized(range(len(sample)), (32, 32))
            self._curve = brightening_curve(preview(pixels, self._scaling, self.shown_bands))

    def png(self, row: int, side: int, band: int | None = None) -> bytes:
        """Return an image, or one band of it, with its own shape and no side longer than ``side``."""
        shape = self._images.sizes[row]
        height, width = np.maximum(1, np.rint(shape * min(1, side / shape.max()))).astype(int).tolist()
        with self._decoding:
            (pixels,) = self._images.resized([row], (height, width))
        colours = preview(pixels, self._scaling, self.shown_bands if band is None else [band])
        content = io.BytesIO()
        Image.fromarray(self._curve[colours]).save(content, format="PNG", compress_level=1)
        return content.getvalue()

    def quick_ones(self, rows: Sequence[int]) -> list[str]:
        """Return the first of these rows' small pictures as data URIs, as many as are drawn in a moment.

        For a small image, a request of its own takes ten times as long as drawing it.
        """
        deadline = time.monotonic() + _SECONDS_FOR_QUICK_ONES
        uris = []
        with suppress(FewsightError):
            for row in rows:
                if time.monotonic() > deadline or self._images.sizes[row].max() > _LARGEST_QUICK_SIDE:
                    break
                uris.append(f"data:image/png;base64,{base64.b64encode(self.png(row, SMALL_SIDE)).decode()}")
        return uris


def brightening_curve(pictures: np.ndarray) -> np.ndarray:
    """Return the [256] values that bring a sensor's linear ones, which look too dark, to a middle tone."""
    median = np.clip(np.median(pictures) / 255, 0.05, _MID_TONE)
    curve = 255 * np.linspace(0, 1, 256) ** (np.log(_MID_TONE) / np.log(median))
    return curve.round().astype(np.uint8)
