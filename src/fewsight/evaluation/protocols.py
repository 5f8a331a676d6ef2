"""The protocols that score features on a split. None of them is given a test label."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fewsight.core.devices import on_device_or_cpu
from fewsight.core.messages import notify
from fewsight.data.splits import hold_out
from fewsight.evaluation.settings import ProbeConfig
from fewsight.heads.knn import knn_scores
from fewsight.heads.linear import choose_penalty, fit_linear
from fewsight.heads.old_attentive import attentive_logits
from fewsight.heads.sgd_linear import sgd_linear_logits


@dataclass(frozen=True)
class Task:
    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    queries: np.ndarray
    classes: int
    config: ProbeConfig
    seed: int
    device: torch.device
    validation: tuple[np.ndarray, np.ndarray] | None = None
    """The data's own validation features and labels. Without them, a fifth of the training rows serves."""
    cropped: Callable[[int], np.ndarray] | None = None
    """The training features of an epoch's fresh crops."""

    tuned_on: np.ndarray | None = None
    """[n] bool: the training rows that serve for validation, where a benchmark names them."""

    def for_validation(self) -> tuple["Task", np.ndarray]:
        """This task with validation rows as its queries, and their labels. There may be none."""
        if self.validation is not None:
            return replace(self, queries=self.validation[0], validation=None), self.validation[1]
        held = hold_out(self.labels, self.groups, 0.2, self.seed) if self.tuned_on is None else self.tuned_on
        cropped = self.cropped
        kept = {"features": self.features[~held], "labels": self.labels[~held], "groups": self.groups[~held]}
        cropped_kept = cropped and (lambda epoch: cropped(epoch)[~held])
        part = replace(self, queries=self.features[held], cropped=cropped_kept, tuned_on=None, **kept)
        return part, self.labels[held]


class Prediction(NamedTuple):
    labels: np.ndarray
    note: str


def knn(task: Task) -> Prediction:
    k = min(task.config.k, len(task.labels))
    if k < task.config.k:
        notify(
            f"kNN uses k = {k} in place of {task.config.k}, as only {k} labelled images can vote.",
            kind="kNN used fewer neighbours than asked for",
        )
    scores = knn_scores(task.features, task.labels, task.queries, task.classes, k, task.config.temperature)
    return Prediction(scores.argmax(axis=1), f"k = {k}")


def knn_by_k(task: Task) -> np.ndarray:
    """[choices, q] the predicted class for each of ``probe.k_choices``."""
    config = task.config
    return np.stack(
        [
            knn_scores(task.features, task.labels, task.queries, task.classes, k, config.temperature).argmax(
                1
            )
            for k in config.k_choices
        ]
    )


def validated_ks(task: Task) -> np.ndarray | None:
    """[choices] the validation accuracy of each k, if anything can be held out."""
    part, truth = task.for_validation()
    return (knn_by_k(part) == truth).mean(axis=1) if len(truth) else None


def linear(task: Task) -> Prediction:
    penalty = None
    if task.validation is not None or task.tuned_on is not None:
        part, truth = task.for_validation()
        penalty = choose_penalty(part.features, part.labels, task.classes, part.queries, truth)
    model = fit_linear(task.features, task.labels, task.classes, task.groups, task.seed, penalty)
    return Prediction(model.logits(task.queries).argmax(axis=1), f"penalty {model.penalty:.2g}")


def linear_sgd(task: Task) -> Prediction:
    return _at_best_rate(task, sgd_linear_logits, task.config.sgd_rates, task.config.sgd_epochs)


def attentive(task: Task) -> Prediction:
    probe = partial(attentive_logits, heads=task.config.attentive_heads)
    return _at_best_rate(task, probe, task.config.attentive_rates, task.config.attentive_epochs)


def _at_best_rate(
    task: Task, probe: Callable[..., np.ndarray], rates: tuple[float, ...], epochs: int
) -> Prediction:
    """Choose the rate on validation rows, train on all training rows, and predict at the last epoch."""

    def predict(part: Task, tried: tuple[float, ...]) -> np.ndarray:
        settings = (task.classes, tried, epochs, task.config.batch_size, task.seed)
        features_at = part.cropped or (lambda _: part.features)
        fit = partial(probe, features_at, part.labels, part.queries, *settings)
        return on_device_or_cpu(fit, task.device, "the probe").argmax(axis=-1)

    rate, note = rates[len(rates) // 2], ""
    if len(rates) > 1:
        part, truth = task.for_validation()
        if len(truth):
            accuracies = (predict(part, rates) == truth).mean(axis=1)
            tied = np.flatnonzero(accuracies == accuracies.max())
            rate = rates[tied[len(tied) // 2]]
            note = ", at the edge of those tried" if rate in (min(rates), max(rates)) else ""
        else:
            note = ", untuned: too few images"
    return Prediction(predict(task, (rate,))[0], f"rate {rate:g}{note}")


class Protocol(NamedTuple):
    predict: Callable[[Task], Prediction]
    reads: str
    """``pooled``, ``last4`` (the last four blocks' pooled features) or ``tokens``."""
    takes_crops: bool = False


PROTOCOLS = {
    "knn": Protocol(knn, "pooled"),
    "linear": Protocol(linear, "pooled"),
    "linear-sgd": Protocol(linear_sgd, "pooled", takes_crops=True),
    "linear-last4": Protocol(linear_sgd, "last4", takes_crops=True),
    "attentive": Protocol(attentive, "tokens", takes_crops=True),
}
