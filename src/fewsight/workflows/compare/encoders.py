"""The encoders of ``compare`` and ``sensitivity``: loaded one at a time, and none lost in silence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Record, Skipped
from fewsight.data.feature_dataset import EncoderStamp, FeatureDataset, read_features
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders import cache
from fewsight.encoders.base import POOLINGS, Encoder, split_pooling
from fewsight.encoders.loading import BASELINES, load_encoder
from fewsight.evaluation.cross_validation import Representation
from fewsight.workflows.compare.result import EncoderFacts

T = TypeVar("T")

_DINOV3 = "facebook/dinov3-vitb16-pretrain-lvd1689m"
PAPER_ENCODERS = (
    "google/vit-base-patch16-224",
    "google/siglip2-base-patch16-224",
    "facebook/vit-mae-base",
    _DINOV3,
)
_STAND_INS = {_DINOV3: "facebook/dinov2-base"}

RECIPE_FILE = "chosen_encoder.json"


class EncoderRecipe(Record):
    """All it takes to load the same encoder again, from any working directory."""

    spec: str
    fingerprint: str | None
    scaling: PixelScaling
    bands: tuple[int, ...] | None
    seed: int


class ChosenEncoder(Record):
    recipe: EncoderRecipe | None
    """``None`` where the features came from a file."""
    caution: str | None
    features_from: EncoderStamp | None = None
    """What made the features of that file, if it says."""


@dataclass(frozen=True)
class Embedded:
    representation: Representation
    facts: EncoderFacts
    recipe: EncoderRecipe | None = None
    features_from: EncoderStamp | None = None


def encoder_specs(encoder: str | Path | Sequence[str | Path] | None) -> list[str]:
    specs = [encoder] if isinstance(encoder, str | Path) else encoder or []
    return list(dict.fromkeys(map(str, specs)))


@dataclass
class EncoderLoader:
    data: ImageDataset | FeatureDataset
    seed: int
    device: str
    bands: tuple[int, ...] | None
    unavailable: list[Skipped] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Checked here, or a mistyped device would read as every encoder being unavailable.
        if self.device not in ("auto", "cpu"):
            from fewsight.core.devices import resolve_device

            resolve_device(self.device)

    @cached_property
    def scaling(self) -> PixelScaling:
        assert isinstance(self.data, ImageDataset)
        return PixelScaling.fit(self.data)

    def load(self, spec: str) -> Encoder:
        return load_encoder(spec, scaling=self.scaling, seed=self.seed, device=self.device, bands=self.bands)

    def each(self, specs: Sequence[str], work: Callable[[str], T], stand_ins: bool = False) -> dict[str, T]:
        """``work(spec)`` for the encoders that can be used; the others are reported."""
        done, waiting = {}, list(specs)
        while waiting:
            spec = waiting.pop(0)
            try:
                done[spec] = work(spec)
            except MachineFault:
                raise
            except FewsightError as error:
                if len(specs) == 1:
                    raise
                self.unavailable.append(Skipped(path=spec, reason=str(error)))
                stand_in = _STAND_INS.get(spec) if stand_ins else None
                instead = f", and {stand_in} is tried in its place" if stand_in else ""
                notify(f"{spec} is left out{instead}. {error}", kind="an encoder was left out")
                if stand_in:
                    waiting.insert(0, stand_in)
        if not done and self.unavailable:
            raise FewsightError(f"None of the encoders could be used. {self.unavailable[0].reason}")
        return done

    def embed(self, spec: str) -> Embedded:
        if spec.lower().endswith(".npz"):
            return self._from_file(spec)
        if isinstance(self.data, FeatureDataset):
            raise FewsightError(
                f"{self.data.name} holds features, and the encoder '{spec}' needs images. Leave out "
                "--encoder, or name the images as DATA."
            )
        encoder = self.load(spec)
        features = cache.features(encoder, self.data)
        representation = Representation(features, needs_references=spec == "classical")
        labels = self.data.codes(self.data.classes)
        pooling = getattr(encoder, "pooling", None)
        facts = EncoderFacts(
            name=spec,
            features=representation.finished(np.arange(len(labels)), labels, labels.max() + 1).shape[1],
            parameters=encoder.parameter_count,
            pooling=pooling and POOLINGS.get(pooling),
        )
        recipe = EncoderRecipe(
            spec=_absolute(spec),
            fingerprint=encoder.fingerprint(),
            scaling=self.scaling,
            bands=self.bands,
            seed=self.seed,
        )
        return Embedded(representation, facts, recipe)

    def _from_file(self, spec: str) -> Embedded:
        path = Path(spec).expanduser()
        saved = read_features(path)
        rows = {name: row for row, name in enumerate(saved.paths)}
        if absent := [name for name in self.data.paths if name not in rows]:
            raise FewsightError(
                f"{path} has no features for {counted(len(absent), 'image')} of {self.data.name} "
                f"({examples(absent)}). Give it a 'paths' array with the same names."
            )
        return given_features(spec, saved.features[[rows[name] for name in self.data.paths]], saved.encoder)


def given_features(name: str, features: np.ndarray, encoder: EncoderStamp | None = None) -> Embedded:
    facts = EncoderFacts(name=name, features=features.shape[1])
    return Embedded(Representation(features), facts, features_from=encoder)


def _absolute(spec: str) -> str:
    name = split_pooling(spec)[0]
    folder = Path(name).expanduser()
    return (
        f"{folder.resolve()}{spec.removeprefix(name)}" if spec not in BASELINES and folder.exists() else spec
    )
