"""Scoring encoders on a split, with intervals and paired differences."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError, check_known
from fewsight.core.messages import notify
from fewsight.core.results import Difference, ResultRow
from fewsight.data.splits import group_keys, label_subset
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.reference_distances import with_reference_distances
from fewsight.evaluation.protocols import PROTOCOLS, Prediction, Task, validated_ks
from fewsight.evaluation.readouts import read, read_cropped
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import Split
from fewsight.stats.intervals import (
    accuracy_interval,
    bootstrap_deviation,
    paired_difference,
    widen_for_draws,
)

DEFAULT_PROTOCOLS = ("knn", "linear")


@dataclass(frozen=True)
class Trial:
    encoder: str
    protocol: str
    predicted: np.ndarray
    """[draws, test images] class codes."""
    note: str = ""
    label_fraction: float = 1.0


def checked_protocols(protocols: str | Iterable[str] | None) -> list[str]:
    names = list(dict.fromkeys([protocols] if isinstance(protocols, str) else protocols or DEFAULT_PROTOCOLS))
    check_known("protocol", names, PROTOCOLS)
    return names


def checked_fractions(fractions: float | Iterable[float] | None) -> list[float]:
    shares = sorted({fractions} if isinstance(fractions, int | float) else set(fractions or [1.0]))
    for share in shares:
        if not 0 < share <= 1:
            raise FewsightError(f"The label fraction {share} is not above 0 and at most 1. Write 10% as 0.1.")
    return shares


class Scorer:
    def __init__(self, split: Split[Any], config: ProbeConfig, seed: int, device: torch.device) -> None:
        self.split, self.config, self.seed, self.device = split, config, seed, device
        self.labels, self.groups = split.train.codes(split.classes), group_keys(split.train)
        self.truth, self.test_groups = split.test.codes(split.classes), split.test.group_ids()

    def score(
        self, encoder: Encoder | None, protocols: Sequence[str], fractions: Sequence[float] = (1.0,)
    ) -> list[Trial]:
        """``None`` scores the features that the split already holds."""
        trials, tasks = [], {}
        for protocol in protocols:
            reads = PROTOCOLS[protocol].reads
            if reads not in tasks:
                tasks = {reads: self.task(encoder, reads)}
            if protocol == "knn" and self.config.k_choices:
                self._choose_k(_name_of(encoder), tasks[reads])
                tasks[reads] = replace(tasks[reads], config=self.config)
            trials += [self.trial(encoder, protocol, tasks[reads], fraction) for fraction in fractions]
        return trials

    def trial(self, encoder: Encoder | None, protocol: str, task: Task, fraction: float = 1.0) -> Trial:
        name, draws = _name_of(encoder), 1 if fraction == 1 else self.config.draws
        found = [self._predict(name, protocol, task, fraction, draw) for draw in range(draws)]
        note = found[0].note if draws == 1 else f"mean of {draws} label draws"
        predicted = np.stack([prediction.labels for prediction in found])
        return Trial(name, protocol, predicted, note, fraction)

    def validation_accuracy(self, encoder: Encoder | None, protocol: str, task: Task) -> float | None:
        """Of a probe that is fitted without the validation rows. It reads nothing of the test split."""
        part, truth = task.for_validation()
        if not len(truth):
            return None
        return float((self._predict(_name_of(encoder), protocol, part, 1, 0).labels == truth).mean())

    def _choose_k(self, name: str, task: Task) -> None:
        accuracies, k = validated_ks(_fair_to_control(name, task)), self.config.k
        if accuracies is None:
            notify(
                f"{self.split.train.name} has too few labels to choose k by, so it stays {k}.",
                kind="too few labels to choose k",
            )
        else:
            k = self.config.k_choices[accuracies.argmax()]
            notify(
                f"On {self.split.train.name}, k = {k} did best on validation data for {name}, "
                "and is kept for all.",
                kind="k was chosen on validation data",
            )
        self.config = self.config.model_copy(update={"k": k, "k_choices": ()})

    def task(self, encoder: Encoder | None, reads: str) -> Task:
        split, config = self.split, self.config
        bank, queries = read(encoder, split.train, reads), read(encoder, split.test, reads)
        if bank.shape[1:] != queries.shape[1:]:
            raise FewsightError(
                f"The training features have {bank.shape[1]} values and the test features "
                f"{queries.shape[1]}. Embed both with the same encoder."
            )
        task = Task(
            bank, self.labels, self.groups, queries, len(split.classes), config, self.seed, self.device
        )
        if (tuning := split.tuning_rows()).any():
            task = replace(task, tuned_on=tuning)
        if len(split.validation):
            validation = read(encoder, split.validation, reads), split.validation.codes(split.classes)
            task = replace(task, validation=validation)
        if config.crops and isinstance(encoder, NetworkEncoder):
            source = (encoder, split.train, reads, config.crop_area, self.seed)
            task = replace(task, cropped=lambda epoch: read_cropped(*source, epoch))
        return task

    def _predict(self, name: str, protocol: str, task: Task, fraction: float, draw: int) -> Prediction:
        if fraction < 1:
            rows = label_subset(self.labels, self.split.train.content_hashes, fraction, self.seed, draw)
            cropped = task.cropped
            if (np.bincount(self.labels) * fraction < 1 - 1e-9).any():
                notify(
                    f"At label fraction {fraction:g}, classes that would get no image keep one.",
                    kind="small classes kept one label at a low label fraction",
                )
            # A validation split holds further labels, which a few-label score must not lean on.
            task = replace(
                task,
                features=task.features[rows],
                labels=task.labels[rows],
                groups=task.groups[rows],
                validation=None,
                tuned_on=None,
                cropped=cropped and (lambda epoch: cropped(epoch)[rows]),
            )
        return PROTOCOLS[protocol].predict(_fair_to_control(name, task))

    def _shared_fields(self, trial: Trial) -> dict[str, Any]:
        return {
            "encoder": trial.encoder,
            "dataset": self.split.test.name,
            "protocol": trial.protocol,
            "metric": "accuracy",
            "n": len(self.truth),
            "label_fraction": trial.label_fraction,
        }

    def row(self, trial: Trial) -> ResultRow:
        correct = trial.predicted == self.truth
        interval = widen_for_draws(
            accuracy_interval(correct.mean(axis=0), self.test_groups), correct.mean(axis=1), (0, 1)
        )
        majority = np.unique(np.array(self.split.test.labels), return_counts=True)[1].max() / len(self.truth)
        draws = self.config.bootstrap
        deviation = (
            bootstrap_deviation(correct.mean(axis=0), self.test_groups, draws, self.seed) if draws else None
        )
        return ResultRow(
            **self._shared_fields(trial),
            **interval._asdict(),
            baseline=majority,
            note=trial.note,
            deviation=deviation,
        )

    def differences(self, trials: Sequence[Trial], references: Sequence[Trial]) -> list[Difference]:
        """Each trial minus each reference of the same protocol and label fraction."""
        return [
            self.difference(trial, reference)
            for trial in trials
            for reference in references
            if (trial.protocol, trial.label_fraction) == (reference.protocol, reference.label_fraction)
        ]

    def difference(self, trial: Trial, reference: Trial) -> Difference:
        ours, theirs = trial.predicted == self.truth, reference.predicted == self.truth
        interval, p = paired_difference(ours.mean(axis=0), theirs.mean(axis=0), self.test_groups)
        interval = widen_for_draws(interval, ours.mean(axis=1) - theirs.mean(axis=1), (-1, 1))
        # The test knows nothing of the spread between label draws.
        tested = p if len(ours) == 1 else None
        return Difference(
            **self._shared_fields(trial), **interval._asdict(), p=tested, reference=reference.encoder
        )

    def write_predictions(self, path: Path, trials: Sequence[Trial]) -> None:
        test, classes = self.split.test, self.split.classes
        rows = (
            (trial.encoder, trial.protocol, file, label, classes[code])
            for trial in trials
            for file, label, code in zip(test.paths, test.labels, trial.predicted[0], strict=True)
        )
        write_csv(path, ("encoder", "protocol", "path", "label", "predicted"), rows)


def _name_of(encoder: Encoder | None) -> str:
    return "features" if encoder is None else encoder.name


def _fair_to_control(name: str, task: Task) -> Task:
    """Centre pixels, and standardise the classical features, on the training rows.

    Cosines of all-positive values, or of values on unlike scales, would make a baseline look weaker
    than it is.
    """
    if name not in ("pixels", "classical"):
        return task

    def finished(features: np.ndarray) -> np.ndarray:
        if name == "classical":
            return with_reference_distances(task.features, task.labels, features)
        return features

    training = finished(task.features)
    mean = training.mean(axis=0)
    scale = training.std(axis=0) + 1e-8 if name == "classical" else 1

    def fair(features: np.ndarray) -> np.ndarray:
        return (finished(features) - mean) / scale

    validation = task.validation and (fair(task.validation[0]), task.validation[1])
    return replace(task, features=fair(task.features), queries=fair(task.queries), validation=validation)
