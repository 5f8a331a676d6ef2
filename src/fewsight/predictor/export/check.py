"""Runs the very code that an export hands over, on the user's own images, and compares it with fewsight."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import torch

from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.core.messages import counted, notify, say, without_progress
from fewsight.data.decoding.picture import USUAL_NO_DATA
from fewsight.data.decoding.rendering import rendered
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, load_data, load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.reading import as_edited_copies
from fewsight.data.transforms.resizing import resize
from fewsight.encoders.base import Encoder
from fewsight.encoders.precision import Closeness, agreement_of
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.encoders.training_files import RawForm, TrainingFiles
from fewsight.predictor.model import usual_structure
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.storage import stored_structure

_FEATURE_TOLERANCE = 1e-4
# Relative, so that the small probabilities of the other classes show a fault where the largest is near 1.
_ANSWER_TOLERANCE = 0.05
_NEGLIGIBLE_ANSWER = 1e-5
_NUMBER_TOLERANCE = 0.01
_MASK_TOLERANCE = 0.005
"""The share of the pixels that may differ, as two classes all but tie along every edge."""
_VALUES_IN_A_LARGE_IMAGE = 2**20
# Where resizing differs in the last digit, int8 rounds otherwise, and errs as far as it does from float32.
_INT8_PROBABILITY_TOLERANCE = 0.25
_INT8_LEAST_COSINE = 0.95

EncoderT = TypeVar("EncoderT", bound=Encoder)


class CheckResult(NamedTuple):
    """How close the exported code came to fewsight."""

    largest_difference: float
    images: int
    """How many of the user's images it agreed on, besides the made-up ones."""


class _ImageCheck(NamedTuple):
    difference: float
    agrees: bool


_Compare: TypeAlias = Callable[[Any, ImageDataset], _ImageCheck]
"""Compares what the exported code makes of a path or raw array with what fewsight makes of that image."""


@dataclass(frozen=True)
class ExportCheck:
    """The form of the pixels that an export is made for, and the user's images that it is checked on."""

    preprocessing: Preprocessing
    form: RawForm
    own: ImageDataset | None = None

    @classmethod
    def of(cls, folder: Path, preprocessing: Preprocessing, data: Data | None) -> Self:
        """Take a few of ``data``, or else of the files that the model in ``folder`` learned from."""
        if data is not None:
            images = load_data(
                data, ignore_labels=True, usual=usual_structure(stored_structure(folder), [preprocessing])
            )
            if not isinstance(images, ImageDataset):
                raise FewsightError(f"{images.name} holds features, and an export is checked on images.")
            preprocessing.adapt(images)  # It refuses images that the model cannot take.
            files, own = TrainingFiles.of(images, preprocessing.scaling)
            _notify_of_others(files)
            return cls(preprocessing, files.form, own)

        stored = TrainingFiles.load(folder)
        if stored is None:
            form = RawForm.assumed(preprocessing.scaling)
            _notify_of_no_images(
                f"{folder} does not record its training files. They are taken to hold "
                f"{counted(form.bands, 'band')} of {form.type}"
            )
            return cls(preprocessing, form)
        _notify_of_others(stored)
        if present := stored.present_examples():
            return cls(preprocessing, stored.form, present)
        if stored.examples:
            _notify_of_no_images(f"The training images, such as {stored.examples[0]}, are no longer there")
        else:
            _notify_of_no_images("The training images were not files of their own")
        return cls(preprocessing, stored.form)

    def in_int8(self, encoder: EncoderT, was_checked: bool = False) -> EncoderT:
        """Return the encoder in int8, provided that this agrees with float32 on the user's images."""
        rough = encoder.with_precision("int8")
        if rough.precision != "int8":
            raise FewsightError("Only a ViT without whitening has an int8 form. Export in fp32.")
        if was_checked:
            return rough
        if self.own is None:
            raise FewsightError("int8 has to be checked on real images. Name some with --data.")
        agreement = agreement_of(rough, self.own)
        if not agreement.is_close:
            raise FewsightError(f"On these images int8 is too far from fp32 ({agreement}). Export in fp32.")
        say(f"int8 agrees with fp32 on your images ({agreement}).")
        return rough

    def of_encoder(self, encoder: Encoder, snippet: str, library: str) -> CheckResult:
        """Check the ``embed`` that ``snippet`` defines."""
        embed = _defined_by(snippet)["embed"]

        def compare(raw: Any, image: ImageDataset) -> _ImageCheck:
            ours = encoder.embed(image)
            theirs = np.asarray(embed([raw]))
            difference = float(np.abs(theirs - ours).max())
            if encoder.precision == "int8":
                return _ImageCheck(difference, Closeness.of(theirs, ours).cosine >= _INT8_LEAST_COSINE)
            # Far beyond 1, float32 itself cannot hold the tolerance.
            return _ImageCheck(difference, difference <= _FEATURE_TOLERANCE * max(1, np.abs(ours).max() / 10))

        return self._run(compare, "features", library)

    def of_predictor(self, predictor: Predictor, snippet: str, library: str) -> CheckResult:
        """Check the ``outputs`` that ``snippet`` defines."""
        outputs = _defined_by(snippet)["outputs"]

        def compare_masks(raw: Any, image: ImageDataset) -> _ImageCheck:
            (ours,) = predictor.mapper().each_map(image, lambda _, maps: maps.classes())
            theirs = outputs(raw)["mask"]
            differing = float((ours != theirs).mean()) if ours.shape == theirs.shape else 1.0
            return _ImageCheck(differing, differing <= _MASK_TOLERANCE)

        def compare(raw: Any, image: ImageDataset) -> _ImageCheck:
            if predictor.target.reads_patches:
                features, found_scores = predictor.outputs(image)
            else:
                features = predictor.encoder.embed(image)
                found_scores = predictor.head.scores(features)
            scores = torch.tensor(found_scores)
            ours = predictor.target.graph_outputs(scores, predictor.rule.calibration)
            ours["unfamiliar"] = torch.tensor(predictor.rule.flags(features))
            found = _compare_answers({name: value[0].numpy() for name, value in ours.items()}, outputs(raw))
            # A number's tolerance goes by the width of its interval, as it has no natural unit.
            unit = float(ours["high"][0] - ours["low"][0]) if "high" in ours else 1.0
            if predictor.encoder.precision == "int8":
                return found._replace(agrees=found.difference <= _INT8_PROBABILITY_TOLERANCE * unit)
            return found._replace(
                agrees=found.agrees or ("high" in ours and found.difference <= _NUMBER_TOLERANCE * unit)
            )

        return self._run(compare if predictor.legend is None else compare_masks, "answers", library)

    @without_progress()
    def _run(self, compare: _Compare, what: str, library: str) -> CheckResult:
        made_up = [compare(raw, image) for raw, image in _made_up_images(self.preprocessing, self.form)]
        if not all(outcome.agrees for outcome in made_up):
            raise FewsightError(
                f"With this version of {library}, the exported model gives other {what} than fewsight, by "
                f"up to {max(outcome.difference for outcome in made_up):.2g}, so do not use it. Upgrade "
                f"{library} and fewsight, and export again."
            )
        own = {} if self.own is None else dict(_outcomes(compare, self.own))
        agreeing = [outcome for outcome in own.values() if outcome.agrees]
        differing = [path for path, outcome in own.items() if not outcome.agrees]
        cause = (
            f"load.py gives other {what} than fewsight for {len(differing)} of the {len(own)} images that "
            "were checked. Their files hold something that it does not read, such as a mask or a scale of "
            "their own"
        )
        if differing and not agreeing:
            raise FewsightError(
                f"{cause} ({differing[0]}). Do not use the export. Save the images as plain pixels, with one "
                "value for no data, and name them with --data."
            )
        if differing:
            notify(
                cause, kind="checked images that load.py reads otherwise than fewsight", examples=differing
            )
        return CheckResult(max(outcome.difference for outcome in made_up + agreeing), len(agreeing))


def _notify_of_no_images(cause: str) -> None:
    notify(
        f"{cause}. So the export is checked on made-up images alone. Name some of yours with --data.",
        kind="the export was checked on made-up images alone",
    )


def _notify_of_others(files: TrainingFiles) -> None:
    if files.others:
        notify(
            f"The export takes pixels as most of the images hold them, in {files.form.type}. Convert any "
            f"like the other {files.others:,} first: they have another depth, scale or order of bands.",
            kind="images in another form than the export takes",
            count=files.others,
        )


def _defined_by(snippet: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {}
    with seeded(0, "snippet"):
        exec(snippet, namespace)
    return namespace


def _compare_answers(ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> _ImageCheck:
    numbers = [name for name in ours if ours[name].dtype.kind == "f"]
    agrees = all(
        np.allclose(theirs[name], value, _ANSWER_TOLERANCE, _NEGLIGIBLE_ANSWER)
        if name in numbers
        else np.array_equal(theirs[name], value)
        for name, value in ours.items()
    )
    return _ImageCheck(
        max((float(np.abs(theirs[name] - ours[name]).max()) for name in numbers), default=0), agrees
    )


def _outcomes(compare: _Compare, images: ImageDataset) -> Iterator[tuple[str, _ImageCheck]]:
    for row, path in enumerate(images.paths):
        try:
            yield path, compare(_as_load_takes_it(images, row), images.subset([row]))
        except (OSError, ValueError):
            # The exported code cannot read the file, or finds other bands in it.
            yield path, _ImageCheck(np.inf, agrees=False)


def _as_load_takes_it(images: ImageDataset, row: int) -> Any:
    """Return an image's file, a tuple of its channels' files, or else its raw pixels."""
    if images.facts()["is_dicom"][row]:
        notify(
            "The export reads no DICOM. Give it pixels that are rescaled, windowed and inverted as fewsight "
            "does it, not the stored values: see the section DICOM of docs/pixels.md.",
            kind="an export that does not read DICOM",
        )
        return _raw_pixels(images, row)
    if files := images.files(row):
        _, channels = files[0].anchored(files[1])
        if channels and all(len(own) == 1 for _, own in channels):
            return tuple(own[0] for _, own in channels)
    return images.file(row) or _raw_pixels(images, row)


def _raw_pixels(images: ImageDataset, row: int) -> np.ndarray:
    part, place = images.places[row]
    picture = images.parts[part].listed.listing.source.decode(place)
    if picture.layers is None or picture.pixels.dtype == np.uint8:
        return rendered(picture).pixels
    return picture.layers.colour


def _made_up_images(preprocessing: Preprocessing, form: RawForm) -> Iterator[tuple[np.ndarray, ImageDataset]]:
    """Yield a small wide image and a large tall one, each as raw pixels and as fewsight would read those."""
    side = max(*preprocessing.size, form.bands)
    large = max(side, int((_VALUES_IN_A_LARGE_IMAGE / 2 / form.bands) ** 0.5))
    order = list(form.band_order or range(form.bands))
    for shape in ((side + 7, side + 12), (2 * large + 5, large + 2)):
        wanted = np.zeros((*shape, form.bands))
        wanted[..., order] = _like_training_images(preprocessing.scaling, shape)[..., : len(order)]
        raw = (wanted - form.offset) / form.scale
        if np.dtype(form.type).kind in "iu":
            raw = raw.round().clip(np.iinfo(form.type).min, np.iinfo(form.type).max)
        raw = _without_markers(raw.astype(form.type), form)
        nominal = (raw.astype(np.float64) * form.scale + form.offset)[..., order]
        pixels = (nominal * 255).round().astype(np.uint8) if form.is_eight_bit else nominal.astype(np.float32)
        yield raw, as_edited_copies(load_images([pixels]))


def _like_training_images(scaling: PixelScaling, shape: tuple[int, int]) -> np.ndarray:
    """Return nominal values in the training images' range, with detail that shows a fault in resizing."""
    generator = np.random.default_rng(0)
    coarse = generator.normal(scaling.mean, scaling.std, (5, 5, scaling.bands)).astype(np.float32)
    unit = resize(coarse, shape) + generator.uniform(-0.1, 0.1, (*shape, 1))
    return scaling.low + unit.clip(0, 1) * np.subtract(scaling.high, scaling.low)


def _without_markers(raw: np.ndarray, form: RawForm) -> np.ndarray:
    """Replace any value that happens to mean no data."""
    markers = [marker for marker in (*form.no_data, *USUAL_NO_DATA) if marker is not None]
    is_marker = np.isin(raw, markers)
    raw[is_marker] = raw[~is_marker].max()
    return raw
