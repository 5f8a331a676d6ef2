"""Fits the head of masks or anomalies on an encoder, and scores it on images that it did not learn from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import counted
from fewsight.core.results import ResultRow
from fewsight.data.folds import Fold, folds_of, stratified_assignment
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import concatenate
from fewsight.data.splits import group_keys
from fewsight.encoders.patches import PatchEncoder
from fewsight.evaluation.file_baseline import FileEncoder
from fewsight.evaluation.held_out import FOLDS, HeldOut
from fewsight.evaluation.outputs import MapTaker
from fewsight.evaluation.patches.anomalies import fit_bank
from fewsight.evaluation.patches.mapping import Mapper
from fewsight.evaluation.patches.masks import cross_validated_scores, sample_pixels
from fewsight.evaluation.rows import Scored, result_rows
from fewsight.heads.pixel_classifier import USUAL_STEPS
from fewsight.stats.anomalies import FalseAlarms
from fewsight.targets.anomalies import NORMAL, Anomalies
from fewsight.targets.base import Calibration, Target
from fewsight.targets.masks import Masks

PROTOCOL = "classifier"


class PatchFit(NamedTuple):
    """A fitted head, with its predictions for the scored images if there are any."""

    mapper: Mapper
    calibration: Calibration
    features: np.ndarray
    """[n, D] the pooled features of the training images."""
    scored: Scored | None
    note: str
    training_scores: np.ndarray | None = None
    """For anomalies: [n] the score of each good image, without its group."""


@dataclass(frozen=True)
class PatchTask:
    """The images that every encoder learns from and is scored on."""

    train: ImageDataset
    test: ImageDataset
    target: Target
    seed: int

    @cached_property
    def groups(self) -> np.ndarray:
        """[n] those of the training images."""
        return group_keys(self.train)

    @cached_property
    def folds(self) -> list[Fold]:
        """Those on which masks are cross-validated. There are none with a test set, or with one group."""
        if not isinstance(self.target, Masks) or len(self.test) or len(np.unique(self.groups)) < 2:
            return []
        strata = self.target.strata(self.train.y(self.target))
        folds = folds_of(stratified_assignment(strata, self.groups, FOLDS, self.seed))
        return folds if len(folds) > 1 else []

    @property
    def scores_training_images(self) -> bool:
        """Whether the training images are scored, each without its group."""
        if isinstance(self.target, Anomalies):
            return NORMAL not in self.test.labels and len(np.unique(self.groups)) > 1
        return bool(self.folds)

    @cached_property
    def scored(self) -> ImageDataset:
        """The images that have predictions: any training images first, and then the test set."""
        if not self.scores_training_images:
            return self.test
        return (
            replace(concatenate([self.train, self.test]), name=self.train.name)
            if len(self.test)
            else self.train
        )

    def fit(
        self,
        encoder: PatchEncoder,
        name: str,
        views: int = 2,
        steps: int = USUAL_STEPS,
        take_map: MapTaker | None = None,
        take_unscored_map: MapTaker | None = None,
    ) -> PatchFit:
        """Fit and score.

        ``take_map`` is given the map of each of the ``scored`` images, and ``take_unscored_map`` that of each
        good training image if those are not scored.
        """
        of_train = take_map if self.scores_training_images else take_unscored_map
        calibration: Calibration = {}
        training_scores = None
        if isinstance(self.target, Masks):
            sample = sample_pixels(encoder, self.train, self.target, views, self.seed)
            mapper = sample.fit(encoder, self.target, steps, self.seed)
            features = sample.features
            note = f"a pixel classifier on {counted(len(self.train), 'mask')}"
            scores = []
            if self.scores_training_images:
                scores.append(
                    cross_validated_scores(
                        sample, encoder, self.train, self.target, self.folds, steps, self.seed, of_train
                    )
                )
        else:
            head, (features, held_out), banked = fit_bank(
                encoder, self.train, self.groups, self.seed, of_train
            )
            mapper = Mapper(encoder, head, self.target)
            calibration = self._calibrated(held_out)
            note = f"{head.note} from {counted(banked, 'good image')}"
            scores = [held_out] * self.scores_training_images
            training_scores = self.target.decision_scores(held_out, calibration)[:, 0]

        def of_test(row: int, found: np.ndarray) -> None:
            if take_map is not None:
                take_map(row + len(self.scored) - len(self.test), found)

        if len(self.test):
            scores.append(mapper.outputs(self.test, take_map and of_test).scores)
        scored = self._as_scored(name, scores, calibration, note)
        return PatchFit(mapper, calibration, features, scored, note, training_scores)

    def _calibrated(self, held_out: np.ndarray) -> Calibration:
        return self.target.calibrate(held_out, np.zeros(len(held_out), np.int64), self.groups)

    def _as_scored(
        self, name: str, scores: Sequence[np.ndarray], calibration: Calibration, note: str
    ) -> Scored | None:
        if not scores:
            return None
        decided = self.target.decision_scores(np.concatenate(scores), calibration)
        images = self.scored
        held_out = HeldOut(
            decided,
            images.y(self.target),
            group_keys(images),
            self.target,
            is_cross_validated=bool(self.folds),
            seed=self.seed,
        )
        return Scored(name, PROTOCOL, images.name, held_out, note)

    def by_file_properties(self) -> Scored | None:
        """Score anomalies by how far a file's size, format and tags are from those of any good image."""
        known, tested = (each.file_properties() for each in (self.train, self.scored))
        if not isinstance(self.target, Anomalies) or not len(tested) or not np.ptp(tested, axis=0).any():
            return None
        spread = np.vstack([known, tested]).std(axis=0) + 1e-9

        def distances(properties: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
            found = []
            for row, own in enumerate(properties):
                others = (
                    known if groups is None or (groups == groups[row]).all() else known[groups != groups[row]]
                )
                found.append([1 + np.linalg.norm((others - own) / spread, axis=1).min()])
            return np.reshape(found, (-1, 1))

        held_out = distances(known, self.groups)
        scores = [held_out] * self.scores_training_images + [distances(self.test.file_properties(), None)]
        return self._as_scored(FileEncoder.name, scores, self._calibrated(held_out), "")

    def rows(self, scored: Scored) -> list[ResultRow]:
        """Return the result rows. Good images that set the threshold cannot also show its false alarms."""
        rows = result_rows(scored)
        return [row for row in rows if not (self.scores_training_images and row.metric == FalseAlarms.name)]
