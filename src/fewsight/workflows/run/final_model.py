"""Makes the winner a predictor: a head on every label, and a decision rule on held-out scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.csv_text import write_csv
from fewsight.core.messages import notify
from fewsight.core.outputs import write_bytes
from fewsight.core.run_folder import SINGLE_FOLDER
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import concatenate
from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.network import IMAGES_TO_WHITEN_ON
from fewsight.evaluation.held_out import HeldOut, held_out_for_calibration
from fewsight.heads.propagation import strays
from fewsight.nn.whitening import fit_whitening
from fewsight.predictor.decision import DecisionRule
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.storage import write_classifier
from fewsight.targets.min_recall import offsets_for
from fewsight.training.checkpoint import CHECKPOINT
from fewsight.training.loop import METRICS
from fewsight.training.setup import RECIPE
from fewsight.workflows.run.fitting import FittedEncoder, Validation, Validator
from fewsight.workflows.run.pool import STRAYS_FILE, named_strays

_LABELS_TO_CHECK = 1000
_ENOUGH_OF_A_FAVOURED_CLASS = 200


class CheckedLabels(NamedTuple):
    """Some of the labelled images, with a row of held-out predictions for each."""

    images: ImageDataset
    held_out: HeldOut


@dataclass(frozen=True)
class FinalModel:
    """What a run stores: the winner's encoder and, given labels, the predictor that is built on it."""

    fitted: FittedEncoder
    labelled: ImageDataset
    """The labelled images that its head, and every final probe, may learn from."""
    validation: ImageDataset
    """The images that it was chosen on, unless it was cross-validated."""
    predictor: Predictor | None = None
    note: str = ""
    """How its head was made."""
    checked: CheckedLabels | None = None
    """What its decision rule was fitted on."""
    uses_pool: bool = False
    strays: Sequence[str] = ()
    """The paths of the unlabelled images that fit no class, if they are enough to be named."""
    given_up: Sequence[int] = ()
    """The classes whose minimum recall could not be had."""
    single: Predictor | None = None
    """Beside a fusion: a plain probe on the one encoder that stands for it."""

    def save(self, folder: Path, tested_on: ImageDataset) -> None:
        """Write it, with the record of its training and the table of the images that it met."""
        encoder = self.fitted.encoder
        if self.predictor is None:
            encoder.save(folder)
        else:
            self.predictor.save(folder, self.labelled)
        if self.strays:
            write_csv(folder / STRAYS_FILE, ["path"], ([path] for path in self.strays))
        single = self.single
        if single is not None:
            parts = (single.head, single.rule, single.target, single.caution, single.encoder.precision)
            write_classifier(folder / SINGLE_FOLDER, *parts)
        met_by_head = ImageTable.of(
            {
                "unlabelled": self.fitted.unlabelled if self.uses_pool else None,
                "labelled": self.labelled,
                "validation": self.validation,
                "test": tested_on,
            },
            origin="head",
        )
        ImageTable.joined(encoder.image_table, met_by_head).save(folder)
        if self.fitted.training is not None:
            for name in (METRICS, RECIPE, CHECKPOINT):
                write_bytes(folder / name, (self.fitted.training.folder / name).read_bytes())


def fit_final_model(
    fitted: FittedEncoder, validation: Validation | None, validator: Validator, labelled: ImageDataset
) -> FinalModel:
    """Return the winner under the kind of head that validated best, fitted on all of ``labelled``."""
    model = _with_head(fitted, validation, validator, labelled)
    assert model.checked is not None
    _notify_of_loose_recalls(model.checked.held_out, validator.data.min_recall, model.given_up)
    encoder = fitted.encoder
    if not isinstance(encoder, FusedEncoder):
        return model
    single = _with_head(FittedEncoder(encoder.pooled_part(encoder.main)), None, validator, labelled).predictor
    assert single is not None
    caution = (
        f"Features are labelled by a plain probe on {single.encoder.name} alone. The fused model, and its "
        "score, need the images themselves."
    )
    return replace(model, single=replace(single, caution=caution))


def _with_head(
    fitted: FittedEncoder, validation: Validation | None, validator: Validator, labelled: ImageDataset
) -> FinalModel:
    data = validator.data
    target = data.target
    uses_pool = fitted.unlabelled is not None and (validation is None or validation.uses_pool)
    familiar = labelled
    stray_paths: list[str] = []
    given_up: list[int] = []
    if validation is not None and validation.head is not None:
        head = validation.head
        note = "the head it was trained with"
    elif fitted.head is not None and splits_0_1.in_force():
        # That release kept the probe that it had validated.
        assert validation is not None
        head = validator.fit_head(fitted, validator.sample(validation.labels))
        note = f"{head.kind} head"
    else:
        head, train, pool = validator.head_inputs(fitted, labelled, uses_pool)
        head = head.fit(train, target, validator.seed, unlabelled=pool)
        note = f"{head.kind} head, on {len(labelled)} labels"
        if fitted.head is None:
            enough = _rows_to_calibrate_on(train.y, data.min_recall)
            held_out = held_out_for_calibration(head, train, target, validator.seed, pool, enough)
            held_out = validator.scorable_part(held_out, labelled)
            checked = CheckedLabels(
                labelled.subset(np.flatnonzero(np.isin(train.groups, held_out.groups))), held_out
            )
        if pool is not None and fitted.unlabelled is not None:
            is_stray = strays(train, pool, fitted.encoder.blocks, len(target.names))
            stray_paths = named_strays(fitted.unlabelled, is_stray)
            learned_from = fitted.unlabelled.subset(np.flatnonzero(~is_stray))
            familiar = concatenate([labelled.with_bands(learned_from.bands), learned_from])
            note += f" and {len(learned_from)} unlabelled images"
        head = validator.behind_whitening(head, fitted)
    if fitted.head is not None:
        # The encoder has learned all the other labels, so only the validation images can calibrate it.
        assert validation is not None
        checked = CheckedLabels(data.validation, validation.held_out)
    rule = _decision_rule(checked.held_out, fitted, validator, familiar)
    if data.min_recall:
        offsets, given_up = offsets_for(checked.held_out.scores, checked.held_out.y, data.min_recall)
        rule = replace(rule, calibration={**rule.calibration, "offsets": offsets.tolist()})
    predictor = Predictor(fitted.encoder, head, rule, target)
    return FinalModel(
        fitted, labelled, data.validation, predictor, note, checked, uses_pool, stray_paths, given_up
    )


def _rows_to_calibrate_on(y: np.ndarray, min_recall: Mapping[int, float]) -> float:
    """Return how many held-out predictions to make. A threshold for a rare class takes more of them."""
    shares = [max(1, (y == index).sum()) / len(y) for index in min_recall]
    return max([_LABELS_TO_CHECK, *(_ENOUGH_OF_A_FAVOURED_CLASS / share for share in shares)])


def _notify_of_loose_recalls(
    held_out: HeldOut, min_recall: Mapping[int, float], given_up: Sequence[int]
) -> None:
    """Name the classes whose recall cannot be promised."""
    for index, recall in min_recall.items():
        name = held_out.target.names[index]
        groups = len(np.unique(held_out.groups[held_out.y == index]))
        if index in given_up:
            cause = "It cannot be had together with those named before it"
            notify(
                f"No threshold was set for a recall of {recall:.0%} on “{name}”. "
                f"{cause if groups else 'None of its images could be held out'}.",
                kind="a minimum recall was not met",
            )
        elif groups / (groups + 1) < recall:
            needed = np.ceil(recall / (1 - recall) - 1e-9)
            notify(
                f"The threshold for “{name}” rests on {groups} separate images or groups, which can promise "
                f"a recall of {groups / (groups + 1):.0%} at most. Label {needed:.0f} or more.",
                kind="too few labels to promise a minimum recall",
            )


def _decision_rule(
    held_out: HeldOut,
    fitted: FittedEncoder,
    validator: Validator,
    familiar: ImageDataset,
) -> DecisionRule:
    """Return the rule, with limits that suit new images although the encoder knows some ``familiar`` ones."""
    encoder = fitted.encoder
    features = encoder.features(familiar, validator.data.target.layer)
    groups = validator.data.group_keys(familiar)
    learned_from = encoder.image_table.learned_from
    is_new = ~np.isin(familiar.content_hashes, learned_from)
    inverse = encoder.inverse_whitening()
    pool = validator.data.pool
    whitened_on = pool.subset(np.flatnonzero(np.isin(pool.content_hashes, learned_from)))
    if inverse is None or validator.data.target.layer != "pooled" or not len(whitened_on):
        return DecisionRule.fit(held_out, features, groups, validator.seed, is_new)

    matrix, offset = inverse
    sample = whitened_on.sample(IMAGES_TO_WHITEN_ON)
    plain_sample = (encoder.features(sample) - offset) @ matrix.T
    plain_familiar = (features - offset) @ matrix.T

    def whitened_without(rows: np.ndarray) -> np.ndarray:
        others = plain_sample[~np.isin(sample.content_hashes, familiar.content_hashes[rows])]
        if len(others) < 2:
            return features
        weight, bias = (each.numpy() for each in fit_whitening(others, encoder.whitening_power).parameters())
        return plain_familiar @ weight.T + bias

    return DecisionRule.fit(held_out, features, groups, validator.seed, is_new, whitened_without)
