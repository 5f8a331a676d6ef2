"""The first screen of the report, in plain words and from a stored result alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.command_line import command_line, next_folder
from fewsight.core.messages import counted, examples
from fewsight.core.results import ResultRow
from fewsight.evaluation.confounds import BY_FILES
from fewsight.evaluation.label_scores import label_sentences
from fewsight.evaluation.patch_scores import alarms_in_words, weak_overlaps
from fewsight.evaluation.recall import ClassRecall, are_uneven, has_learned, weak_recalls
from fewsight.reporting.tables import interval, metric_name, percent, shown
from fewsight.stats.regression import Coverage
from fewsight.targets.registry import TARGETS
from fewsight.workflows.run.recall_price import price_sentences
from fewsight.workflows.run.result import RunResult

_FEW_IMAGES = 50
_OTHER_SETS = {"labelled": "LABELLED_IMAGES", "test": "TEST_IMAGES"}
_LONGEST_NAME = 36
_LETTERS_IN_A_LIST = 60
_MOSTLY_WRONG = 0.5
_SIMPLE_METHODS = {
    "pixels": "comparing raw pixels",
    "untrained": "an untrained network",
    "file properties": "going by the files' sizes, formats and tags",
}
_HEADLINES = {
    "classification": "The model is right on {value} of {images}.",
    "ordinal": "On {images}, it agrees with your grades at a weighted kappa of {value}, where 1 is perfect.",
    "regression": "On {images}, the model is off by {value} on average.",
    "multilabel": "On {images}, the model's mean average precision is {value}.",
    "segmentation": "On {images}, its masks overlap yours by {value} (mean IoU).",
    "anomaly": "On {images}, a defect scores above a good image {value} of the time (AUROC).",
}
_STANDINGS = {
    "better": "The model does clearly better.",
    "unclear": "The model is not shown to do better.",
    "worse": "The model does worse.",
}


class PlainAnswer(NamedTuple):
    """A question that a reader has, and its answer."""

    question: str
    sentences: list[str]


class NextStep(NamedTuple):
    """A shell command, and what it is for."""

    purpose: str
    command: str


class FirstScreen(NamedTuple):
    """What is read before anything else, in this order."""

    warnings: list[str]
    headline: str
    answers: list[PlainAnswer]
    steps: list[NextStep]


def first_screen(result: RunResult, confusion: np.ndarray | None, folder: str) -> FirstScreen:
    """Return the first screen, whose commands call the run's folder ``folder``."""
    # The verdict is all there is without a score, and from release 0.1.0.
    headline = result.summary
    answers = []
    if result.strongest_baseline is not None and result.task in _HEADLINES:
        headline = _headline(result.results[0], result.scored_on, result.task)
        sentences = [_beside_baselines(result), _with_classes_alike(result), result.unscored]
        answers.append(PlainAnswer("Is that good?", [*sentences, result.group_summary]))
        if result.threshold:
            own = [row for row in result.results if row.encoder == result.results[0].encoder]
            answers.append(PlainAnswer("And at its threshold?", [*alarms_in_words(own), result.threshold]))
        else:
            answers.append(PlainAnswer("And by other measures?", [further_metrics(result.results)]))
        answers.append(PlainAnswer("And on a new batch?", [result.batch_summary]))
    if result.update is not None and headline != result.summary:
        answers.insert(0, PlainAnswer("Better than the last one?", [result.update.summary]))
    prices = price_sentences(result.min_recall, result.recalls, result.precisions)
    answers += [
        PlainAnswer("What does the threshold cost?", prices),
        PlainAnswer(
            "Where does it fail?",
            [
                *_failures(result, confusion),
                *label_sentences(result.label_scores),
                *weak_overlaps(result.class_ious),
            ],
        ),
    ]
    if TARGETS[result.task].reads_patches:
        answers.append(PlainAnswer("What else would help?", result.outlook))
    else:
        answers.append(PlainAnswer("Would more labels help?", [_more_labels(result), _doubts(result)]))
    answers = [PlainAnswer(question, list(filter(None, said))) for question, said in answers if any(said)]
    return FirstScreen(_warnings(result), headline, answers, _steps(result, folder))


def _warnings(result: RunResult) -> list[str]:
    """Return each reason not to trust the score."""
    warnings = []
    if result.caution and result.caution != BY_FILES:
        warnings.append(f"The score may be misleading. {result.caution}")
    elif result.caution:
        warnings.append(
            "The score may be misleading: the files' sizes, formats or camera tags alone predict the labels, "
            "and the model does not clearly do better. Take and save all images in the same way."
        )
    if result.method in _SIMPLE_METHODS and not TARGETS[result.task].reads_patches:
        warnings.append(
            f"Nothing that was tried did better than a simple method, {_SIMPLE_METHODS[result.method]}, so "
            "that is the model. Check that the labels do not just follow the lighting or the background."
        )
    elif result.strongest_baseline is not None and result.strongest_baseline.direction == "worse":
        warnings.append("A simple method does better than this model.")
    unmet = [price.label for price in result.min_recall if not price.has_threshold]
    if unmet:
        warnings.append(f"The recall that you asked for could not be had for {_listed(unmet)}.")
    if not result.results:
        return warnings
    own = result.results[0]
    is_headline = own.metric == TARGETS[result.task].metrics[0].name
    if (
        is_headline
        and own.baseline is not None
        and not has_learned(own, result.balanced_accuracy, result.recalls)
    ):
        warnings.append("Do not rely on this model: it is not shown to do better than a blind guess.")
    if own.n is not None and own.n < _FEW_IMAGES:
        warnings.append(f"The score is rough, as the {result.scored_on} are so few: {own.n}.")
    return warnings


def _headline(own: ResultRow, scored_on: str, task: str) -> str:
    score = _HEADLINES[task].format(value=shown(own, own.value), images=f"{own.n:,} {scored_on}")
    return f"{score} On new images like these, expect {interval(own)} (95% interval)."


def further_metrics(rows: Sequence[ResultRow]) -> str:
    """Give the stored predictor's scores, other than its headline, each beside its baseline."""
    sentences = []
    for row in rows[1:]:
        if (row.encoder, row.protocol) != (rows[0].encoder, rows[0].protocol) or row.value is None:
            continue
        limits = f"95% interval {interval(row)}; " if row.low is not None else ""
        if row.metric == Coverage.name:
            sentences.append(
                f"Its prediction intervals hold {percent(row.value)} of the true values ({limits}they aim at "
                "95%)."
            )
        else:
            sentences.append(
                f"Its {metric_name(row.metric)} is {shown(row, row.value)} ({limits}ignoring the images gets "
                f"{shown(row, row.baseline)})."
            )
    return " ".join(sentences)


def _beside_baselines(result: RunResult) -> str:
    rival = result.strongest_baseline
    assert rival is not None
    own = result.results[0]
    guess = TARGETS[result.task].metrics[0].baseline_is
    other = "other " if result.method in _SIMPLE_METHODS else ""
    return (
        f"{guess[0].upper()}{guess[1:]} gets {shown(own, own.baseline)}. The best {other}simple method, "
        f"{_SIMPLE_METHODS.get(rival.encoder, rival.encoder)}, gets {shown(own, rival.value)}. "
        f"{_STANDINGS[rival.direction]}"
    )


def _with_classes_alike(result: RunResult) -> str:
    row = result.balanced_accuracy
    if row is None or result.strongest_baseline is None or not are_uneven(result.recalls):
        return ""
    return (
        f"Your classes differ in size. If each counts alike (balanced accuracy), it gets "
        f"{percent(row.value)} ({interval(row)}), against "
        f"{percent(result.strongest_baseline.balanced_accuracy)} for that method and "
        f"{percent(row.baseline)} for a guess."
    )


def _failures(result: RunResult, confusion: np.ndarray | None) -> list[str]:
    """Name the classes that it misses, and those that it gives too freely."""
    if not result.recalls:
        return []
    if result.threshold:
        least = min(result.recalls, key=lambda row: row.recall)
        if least.recall == 1:
            return ["It missed no defect here."]
        return [f"It finds least of {_quoted(least.label)}: {least.recall * least.n:.0f} of {least.n}."]

    def missed(row: ClassRecall) -> str:
        return (
            f"{_quoted(row.label)}, where it finds {row.recall * row.n:.0f} of {row.n} "
            f"({row.low:.0%} to {row.high:.0%}){_taken_for(row.label, result.classes, confusion)}"
        )

    weak = weak_recalls(result.recalls)
    lowest = min(result.recalls, key=lambda row: (row.recall, -row.n))
    if weak:
        sentences = [f"It is weak on {missed(weak[0])}."]
        if weak[1:]:
            sentences.append(f"It is also weak on {_listed([row.label for row in weak[1:]])}.")
    elif lowest.recall < 1:
        sentences = [f"No class is shown to be weak. It does least well on {missed(lowest)}."]
    else:
        fewest = min(result.recalls, key=lambda row: row.low)
        sentences = [
            f"It made no mistake here. On new images it may still miss up to {1 - fewest.low:.0%} of a class."
        ]
    never = [row.label for row in result.precisions if row.precision is None]
    if never:
        sentences.append(f"It never answered {_listed(never)}.")
    overused = [row for row in result.precisions if row.high is not None and row.high < _MOSTLY_WRONG]
    if overused:
        names = [row.label for row in sorted(overused, key=lambda row: -row.n)]
        sentences.append(f"It is mostly wrong when it answers {_listed(names)}.")
    return sentences


def _taken_for(label: str, classes: list[str], confusion: np.ndarray | None) -> str:
    if label not in classes:
        return " as it had no example to learn from"
    if confusion is None:
        return ""
    place = classes.index(label)
    errors = np.where(np.arange(len(classes)) == place, 0, confusion[place])
    if not errors.any():
        return ""
    return f" and takes {errors.max()} for {_quoted(classes[errors.argmax()])}"


def _listed(labels: list[str]) -> str:
    """Name as many classes as fit in about a line, and count the rest."""
    quoted = list(map(_quoted, labels))
    ends = np.cumsum([len(name) + len(", ") for name in quoted])
    return examples(quoted, max(1, int((ends <= _LETTERS_IN_A_LIST).sum())))


def _quoted(label: str) -> str:
    """Quote a class's name, cut short so that no name can push the rest off the screen."""
    if len(label) > _LONGEST_NAME:
        label = f"{label[: _LONGEST_NAME // 2]}…{label[-(_LONGEST_NAME // 2 - 1) :]}"
    return f"“{label}”"


def _more_labels(result: RunResult) -> str:
    # Release 0.1.0 stored only the outlook.
    stored = [
        line.removeprefix("More labels: ") for line in result.outlook if line.startswith("More labels: ")
    ]
    answer = result.more_labels or next(iter(stored), "That was not measured.")
    return answer[0].upper() + answer[1:]


def _doubts(result: RunResult) -> str:
    if not result.doubtful_labels:
        return ""
    return f"First check the {counted(len(result.doubtful_labels), 'label')} that may be wrong, listed below."


def _steps(result: RunResult, folder: str) -> list[NextStep]:
    # The run's own command will not do here, as a page shortens the paths in it.
    again = {name: word for name, word in _OTHER_SETS.items() if f" --{name} " in result.command}
    again |= {"update": folder, "out": next_folder(Path(folder))}
    has_predictor = result.classes or result.results or any(row.scored_on for row in result.candidates)
    if not has_predictor:
        embed = command_line("embed", "IMAGES", {"encoder": folder, "out": "features.npz"})
        run = command_line("run", "IMAGES", {"labelled": _OTHER_SETS["labelled"], **again})
        return [NextStep("Turn images into features", embed), NextStep("Once you have labels", run)]
    predict = f"{command_line('predict', folder, {})} NEW_IMAGES --out predictions.csv"
    predict += {"segmentation": " --write-masks new-masks", "anomaly": " --heatmaps heatmaps"}.get(
        result.task, ""
    )
    steps = [NextStep("Use it on new images", predict)]
    can_export = result.method != "pixels" if result.can_export is None else result.can_export
    if can_export:
        export = command_line("export", folder, {"with_head": True, "out": f"{folder}-onnx"})
        steps.append(NextStep("Use it in other programs", export))
    return [*steps, NextStep("After labelling more", command_line("run", "IMAGES", again))]
