"""Whether the new model should replace its parent, by the scored images whose labels neither learned from."""

from collections.abc import Mapping, Sequence

import numpy as np

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import counted, examples
from fewsight.core.results import Difference
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import Seen
from fewsight.data.inventory import DataChanges
from fewsight.evaluation.recall import has_learned
from fewsight.evaluation.stored_models import NEW, SHARED, ModelAnswers, ModelScores, images_of, score_models
from fewsight.predictor.checking import answers_of, how_learned
from fewsight.reporting.tables import VERSUS, difference_unit, interval, shown, shown_difference
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.workflows.run.result import Replacing, SearchSize, Update
from fewsight.workflows.run.scoring import FinalScores
from fewsight.workflows.run.update.parent import Parent

_ADVICE: dict[Replacing, str] = {
    "replace": "Replace the earlier model with this one.",
    "keep": "Keep the earlier model.",
    "unclear": "This model is not shown to be better than the earlier one, or worse.",
}


def update_of(
    parent: Parent,
    sets: Mapping[str, ImageDataset],
    target: Target,
    scores: FinalScores,
    searched_with: SearchSize,
) -> Update:
    """Return what has changed since the parent, and the verdict on replacing it."""
    changes = None if parent.inventory is None else parent.inventory.changes_in(sets)
    renamed = {} if changes is None else changes.renamed_classes
    known = {name.casefold() for name in target.names}
    lost = [name for name in parent.result.classes if renamed.get(name, name).casefold() not in known]
    try:
        compared = _compared(parent, scores, renamed)
    except MachineFault:
        raise
    except FewsightError as error:
        compared = ModelScores(summary=str(error))
    verdict, sentences = _judged(compared, scores, changes)
    if lost:
        # None of its images is scored, so the comparison cannot show the loss.
        loss = f"This model no longer knows {examples([f'“{name}”' for name in lost])}."
        if verdict == "replace":
            verdict = "unclear"
            sentences[0] = "Replace the earlier model only if that is what you meant."
        sentences.insert(0, loss)
    return Update(
        parent=str(parent.folder.path),
        parent_fingerprint=parent.fingerprint,
        changes=changes,
        verdict=verdict,
        summary=" ".join(sentences),
        results=compared.results,
        differences=compared.differences,
        searched_with=searched_with,
    )


def _compared(parent: Parent, scores: FinalScores, renamed: Mapping[str, str]) -> ModelScores:
    if parent.predictor is None:
        raise FewsightError("The earlier run made no classifier.")
    if scores.scored is None:
        raise FewsightError("This model has no score.")
    held_out = scores.scored.predictions.held_out
    # An image of its pool may count: to have seen that can only favour the parent.
    rows = np.flatnonzero(how_learned(parent.predictor, scores.scored.images) < Seen.WITH_LABEL)
    if not len(rows):
        raise FewsightError("The earlier model learned the labels of all the images that are scored.")
    images = scores.scored.images.subset(rows)
    ours = ModelAnswers("chosen", held_out.target, held_out.scores[rows], None, held_out.is_cross_validated)
    theirs = answers_of(parent.predictor, parent.predictor.outputs(images).scores)
    return score_models([ours, _under_new_names(theirs, renamed)._replace(name="parent")], images)


def _under_new_names(answers: ModelAnswers, renamed: Mapping[str, str]) -> ModelAnswers:
    """Return the same answers, for classes that have since been renamed or merged."""
    if not renamed or not isinstance(answers.target, Classes):
        return answers
    names = np.array([renamed.get(name, name) for name in answers.target.names])
    distinct = np.array(list(dict.fromkeys(names.tolist())))
    scores = np.column_stack([answers.scores[:, names == name].max(axis=1) for name in distinct])
    return answers._replace(target=type(answers.target)(distinct.tolist()), scores=scores)


def _judged(
    compared: ModelScores, scores: FinalScores, changes: DataChanges | None
) -> tuple[Replacing, list[str]]:
    has_corrections = changes is not None and changes.relabelled > 0
    corrections = ["Only this one has learned the changed labels."] if has_corrections else []
    if not compared.differences:
        return "unclear", [
            "This model cannot be compared with the earlier one.",
            compared.summary,
            *corrections,
        ]
    metric = compared.differences[0].metric
    by_classes = {row.note: row for row in compared.differences if row.metric == metric}
    findings = scores.findings
    is_sound = not scores.confound.warning and has_learned(
        scores.rows[0], findings.balanced_accuracy, findings.recalls
    )
    verdict = verdict_of({note: row.direction for note, row in by_classes.items()})
    advice = _ADVICE[verdict]
    if verdict == "replace" and not is_sound:
        # A model that guesses also beats one that never gives the new class.
        verdict = "unclear"
        advice = "Do not replace the earlier model yet, as this one is not shown to have learned the images."
    evidence = _evidence(compared, list(by_classes.values()))
    return verdict, [advice, *evidence, *(corrections if verdict == "unclear" else [])]


def verdict_of(directions: Mapping[str, str]) -> Replacing:
    """Return the verdict from how the new model stands on all images (``""``), and on some classes."""
    if directions[""] != "unclear":
        return "replace" if directions[""] == "better" else "keep"
    if directions.get(SHARED) == "worse":
        return "keep"
    return "replace" if directions.get(NEW) == "better" else "unclear"


def _evidence(compared: ModelScores, differences: Sequence[Difference]) -> list[str]:
    values = {(row.encoder, row.note): shown(row, row.value) for row in reversed(compared.results)}
    sentences = []
    for row in differences:
        where = images_of(row) if row.note else f"{counted(row.n or 0, 'image')} whose labels are new to both"
        sentences.append(
            f"On {where}, it {VERSUS[row.direction]} the earlier one: {values['chosen', row.note]} against "
            f"{values['parent', row.note]}, or {shown_difference(row, row.value)}{difference_unit(row)} "
            f"({interval(row)})."
        )
    return sentences
