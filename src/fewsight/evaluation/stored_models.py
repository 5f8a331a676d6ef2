"""Scores finished models as they are, and sets them side by side although they know different classes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from pydantic import Field

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Difference, ResultRow, ScoredResult
from fewsight.data.dataset import Dataset
from fewsight.data.names import unify_labels
from fewsight.data.splits import group_keys
from fewsight.evaluation.group_scores import group_scores
from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.label_faults import refuse_misspelt_classes
from fewsight.evaluation.label_scores import label_scores, label_sentences
from fewsight.evaluation.patch_scores import (
    ClassOverlap,
    alarms_in_words,
    class_overlaps,
    defects_found,
    weak_overlaps,
)
from fewsight.evaluation.recall import ClassRecall, are_uneven, balanced_accuracy, class_recalls, weak_classes
from fewsight.evaluation.rows import Scored, paired_differences, result_rows
from fewsight.reporting.tables import (
    VERSUS,
    TextTable,
    difference_unit,
    interval,
    metric_name,
    percent,
    shown,
    shown_difference,
)
from fewsight.stats.permutation import holm
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades

PROTOCOL = "classifier"
# What a row's note calls the images that it is of, where those are not all.
KNOWN = "known classes"
SHARED = "shared classes"
NEW = "new classes"
_NEVER = -1e6
"""The score of a name that a model does not know."""


class ModelAnswers(NamedTuple):
    """What one model says of labelled images that it did not learn from."""

    name: str
    target: Target
    scores: np.ndarray
    """[n, ...] after any threshold."""
    stored: ResultRow | None = None
    """Its score when it was made."""
    is_cross_validated: bool = False


class ModelRecall(ClassRecall):
    """One model's recall of one class."""

    encoder: str


class ModelScores(ScoredResult):
    """The scores of stored models. A row's ``note`` names its classes, unless it is of all images."""

    stored: list[ResultRow] = Field(default_factory=list)
    """Each model's score when it was made."""
    recalls: list[ModelRecall] = Field(default_factory=list)
    class_ious: list[ClassOverlap] = Field(default_factory=list)
    """For masks."""
    unknown_classes: dict[str, list[str]] = Field(default_factory=dict)
    """For each model, the classes of the images that it does not have."""


def score_models(models: Sequence[ModelAnswers], images: Dataset) -> ModelScores:
    """Return each model's scores on labelled ``images``, and each model minus every later one."""
    models, images = _spelt_alike(models, images)
    groups = group_keys(images)
    whole = [_scored(model, images, groups) for model in models]
    by_model = [[scored] for scored in whole]
    if len(models) == 1:
        is_known = _is_known(models[0], images)
        by_model[0] += _parts(whole[0], {KNOWN: is_known})
    differences = []
    for first, second in combinations(range(len(models)), 2):
        ours, theirs = (_is_known(models[index], images) for index in (first, second))
        masks = {SHARED: ours & theirs, NEW: ours ^ theirs}
        pair = [[whole[index], *_parts(whole[index], masks)] for index in (first, second)]
        for scored, reference in zip(*pair, strict=True):
            differences += [
                row.model_copy(update={"note": scored.note}) for row in paired_differences(scored, reference)
            ]
        if len(models) == 2:
            by_model = pair
    if len(models) > 2:
        differences = _adjusted(differences)
        by_model = [
            [scored, *_parts(scored, {KNOWN: _is_known(model, images)})]
            for model, scored in zip(models, whole, strict=True)
        ]

    scores = ModelScores(
        results=[row for parts in by_model for scored in parts for row in result_rows(scored)],
        differences=differences,
        stored=[each.stored.model_copy(update={"encoder": each.name}) for each in models if each.stored],
        recalls=[
            ModelRecall(encoder=scored.encoder, **row)
            for scored in whole
            for row in class_recalls(scored.held_out, images.labels, allow_for_folds=True)
            or defects_found(scored.held_out, images.labels)
        ],
        class_ious=[row for scored in whole for row in class_overlaps(scored.held_out, scored.encoder)],
        unknown_classes={each.name: sorted({*images.classes} - {*each.target.names}) for each in models},
        skipped=list(images.skipped),
        group_scores=[row for scored in whole for row in group_scores(scored, [], images).rows],
    )
    headlines = [row for row in differences if row.metric == differences[0].metric]
    paragraphs = [
        map(_of_pair, headlines),
        *(_of_one(model, scored, images, scores) for model, scored in zip(models, whole, strict=True)),
    ]
    return scores.model_copy(update={"summary": "\n".join(filter(None, map(" ".join, paragraphs)))})


def _spelt_alike(models: Sequence[ModelAnswers], images: Dataset) -> tuple[Sequence[ModelAnswers], Dataset]:
    """Give each class one spelling, and refuse labels that are not the models' at all."""
    for model in models:
        if model.target.kind != images.target_kind:
            raise FewsightError(
                f"{model.name} is a model for {model.target.kind}, and {images.name} has labels for "
                f"{images.target_kind}."
            )
    if images.target.reads_patches:
        return models, images
    if images.target_kind != Classes.kind:
        return [_restated(model, images) for model in models], images
    known = [name for model in models for name in model.target.names]
    spellings = list(dict.fromkeys([*known, *images.classes]))
    first: dict[str | None, str] = {}
    spelt = {
        name: first.setdefault(joined or name, name)
        for name, joined in zip(spellings, unify_labels(spellings), strict=True)
    }
    images = replace(images, labels=[spelt[label] for label in images.labels])
    models = [each._replace(target=Classes([spelt[name] for name in each.target.names])) for each in models]
    names = sorted({spelt[name] for name in known})
    refuse_misspelt_classes(names, images)
    if set(names).isdisjoint(images.classes):
        raise FewsightError(
            f"No label of {images.name} ({examples(images.classes)}) is a class of the model "
            f"({examples(names)}). If they are classes, spell them alike."
        )
    return models, images


def _restated(model: ModelAnswers, images: Dataset) -> ModelAnswers:
    """Return a model's answers in the grades or labels of the images, which every model is then judged on."""
    known, wanted = model.target.names, images.target.names
    spellings = {name.casefold(): name for name in wanted}
    known = [name if name in wanted else spellings.get(name.casefold(), name) for name in known]
    if known and not wanted:
        raise FewsightError(
            f"No image of {images.name} has any label, so there is none to find. Add some that do."
        )
    if known and set(known).isdisjoint(wanted):
        raise FewsightError(
            f"No label of {images.name} ({examples(wanted)}) is one of {model.name}'s "
            f"({examples(known)}). If they are the same, spell them alike."
        )
    if isinstance(model.target, Grades) and [name for name in wanted if name in known] != [
        name for name in known if name in wanted
    ]:
        raise FewsightError(f"{model.name} has the grades in another order: {', '.join(known)}.")
    if unknown := [name for name in wanted if name not in known]:
        notify(
            f"{model.name} did not learn these labels, which counts against it",
            kind="labels that a model does not know",
            examples=unknown,
        )
    if not known:
        return model
    columns = dict(zip(known, model.scores.T, strict=True))
    scores = np.column_stack([columns.get(name, np.full(len(images), _NEVER)) for name in wanted])
    # A mean over other labels is another figure.
    is_comparable = isinstance(model.target, Grades) or set(known) == set(wanted)
    return model._replace(target=images.target, scores=scores, stored=model.stored if is_comparable else None)


def _scored(model: ModelAnswers, images: Dataset, groups: np.ndarray) -> Scored:
    y = images.y(model.target)
    held_out = HeldOut(model.scores, y, groups, model.target, is_cross_validated=model.is_cross_validated)
    return Scored(model.name, PROTOCOL, images.name, held_out, baseline_y=images.y())


def _is_known(model: ModelAnswers, images: Dataset) -> np.ndarray:
    return model.target.is_known(images.y(model.target))


def _parts(scored: Scored, masks: dict[str, np.ndarray]) -> list[Scored]:
    """Return the predictions under each mask that selects some images, and not all."""
    assert scored.baseline_y is not None
    return [
        replace(scored, held_out=scored.held_out.subset(mask), baseline_y=scored.baseline_y[mask], note=note)
        for note, mask in masks.items()
        if mask.any() and not mask.all()
    ]


def _adjusted(differences: Sequence[Difference]) -> list[Difference]:
    """Correct the tests of each kind for the number of pairs."""
    rows = list(differences)
    for kind in {(row.note, row.metric) for row in rows}:
        places = [place for place, row in enumerate(rows) if (row.note, row.metric) == kind]
        for place, p in zip(places, holm(np.array([rows[place].p for place in places])), strict=True):
            rows[place] = rows[place].model_copy(update={"p_adjusted": float(p)})
    return rows


def _of_one(model: ModelAnswers, scored: Scored, images: Dataset, scores: ModelScores) -> list[str]:
    """Say how one model does, beside a guess and beside its stored score."""
    own = [row for row in scores.results if row.encoder == model.name]
    alarms = alarms_in_words(own)
    if alarms and own[0].metric != model.target.metrics[0].name:
        return [f"{model.name}:", *alarms]
    # A kappa is undefined where all the images have one grade.
    row = next((row for row in own if row.value is not None), own[0])
    metric = next(each for each in model.target.metrics_for(model.scores) if each.name == row.metric)
    guess = f"{metric.baseline_is} scores {shown(row, row.baseline)}"
    sentences = [
        f"{model.name} scores {metric_name(row.metric)} {shown(row, row.value)} on "
        f"{counted(len(images), 'image')} (95% interval {interval(row)}; {guess})."
    ]
    overlaps = [each for each in scores.class_ious if each.encoder == model.name]
    lacking = [
        name for name in model.target.names if overlaps and name not in {each.label for each in overlaps}
    ]
    if lacking:
        sentences.append(
            f"No mask has {examples([f'“{name}”' for name in lacking])}, which that mean leaves out."
        )
    elif model.stored is not None and model.stored.metric == row.metric:
        stored = f"{shown(row, model.stored.value)} ({interval(model.stored)})"
        sentences.append(f"That {VERSUS[_standing(row, model.stored)]} its stored score, {stored}.")
        if row.value == 1 and _standing(row, model.stored) == "better":
            sentences.append(
                "Every label is its own answer: check that they were not copied from predictions."
            )
    sentences += filter(None, [group_scores(scored, [], images).sentence])
    unknown = scores.unknown_classes[model.name]
    is_known = _is_known(model, images)
    if unknown and is_known.any():
        (known,) = _parts(scored, {KNOWN: is_known})
        on_known = result_rows(known)[0]
        sentences.append(
            f"It does not know {examples([f'“{name}”' for name in unknown])}, so "
            f"{counted(int((~is_known).sum()), 'image')} can only be wrong. On the others it scores "
            f"{shown(row, on_known.value)} ({interval(on_known)})."
        )
    recalls = [each for each in scores.recalls if each.encoder == model.name]
    balanced = balanced_accuracy(scored, images.labels)
    if balanced is not None and are_uneven(recalls):
        sentences.append(f"Its balanced accuracy is {percent(balanced.value)} ({interval(balanced)}).")
    sentences += [*alarms, *weak_overlaps(overlaps)]
    sentences += label_sentences(label_scores(scored.held_out))
    return [*sentences, *weak_classes([each for each in recalls if each.label not in unknown])]


def _standing(row: ResultRow, other: ResultRow) -> str:
    """Compare two scores on different images, by Newcombe's interval for their difference."""
    if row.value is None or row.low is None or row.high is None:
        return "unclear"
    if other.value is None or other.low is None or other.high is None:
        return "unclear"
    difference = row.value - other.value
    low = difference - np.hypot(row.value - row.low, other.high - other.value)
    high = difference + np.hypot(row.high - row.value, other.value - other.low)
    if low <= 0 <= high:
        return "unclear"
    return "better" if row.gain(difference) > 0 else "worse"


def images_of(row: ResultRow) -> str:
    """Name the images of a row that is of some classes only."""
    classes = "classes that only one of the two knows" if row.note == NEW else row.note
    return f"the {counted(row.n or 0, 'image')} of {classes}"


def _of_pair(row: Difference) -> str:
    """Say how two models stand to each other, with the one that leads first."""
    if row.value is not None and row.low is not None and row.high is not None and row.gain(row.value) < 0:
        turned = {"value": -row.value, "low": -row.high, "high": -row.low}
        row = row.model_copy(update={"encoder": row.reference, "reference": row.encoder, **turned})
    where = images_of(row) if row.note else f"the same {counted(row.n or 0, 'image')}"
    return (
        f"On {where}, {row.encoder} {VERSUS[row.direction]} {row.reference}: "
        f"{shown_difference(row, row.value)}{difference_unit(row)} ({interval(row)})."
    )


def recall_table(scores: ModelScores) -> TextTable:
    """Return each class with every model's recall of it."""
    models = list(scores.unknown_classes)
    lines: dict[str, list[str]] = {}
    for row in scores.recalls:
        found = f"{percent(row.recall)} ({percent(row.low)} to {percent(row.high)})"
        is_unknown = row.label in scores.unknown_classes[row.encoder]
        lines.setdefault(row.label, [row.label, f"{row.n:,}"]).append("not known" if is_unknown else found)
    return TextTable(["class", "images", *(f"recall of {name}" for name in models)], list(lines.values()))
