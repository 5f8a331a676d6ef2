"""The candidates of one run, and how they are judged. Nothing here is given the test split."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import group_keys, label_subset
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.remembering import RememberingEncoder
from fewsight.evaluation.validation import HeldOut, cross_validated_probe
from fewsight.heads.linear import LinearModel, fit_linear
from fewsight.nn.flops import inference_flops
from fewsight.training.checkpoint import TrainingState
from fewsight.training.step import Trainer
from fewsight.workflows.run.policy import Resources
from fewsight.workflows.run.result import Candidate

_SLOW_FLOPS = 2e8


@dataclass(frozen=True)
class Trained:
    folder: Path
    trainer: Trainer
    state: TrainingState
    method: str
    described: str
    images: ImageDataset


@dataclass(eq=False)
class Entry:
    name: str
    kind: str
    encoder: NetworkEncoder
    trained: Trained | None = None
    head: LinearModel | None = None
    """Of a candidate that learnt from the labels."""
    held_out: HeldOut | None = None
    scored_on: str = ""
    learnt_from: int = 0
    """How many labels its classifier had."""
    seconds: float = 0.0
    outcome: str = ""
    trial: "Entry | None" = None
    """The short training that it went on from."""
    features: RememberingEncoder = field(init=False)

    def __post_init__(self) -> None:
        self.flops = inference_flops(self.encoder.backbone.config, self.encoder.backbone.bands)
        self.features = RememberingEncoder(self.name, self.encoder, is_quick=self.flops > _SLOW_FLOPS)

    def plain(self, images: ImageDataset) -> np.ndarray:
        """Features with any whitening undone. It blows up weak directions, which few labels would overfit."""
        features = self.features.embed(images)
        if self.encoder.whitening is None:
            return features
        inverse, bias = self._unwhitening()
        return ((features - bias) @ inverse.T).astype(np.float32)

    def on_features(self, model: LinearModel) -> LinearModel:
        """A model of :meth:`plain` features, as one of the encoder's own."""
        if self.encoder.whitening is None:
            return model
        inverse, bias = self._unwhitening()
        weight = model.weight @ inverse
        return LinearModel(weight, model.bias - weight @ bias, model.penalty)

    def _unwhitening(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.encoder.whitening is not None
        weight, bias = (each.cpu().double().numpy() for each in self.encoder.whitening.parameters())
        return np.linalg.inv(weight), bias

    @property
    def error(self) -> float:
        return np.inf if self.held_out is None else float(self.held_out.errors.mean())

    def record(self, resources: Resources) -> Candidate:
        scores = {}
        if self.held_out is not None:
            truth = self.held_out.truth
            scores = self.held_out.accuracy._asdict() | {"baseline": np.bincount(truth).max() / len(truth)}
        return Candidate(
            name=self.name,
            kind=self.kind,
            outcome=self.outcome,
            scored_on=self.scored_on,
            parameters=self.encoder.parameter_count,
            size=self.encoder.backbone.config.size,
            images_per_second=1 / resources.embedding_seconds(self.flops, 1, is_exact=True),
            seconds=self.seconds,
            outside_weights=list(self.encoder.outside),
            **scores,
        )


@dataclass(frozen=True)
class Validator:
    labelled: ImageDataset
    validation: ImageDataset
    """Empty when the labels are few, and cross-validation takes its place."""
    classes: list[str]
    seed: int

    def sample(self, count: int) -> ImageDataset:
        """About ``count`` labelled images, stratified. A smaller sample lies within a larger one."""
        if count >= len(self.labelled):
            return self.labelled
        codes = self.labelled.codes(self.classes)
        return self.labelled.subset(
            label_subset(codes, self.labelled.content_hashes, count / len(codes), self.seed)
        )

    def screen(self, entry: Entry, count: int) -> None:
        sample = self.sample(count)
        entry.held_out, entry.learnt_from = self.cross_validate(entry, sample), len(sample)
        entry.scored_on = f"cross-validation on {len(sample)} labels"

    def validate(self, entry: Entry, bank: int) -> None:
        if not len(self.validation):
            if len(self.labelled):
                self.screen(entry, bank)
            return
        sample = self.labelled if entry.head else self.sample(bank)
        entry.held_out, entry.learnt_from = self.on_validation(entry, sample, entry.head), len(sample)
        entry.scored_on = f"{len(self.validation)} validation images"
        if entry.head:
            # A head that had few steps, or few labels in each, may have learnt less than a probe can.
            probe = self.probe(entry, self.sample(bank))
            if (held_out := self.on_validation(entry, sample, probe)).errors.mean() < entry.error:
                entry.head, entry.held_out = probe, held_out

    def probe(self, entry: Entry, sample: ImageDataset) -> LinearModel:
        features, labels = entry.plain(sample), sample.codes(self.classes)
        return entry.on_features(
            fit_linear(features, labels, len(self.classes), group_keys(sample), self.seed)
        )

    def on_validation(self, entry: Entry, sample: ImageDataset, head: LinearModel | None = None) -> HeldOut:
        model, held = head or self.probe(entry, sample), self.validation
        return HeldOut(model.logits(entry.features.embed(held)), held.codes(self.classes), held.group_ids())

    def cross_validate(self, entry: Entry, sample: ImageDataset, share: float = 1.0) -> HeldOut:
        features, labels = entry.plain(sample), sample.codes(self.classes)

        def thinned(rows: np.ndarray) -> np.ndarray:
            return rows[label_subset(labels[rows], sample.content_hashes[rows], share, self.seed)]

        groups = group_keys(sample)
        return cross_validated_probe(features, labels, groups, len(self.classes), self.seed, thinned)
