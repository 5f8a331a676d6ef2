"""The encoders of ``compare`` and ``sensitivity``. They are loaded one at a time, as each may be large."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.results import Skipped
from fewsight.core.run_folder import COMPARISON, MANIFEST, RunFolder, format_of
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import POOLINGS, Encoder
from fewsight.encoders.given import GivenFeatures
from fewsight.encoders.loading import EncoderReference, is_output_folder, load_each, load_encoder
from fewsight.encoders.precision import at_precision
from fewsight.encoders.preprocessing import checked_fit
from fewsight.heads.transforms import distances_to, reference_histograms
from fewsight.workflows.compare.result import EncoderFacts

T = TypeVar("T")

# Release 0.1.0 always cropped, and so its requests do not say it.
_FIT_OF_FORMAT_1 = "crop"


def encoder_specs(encoder: str | Path | Sequence[str | Path] | None) -> list[str]:
    """Return what ``--encoder`` names as a list, without repeats."""
    specs = [encoder] if isinstance(encoder, str | Path) else encoder or []
    return list(dict.fromkeys(map(str, specs)))


@dataclass
class EncoderLoader:
    """Loads encoders to suit one labelled set, and remembers those that could not be used."""

    data: ImageDataset | FeatureDataset
    seed: int
    device: str
    bands: tuple[int, ...] | None
    asked_fit: str | None = None
    out: str | Path | None = None
    """The folder that the command writes. If it exists, its fit is the default."""
    precision: str = "fp32"
    unavailable: list[Skipped] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Checked here, or a mistyped fit or device would read as every encoder being unavailable.
        checked_fit(self.asked_fit)
        if self.device not in ("auto", "cpu"):
            from fewsight.core.devices import resolve_device

            resolve_device(self.device)

    @cached_property
    def scaling(self) -> PixelScaling:
        """The pixel scaling of the images."""
        assert isinstance(self.data, ImageDataset)
        return PixelScaling.fit(self.data)

    @cached_property
    def fit(self) -> Fit:
        """How an image meets a pretrained model."""
        if self.asked_fit or self.out is None or not Path(self.out, MANIFEST).expanduser().is_file():
            return checked_fit(self.asked_fit)
        return checked_fit(RunFolder.open(self.out).request.get("fit", _FIT_OF_FORMAT_1))

    def in_request(self) -> dict[str, str]:
        """Return what the folder's request says of the fit and the precision."""
        is_implied = self.out is not None and format_of(self.out) == 1 and self.fit == _FIT_OF_FORMAT_1
        request: dict[str, str] = {} if is_implied else {"fit": self.fit}
        return request if self.precision == "fp32" else request | {"precision": self.precision}

    def load(self, spec: str) -> Encoder:
        """Return the encoder that ``spec`` names, and say how it sees the images."""
        if isinstance(self.data, FeatureDataset):
            raise FewsightError(
                f"{self.data.name} holds features, and the encoder '{spec}' needs images. Leave out "
                "--encoder, or name the images as DATA."
            )
        # An output folder keeps its own fit, which is news only to a user who asked for another.
        fit = self.asked_fit if is_output_folder(spec) else self.fit
        encoder = load_encoder(
            spec,
            scaling=self.scaling,
            seed=self.seed,
            device=self.device,
            bands=self.bands,
            fit=fit,
            images=self.data,
        )
        return encoder if encoder.is_baseline else at_precision(encoder, self.precision, self.data)

    def reference(self, spec: str, encoder: Encoder) -> EncoderReference:
        """Return what a folder stores in order to load the same encoder again."""
        return EncoderReference.of(encoder, spec, self.scaling, self.bands, self.seed)

    def defaults(self, today: Sequence[str]) -> list[str]:
        """Return the encoders to use where none is named. A folder of release 0.1.0 keeps its own."""
        if self.out is None or format_of(self.out) > 1:
            return list(today)
        stored = Path(self.out, COMPARISON).expanduser()
        rows = read_json(stored)["results"] if stored.is_file() else []
        return list(dict.fromkeys(row["encoder"] for row in rows)) or list(today)

    def each(self, specs: Sequence[str], work: Callable[[str], T]) -> dict[str, T]:
        """Return ``work(spec)`` for each encoder that can be used."""
        done, unavailable = load_each(specs, work)
        self.unavailable += unavailable
        return done

    def facts(self, name: str, encoder: Encoder) -> EncoderFacts:
        """Describe an encoder for the result and its report."""
        width = encoder.width
        if encoder.needs_references:
            # The probes read distances to each class's reference, in place of the histograms.
            blank = np.zeros((1, width))
            references = reference_histograms(blank, np.zeros(1, np.int64), len(self.data.classes))
            width = distances_to(references, blank).shape[1]
        preprocessing = encoder.preprocessing
        return EncoderFacts(
            name=name,
            features=width,
            parameters=encoder.parameter_count if encoder.reads_images else None,
            pooling=None if encoder.pooling is None else POOLINGS[encoder.pooling],
            fit=None if preprocessing is None else preprocessing.fit,
            size=None if preprocessing is None else preprocessing.size,
            precision=encoder.precision,
        )


@dataclass(frozen=True, eq=False)
class Embedded:
    """The labelled set's features under one encoder, and all else that outlives the encoder's weights."""

    features: np.ndarray
    facts: EncoderFacts
    stand_in: GivenFeatures
    """Has the encoder's width, stamp, preprocessing, precision, image table and needs, and no weights."""
    reference: EncoderReference | None
    """``None`` where the features came from a file."""

    @classmethod
    def of(cls, name: str, encoder: Encoder, loader: EncoderLoader) -> "Embedded":
        """Embed the loader's data with ``encoder``."""
        stand_in = GivenFeatures(name, encoder.width, encoder.stamp())
        stand_in.preprocessing = encoder.preprocessing
        stand_in.precision = encoder.precision
        stand_in.image_table = encoder.image_table
        stand_in.is_baseline = encoder.is_baseline
        stand_in.needs_centring = encoder.needs_centring
        stand_in.needs_references = encoder.needs_references
        reference = loader.reference(name, encoder) if encoder.reads_images else None
        return cls(encoder.features(loader.data), loader.facts(name, encoder), stand_in, reference)
