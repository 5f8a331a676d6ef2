"""``--precision``: which arithmetic an encoder computes in, and the check that it agrees with float32."""

import math
import time
from typing import NamedTuple, get_args

import numpy as np

from fewsight.core.errors import unknown_name
from fewsight.core.extras import has_extra, install_command, require_extra
from fewsight.core.messages import notify, say, without_progress
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder, NotFiniteError, Precision

SAMPLE_SIZE = 8
FEWEST_IMAGES = 4 * SAMPLE_SIZE
"""With fewer, checking another precision takes longer than it saves."""
FEWEST_FLOPS = 2e8
"""For a cheaper network, reading the images takes most of the time in any precision."""

_USUALLY_QUICKEST_FIRST: tuple[Precision, ...] = ("int8", "bf16", "fp16")
# Quantising takes about a quarter of this for each weight, and int8 saves at least a quarter of the work.
_FLOPS_TO_QUANTISE_A_WEIGHT = 2e4
_LEAST_COSINE = 0.99
_LEAST_CENTRED_COSINE = 0.98
# A few images are a noisy timing, and a choice that wavers would embed everything twice.
_CLEARLY_QUICKER = 1.2


def checked_precision(name: str) -> str:
    """Return the value of ``--precision``, or refuse one that is unknown or lacks its packages."""
    known = ("auto", *get_args(Precision))
    if name not in known:
        raise unknown_name("precision", name, known)
    if name == "int8":
        require_extra("onnx", "--precision int8")
    return name


class Closeness(NamedTuple):
    """How close the features of a lower precision are to those of float32."""

    cosine: float
    centred_cosine: float
    """After the images' mean is taken off. Where they are all alike, that shows errors which a head feels."""

    @classmethod
    def of(cls, rough: np.ndarray, exact: np.ndarray) -> "Closeness":
        """Return the means over two sets of features [n, D] of the same images."""
        centred = _mean_cosine(rough - rough.mean(axis=0), exact - exact.mean(axis=0))
        return cls(_mean_cosine(rough, exact), centred if len(exact) > 1 else 1.0)

    @property
    def is_close(self) -> bool:
        """Whether the lower precision can stand in for float32."""
        return self.cosine >= _LEAST_COSINE and self.centred_cosine >= _LEAST_CENTRED_COSINE

    def __str__(self) -> str:
        return f"mean cosine {self.cosine:.4f}, and {self.centred_cosine:.4f} when centred"


def _mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(((first * second).sum(axis=1) / np.maximum(lengths, 1e-30)).mean())


def sample_of(images: ImageDataset) -> ImageDataset:
    """Return the few distinct images on which a precision is checked, whatever the order of the rows."""
    return images.subset(images.distinct_rows()).sample(SAMPLE_SIZE)


@without_progress()
def agreement_of(rough: Encoder, images: ImageDataset) -> Closeness:
    """Compare an encoder with its float32 form on a sample of ``images``."""
    sample = sample_of(images)
    exact = rough.with_precision("fp32").features(sample)
    try:
        return Closeness.of(rough.features(sample), exact)
    except NotFiniteError:
        return Closeness(math.nan, math.nan)


def at_precision(encoder: Encoder, asked: str, data: Dataset, may_time: bool = True) -> Encoder:
    """Return the encoder in the precision that ``--precision`` asks for, or say why it stays in float32.

    Without ``may_time``, ``auto`` goes by what the processor can do, and never by the clock.
    """
    if asked == "fp32" or not isinstance(data, ImageDataset) or not encoder.parameter_count:
        return encoder
    if asked == "auto":
        return _quickest(encoder, data, may_time)
    rough = encoder.with_precision(asked)  # type: ignore[arg-type]
    if rough.precision != asked:
        notify(
            f"{encoder.name} gains nothing from {asked} on this device, so it runs in fp32.",
            kind="a lower precision was not used",
        )
    elif not (agreement := agreement_of(rough, data)).is_close:
        notify(
            f"In {asked}, the features of {encoder.name} are far from those of fp32 ({agreement}). "
            "--precision auto would not use it.",
            kind="a lower precision disagrees with fp32",
        )
    return rough


def _quickest(encoder: Encoder, images: ImageDataset, may_time: bool) -> Encoder:
    if len(images) < FEWEST_IMAGES or encoder.flops < FEWEST_FLOPS:
        return encoder
    repays_quantising = len(images) * encoder.flops >= _FLOPS_TO_QUANTISE_A_WEIGHT * encoder.parameter_count
    wanted = [each for each in _USUALLY_QUICKEST_FIRST if each != "int8" or repays_quantising]
    if "int8" in wanted and encoder.can_be_quantised and not has_extra("onnx"):
        say(f"int8 may embed much more quickly here. It needs the extra 'onnx': {install_command('onnx')}")
    forms = [encoder.with_precision(precision) for precision in wanted]
    checked = [(form, agreement_of(form, images)) for form in forms if form is not encoder]
    close = [(form, agreement) for form, agreement in checked if agreement.is_close]
    if not close:
        for form, agreement in checked:
            say(f"{encoder.name} stays in fp32: {form.precision} is too far from it ({agreement}).")
        return encoder
    best, agreement = close[0]
    if may_time and len(close) > 1:
        first, second = (_seconds_to_embed(form, sample_of(images)) for form, _ in close[:2])
        best, agreement = close[first > _CLEARLY_QUICKER * second]
    say(f"{encoder.name} embeds in {best.precision}, which agrees with fp32 ({agreement}).")
    return best


@without_progress()
def _seconds_to_embed(encoder: Encoder, sample: ImageDataset) -> float:
    """Return the better of two timings, as the first may have to set the network up."""
    timings = []
    for _ in range(2):
        started = time.perf_counter()
        encoder.embed(sample)
        timings.append(time.perf_counter() - started)
    return min(timings)
