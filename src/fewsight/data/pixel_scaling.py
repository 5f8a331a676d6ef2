"""Normalising pixel values, by a rule that is fitted on training images and stored with the encoder."""

from typing import Self

import numpy as np
from pydantic import model_validator

from fewsight.core.config import Config
from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.core.seeds import numpy_generator
from fewsight.data import splits_0_1
from fewsight.data.conversion import Reading
from fewsight.data.decoding.picture import Depth
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.reading import is_far_outside, read_as_stored, read_like, reading_of
from fewsight.data.value_ranges import ValueRange

_SAMPLED_IMAGES = 512
_SAMPLED_PIXELS = 1024
_PIXELS_TO_READ = 100_000_000
_FEWEST_SAMPLED_IMAGES = 16
_TAIL = 0.001
_SMALLEST_STD = 1e-3
_LARGEST_RATIO_OF_COLOURS = 8


class PixelScaling(Config):
    """Per band, ``low`` and ``high`` (nominal units) map to 0 and 1; ``mean`` and ``std`` apply after."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    reading: Reading | None = None
    """How the training images were read. Models of version 0.1.0 have none, and get the stored values."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not 0 < len(self.low) == len(self.high) == len(self.mean) == len(self.std):
            raise ValueError("low, high, mean and std need one value for each band")
        if min(self.std) <= 0 or any(low >= high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("std must be positive, and low below high")
        return self

    @classmethod
    def fit(cls, images: ImageDataset) -> "PixelScaling":
        """Fit the scaling on a fixed sample of ``images``, with no-data left out."""
        values = _sample(images)
        reading = reading_of(images)
        # Images that are stored otherwise have been brought to the scale of these.
        usual = next((each for each in reading.ranges if each.gain == 1), reading.ranges[0])
        if splits_0_1.in_force():
            reading = reading.model_copy(update={"are_channels": False})
        elif _are_unbalanced(values, usual):
            reading = reading.model_copy(update={"are_channels": True})
        ranges = _own_ranges(values) if reading.are_channels else _ranges(values, usual)
        bands = [_known(band) for band in values.T]
        scaled_bands = [
            ((band - low) / (high - low)).clip(0, 1) if len(band) else np.zeros(1)
            for band, (low, high) in zip(bands, ranges, strict=True)
        ]
        return cls(
            low=tuple(low for low, _ in ranges),
            high=tuple(high for _, high in ranges),
            mean=tuple(float(band.mean()) for band in scaled_bands),
            # A band that never varies is left alone, so that noise in new images is not blown up.
            std=tuple(float(band.std()) if band.std() > _SMALLEST_STD else 1.0 for band in scaled_bands),
            reading=reading,
        )

    @property
    def bands(self) -> int:
        """The number of bands that it was fitted on."""
        return len(self.low)

    @property
    def are_channels(self) -> bool:
        """Whether there are several bands, which are not red, green and blue."""
        return self.reading is not None and self.reading.are_channels

    @property
    def takes_single_files(self) -> bool:
        """Whether it was fitted on grey files one by one, or by release 0.1.0, which never stacked any."""
        return self.reading is None or (self.bands == 1 and not self.reading.is_stacked)

    @property
    def is_identity(self) -> bool:
        """Whether nominal values are in 0-1 as they are."""
        return set(self.low) == {0} and set(self.high) == {1}

    def with_unit_range(self) -> "PixelScaling":
        """Return the scaling of values that :meth:`to_unit` has already brought into 0..1."""
        return self.model_copy(update={"low": (0.0,) * self.bands, "high": (1.0,) * self.bands})

    def to_unit(self, pixels: np.ndarray) -> np.ndarray:
        """Scale [..., bands] uint8 or nominal float32 to new float32 in 0-1. No-data gets the mean."""
        if pixels.shape[-1] == 1 and self.bands == 3:
            pixels = pixels.repeat(3, axis=-1)
        if pixels.shape[-1] != self.bands:
            raise FewsightError(
                f"These images have {counted(pixels.shape[-1], 'band')}, and the model was fitted on "
                f"{self.bands}. Give it images with the same bands."
            )
        unit = pixels.astype(np.float32)
        if pixels.dtype == np.uint8:
            unit /= 255
            if self.is_identity:
                return unit
        unit -= np.array(self.low, np.float32)
        unit /= np.subtract(self.high, self.low).astype(np.float32)
        np.copyto(unit, np.array(self.mean, np.float32), where=np.isnan(unit))
        return unit.clip(0, 1, out=unit)

    def adapt(self, images: ImageDataset) -> ImageDataset:
        """Read ``images`` as the training images were read. Every encoder does this first.

        It changes nothing the second time, and takes no longer for a large set than for a small one.
        """
        if self.are_channels and images.bands == 1:
            raise FewsightError(
                f"The images in {images.name} have one band, and the model was fitted on {self.bands} "
                "channels. Give it the files of all the channels, with --channel-pattern if their names need "
                "it."
            )
        if self.reading is None:
            images = read_as_stored(images, min(self.low), max(self.high), self.assumed_range())
        else:
            images = read_like(images, self.reading)
        self.notify_if_unsuited(images)
        return images

    def assumed_range(self) -> ValueRange:
        """Return what the training images most likely held, where that was not recorded."""
        if self.is_identity:
            depth = Depth.EIGHT
        elif max(self.high) <= 1:
            depth = Depth.SIXTEEN
        else:
            depth = Depth.FLOAT
        least = round(min(self.low) * depth.unit, 2)
        peak = round(max(self.high) * depth.unit, 2)
        return ValueRange(
            depth=depth, count=1, least=least, peak=peak, usual_least=least, usual_peak=peak, dimmest_peak=0
        )

    def notify_if_unsuited(self, images: ImageDataset) -> None:
        """Say so when images are on the model's scale, as far as can be told, and yet outside its range."""
        if self.is_identity and images.dtype == np.uint8:
            return
        for part in images.parts:
            values = part.reading.ranges[0]
            gain = part.conversion.gains[0]
            is_comparable = not part.is_final and (self.reading is not None or not values.is_calibrated)
            if is_comparable and is_far_outside(values, gain, min(self.low), max(self.high)):
                notify(
                    f"The images in {images.name} are far darker or brighter than those that the model was "
                    "fitted on. If they were saved in other units, save both alike.",
                    kind="images outside the range of the training images",
                )


def _sample(images: ImageDataset, most: int = _SAMPLED_IMAGES) -> np.ndarray:
    """Return [pixels, bands] float64 in nominal units, chosen by the content and not by the order."""
    if not len(images):
        raise FewsightError(f"{images.name} has no images to train on. Add some, or name other data.")
    affordable = np.searchsorted(images.sample(most).sizes.prod(axis=1).cumsum(), _PIXELS_TO_READ)
    images = images.sample(min(most, max(int(affordable), _FEWEST_SAMPLED_IMAGES)))
    pixels_per_image = _SAMPLED_PIXELS * most // len(images)
    generator = numpy_generator(0, "scaling")
    parts = []
    for index in range(len(images)):
        pixels = images.read(index).reshape(-1, images.bands)
        if len(pixels) > pixels_per_image:
            pixels = pixels[generator.integers(len(pixels), size=pixels_per_image)]
        parts.append(pixels)
    return np.concatenate(parts).astype(np.float64) / (255 if images.dtype == np.uint8 else 1)


def _known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _ranges(values: np.ndarray, usual: ValueRange) -> list[tuple[float, float]]:
    bands = values.shape[1]
    known = _known(values)
    depth = usual.depth
    # Resampling overshoots 0-1 a little; floats that all lie near zero are measurements, not pictures.
    spans_unit = known.min(initial=0) >= -0.05 and 0.1 <= known.max(initial=0) <= 1.05
    if depth == Depth.EIGHT or (depth == Depth.FLOAT and spans_unit):
        return [(0.0, 1.0)] * bands
    are_bytes = usual.is_whole and usual.least >= 0 and 127 < usual.peak <= 255
    if depth == Depth.FLOAT and are_bytes and usual.gain == 1 and bands in (1, 3):
        return [(0.0, 255.0)] * bands  # An 8-bit picture in a wider type.
    if depth == Depth.SIXTEEN and bands == 3:
        return [_robust_range(known)] * 3  # One range for red, green and blue keeps their balance.
    return _own_ranges(values)


def _own_ranges(values: np.ndarray) -> list[tuple[float, float]]:
    return [_robust_range(_known(band)) for band in values.T]


def _are_unbalanced(values: np.ndarray, usual: ValueRange) -> bool:
    """Tell whether three deep bands differ in range more than colours do, whatever their files call them."""
    if values.shape[1] != 3 or usual.depth == Depth.EIGHT or usual.peak <= 255 * usual.is_whole:
        return False
    spans = [high - low for low, high in _own_ranges(values)]
    return max(spans) > _LARGEST_RATIO_OF_COLOURS * min(spans)


def _robust_range(values: np.ndarray) -> tuple[float, float]:
    """Return the smallest and largest value, unless they lie far outside the rest, as hot pixels do."""
    if not len(values):
        return 0.0, 1.0
    least, most = float(values.min()), float(values.max())
    low, high = map(float, np.quantile(values, [_TAIL, 1 - _TAIL]))
    if high > low:
        margin = (high - low) / 4
        return max(least, low - margin), min(most, high + margin)
    return least, most if most > least else least + max(1.0, abs(least))
