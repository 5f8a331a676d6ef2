"""How a probe's score grows with the number of labelled images.

The folder that ``compare`` writes: results, held-out predictions, the classifier and the report.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

from fewsight.core.csv_text import write_csv
from fewsight.core.records import store_picture, write_record
from fewsight.core.results import Difference, write_rows
from fewsight.data.bands import preview
from fewsight.data.folds import Fold, Scheme, folds_of, unit_strata
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import seeded_order
from fewsight.encoders.reference_distances import reference_histograms
from fewsight.evaluation.comparison import Trial
from fewsight.evaluation.cross_validation import CrossValidation
from fewsight.evaluation.task import Task
from fewsight.heads.calibration import fit_inverse_temperature
from fewsight.heads.stored_probe import StoredProbe, scores_as_logits
from fewsight.predictor.classifier import Classifier
from fewsight.predictor.ground_size import record_ground
from fewsight.predictor.novelty import OutOfDistribution
from fewsight.stats.metrics import roc_curve
from fewsight.stats.score_intervals import Estimate
from fewsight.workflows.compare import result as record
from fewsight.workflows.compare.encoders import RECIPE_FILE, ChosenEncoder, Embedded, EncoderLoader
from fewsight.workflows.compare.report import draw

_SHARES = (0.125, 0.25, 0.5, 0.75, 1.0)
_FOLDS = 5


@dataclass(frozen=True)
class CurvePoint:
    images: float
    """The mean size of the training sets."""
    balanced_accuracy: Estimate


def learning_curve(validation: CrossValidation) -> list[CurvePoint]:
    """Stratified folds whose training units are thinned to nested shares, at least one of each class."""
    task = validation.task
    scheme = Scheme.stratified(
        task.labels, task.groups, _FOLDS, 4 if len(task.labels) <= 300 else 1, task.seed
    )
    points: dict[int, CurvePoint] = {}
    for share in _SHARES:
        repeats = [
            _thinned_folds(task, assignment, share, r) for r, assignment in enumerate(scheme.assignments)
        ]
        size = float(np.mean([len(fold.train) for folds in repeats for fold in folds]))
        scores = np.stack([validation.scores(folds) for folds in repeats])
        points[round(size)] = CurvePoint(size, task.label_metrics(scores)["balanced_accuracy"])
    return list(points.values())


def _thinned_folds(task: Task, assignment: np.ndarray, share: float, repeat: int) -> list[Fold]:
    folds = []
    for number, (train, test) in enumerate(folds_of(assignment)):
        keys, ids = np.unique(task.groups[train], return_inverse=True)
        strata = unit_strata(task.labels[train], ids)
        order = seeded_order(keys, task.seed, "curve", repeat, number)
        by_stratum = (order[strata[order] == stratum] for stratum in np.unique(strata))
        kept = np.concatenate([members[: max(1, round(share * len(members)))] for members in by_stratum])
        folds.append(Fold(train[np.isin(ids, kept)], test))
    return folds


_DOUBTS = 7


@dataclass(frozen=True)
class CompareOutput:
    folder: Path
    loader: EncoderLoader
    trials: Sequence[Trial]

    def write(self, result: record.CompareResult, winner: Trial | None, embedded: Embedded | None) -> None:
        write_rows(self.folder / "results.csv", result.results)
        write_rows(self.folder / "differences.csv", result.differences, Difference)
        header = ["encoder", "probe", "repeat", "path", "label", "predicted"]
        header += [f"score: {name}" for name in self.loader.data.classes]
        write_csv(self.folder / "predictions.csv", header, self._predictions())
        detail = record.CompareDetail(nulls=[], roc=[], learning=[], doubts=[])
        if winner is not None:
            classifier = self._classifier(winner)
            classifier.save(self.folder)
            record_ground(self.folder, self.loader.data)
            caution = None
            if result.verdict != "signal":
                caution = "`compare` did not show that this classifier beats luck."
            assert embedded is not None
            chosen = ChosenEncoder(
                recipe=embedded.recipe, caution=caution, features_from=embedded.features_from
            )
            write_record(self.folder / RECIPE_FILE, chosen)
            detail = self._detail(winner, classifier.inverse_temperature)
        write_record(self.folder / record.DETAIL_FILE, detail)
        write_record(self.folder / record.RESULT_FILE, result)
        draw(self.folder)

    def _predictions(self) -> Iterator[list[object]]:
        data, classes = self.loader.data, self.loader.data.classes
        for trial in self.trials:
            for repeat, scores in enumerate(trial.scores):
                for path, label, row in zip(data.paths, data.labels, scores, strict=True):
                    yield [
                        trial.encoder,
                        trial.probe,
                        repeat,
                        path,
                        label,
                        classes[row.argmax()],
                        *row.tolist(),
                    ]

    def _classifier(self, winner: Trial) -> Classifier:
        """The winning probe refitted on every image, and calibrated on its held-out scores."""
        task, representation = winner.validation.task, winner.validation.representation
        inputs = representation.finished(np.arange(len(task.labels)), task.labels, task.classes)
        fair = task.scorable[task.labels]
        references = None
        if representation.needs_references:
            references = reference_histograms(representation.features, task.labels, task.classes)
        return Classifier(
            self.loader.data.classes,
            StoredProbe.fit(
                winner.probe, inputs, task.labels, task.groups, winner.validation.settings, task.seed
            ),
            fit_inverse_temperature(
                scores_as_logits(winner.probe, winner.scores[0, fair]), task.labels[fair]
            ),
            OutOfDistribution.fit(representation.features, task.groups, task.seed),
            references,
        )

    def _detail(self, winner: Trial, inverse_temperature: float) -> record.CompareDetail:
        task, classes = winner.validation.task, self.loader.data.classes
        nulls = [
            record.NullDistribution(
                encoder=t.encoder, probe=t.probe, observed=t.statistic, shuffled=t.null.round(5).tolist()
            )
            for t in self.trials
            if len(t.null)
        ]
        curves = []
        for trial in (trial for trial in self.trials if trial.probe == winner.probe):
            for code in np.flatnonzero(task.scorable):
                x, y = roc_curve(trial.scores[0, :, code], task.labels == code).round(4).tolist()
                curves.append(
                    record.RocCurve(
                        encoder=trial.encoder, label=classes[code], false_positives=x, true_positives=y
                    )
                )
        learning = []
        for point in learning_curve(winner.validation):
            value, (low, high) = point.balanced_accuracy.value, point.balanced_accuracy.limits()
            learning.append(record.LearningPoint(images=point.images, value=value, low=low, high=high))
        return record.CompareDetail(
            nulls=nulls, roc=curves, learning=learning, doubts=self._doubts(winner, inverse_temperature)
        )

    def _doubts(self, winner: Trial, inverse_temperature: float) -> list[record.LikelyLabelError]:
        task, data, classes = winner.validation.task, self.loader.data, self.loader.data.classes
        probabilities = special.softmax(
            inverse_temperature * scores_as_logits(winner.probe, winner.scores), axis=-1
        ).mean(0)
        own = probabilities[np.arange(len(data)), task.labels]
        doubts = []
        for rank, row in enumerate([r for r in np.argsort(own) if task.scorable[task.labels[r]]][:_DOUBTS]):
            picture = None
            if isinstance(data, ImageDataset):
                pixels = preview(data.read(row), self.loader.scaling, self.loader.bands)
                picture = store_picture(self.folder, f"doubt-{rank}", pixels)
            doubts.append(
                record.LikelyLabelError(
                    path=data.paths[row],
                    label=classes[task.labels[row]],
                    predicted=classes[probabilities[row].argmax()],
                    label_probability=own[row],
                    picture=picture,
                )
            )
        return doubts
