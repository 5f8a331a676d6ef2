"""With ``--init``: whether the folder keeps the trained weights or goes back to its start.

The test set plays no part.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import group_keys
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.evaluation.held_out import HeldOut, choose, cross_validate, validate, weigh
from fewsight.evaluation.splitting import Split
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.reporting.tables import metric_name, shown
from fewsight.training.setup import FinishedTraining
from fewsight.workflows.pretrain.collecting import effective_rank

_IMAGES_FOR_A_RANK = 400
_LEAST_SHARE_OF_RANK = 0.5
_IN_THE_CHECKPOINT = "so the folder keeps the weights of --init. The trained ones are in its checkpoint."


class Kept(NamedTuple):
    """The encoder to store."""

    encoder: NetworkEncoder
    reason: str = ""
    """Why it is not the trained one. It completes "The stored encoder is the start, ..."."""


def better_of(
    starts: Sequence[NetworkEncoder],
    trained: NetworkEncoder,
    finished: FinishedTraining,
    split: Split[ImageDataset],
    seed: int,
) -> Kept:
    """Return the encoder to keep, by a head on the training labels and by any sign of collapse.

    The first of ``starts`` is ``--init`` as it was given. Another has the statistics of the new images.
    """
    collapse = _collapse(starts[0], trained, finished, split.pool)
    if not len(split.train):
        if collapse:
            return _after_collapse(starts[0], collapse)
        _notify_of_no_check("there are no labels, and the features have not collapsed")
        return Kept(trained)

    of_starts = [_validated(start, split, seed) for start in starts]
    best = choose(of_starts)
    before = of_starts[best]
    after = _validated(trained, split, seed)
    # These labels then flatter the trained weights, which makes a loss on them all the more telling.
    were_trained_on = finished.recipe.uses_labels and not len(split.validation)
    metric = before.metric
    change = (
        f"On {len(before)} {'' if were_trained_on else 'held-out '}training labels, "
        f"{metric_name(metric.name)} went from {shown(metric, before.value())} to "
        f"{shown(metric, after.value())} and the loss got"
    )
    if choose([after, before]) == 1:
        _notify_of_check(f"{change} worse, {_IN_THE_CHECKPOINT}")
        return Kept(starts[best], "which did better on the training labels")
    if collapse and (were_trained_on or not weigh(after, before).is_better):
        return _after_collapse(starts[best], collapse)
    if were_trained_on:
        _notify_of_no_check("every label was trained on")
    else:
        _notify_of_check(f"{change} better, so the folder keeps the trained weights.")
    return Kept(trained)


def _collapse(start: Encoder, trained: Encoder, finished: FinishedTraining, pool: ImageDataset) -> str:
    """Return how it shows that the training ended in collapse, or an empty text."""
    state = finished.state
    if any(sign in message for sign in state.streaks for message in state.collapses):
        return "Training ended in collapse"
    # Labels rightly draw the features into a few directions.
    if finished.recipe.uses_labels:
        return ""
    sample = pool.sample(_IMAGES_FOR_A_RANK)
    before, after = (effective_rank(each.unwhitened().features(sample)) for each in (start, trained))
    # Features that are all the same have a rank of 1.
    if after - 1 < _LEAST_SHARE_OF_RANK * (before - 1):
        return f"The features' effective rank collapsed from {before:.1f} to {after:.1f}"
    return ""


def _after_collapse(start: NetworkEncoder, collapse: str) -> Kept:
    _notify_of_check(f"{collapse}, {_IN_THE_CHECKPOINT}")
    return Kept(start, "because the training collapsed")


def _notify_of_check(outcome: str) -> None:
    notify(outcome, kind="the trained weights were checked against the start")


def _notify_of_no_check(why: str) -> None:
    notify(
        f"The trained weights are kept, though they cannot be shown to beat those of --init: {why}.",
        kind="the trained weights were not checked against the start",
    )


def _validated(encoder: Encoder, split: Split[ImageDataset], seed: int) -> HeldOut:
    """Return the target's head's predictions for the validation images, or else by cross-validation."""
    target = split.target

    def labelled_features(images: ImageDataset, groups: np.ndarray) -> LabelledFeatures:
        return LabelledFeatures(encoder.features(images, target.layer), images.y(target), groups)

    head = make_head(target.head)
    train = labelled_features(split.train, group_keys(split.train))
    if not len(split.validation):
        return cross_validate(head, train, target, seed)
    validation = labelled_features(split.validation, split.validation.group_ids())
    return validate(head.fit(train, target, seed), validation, target)
