"""Setting a finding against what the files' properties, the batch or another column predict by themselves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fewsight.core.messages import notify
from fewsight.core.results import Difference
from fewsight.encoders.base import Encoder
from fewsight.evaluation.column_baseline import ColumnEncoder
from fewsight.evaluation.file_baseline import FileEncoder
from fewsight.evaluation.rows import Scored, paired_differences, result_rows, strongest
from fewsight.reporting.tables import metric_name, shown

if TYPE_CHECKING:
    # It imports PyTorch, which compare does without.
    from fewsight.evaluation.scorer import Scorer

BY_FILES = (
    "The size, format or camera tags of this model's training files predicted their labels, and it did not "
    "clearly do better. It may go by how an image was taken or saved, and not by what it shows."
)
"""The caution of a stored model that does not beat the files' properties."""

_SUBJECTS = {"chosen": "the chosen model", "trained": "the trained encoder"}


class Confound(NamedTuple):
    """What to say of a finding that does not beat such a baseline. Both are empty if it does."""

    warning: str = ""
    caution: str | None = None
    """What the stored model repeats whenever it is used."""


def warn_of_confound(baseline: str, subjects: Sequence[str], score: str) -> Confound:
    """Say that the ``subjects`` do not beat the baseline of this name, which has this ``score``."""
    subjects = [_SUBJECTS.get(name, name) for name in subjects]
    no_better = f"{' and '.join(subjects)} {'does' if len(subjects) == 1 else 'do'} not clearly do better"
    if baseline == FileEncoder.name:
        warning = (
            f"The files' size, format or camera tags alone predict the labels ({score}), and {no_better}. So "
            "the scores may rest on how the images were taken or saved, and not on what they show. Take and "
            "save the images of every label in the same way."
        )
        notify(warning, kind="the files' properties alone predict the labels")
        return Confound(warning, BY_FILES)
    warning = (
        f"The labels are confounded with {baseline}: it alone predicts them ({score}), and {no_better}. So "
        "this is no finding about what the images show. Add images so that each of its values has every "
        "label or, if it only restates the label, remove it."
    )
    notify(warning, kind="a batch or column alone predicts the labels")
    caution = (
        f"In this model's training data, {baseline} alone predicted the labels, and the model did not "
        "clearly do better. It may go by the traces of that in an image, and not by what the image shows."
    )
    return Confound(warning, caution)


class ConfoundCheck(NamedTuple):
    """How some findings on a test set stand to these baselines. All is empty where there are none."""

    scored: list[Scored]
    """The baselines' own predictions."""
    differences: list[Difference]
    confound: Confound = Confound()
    """Of the first baseline that does better than chance, and that a finding does not beat."""


def check_confounds(scorer: "Scorer", *findings: Scored) -> ConfoundCheck:
    """Score the baselines on the scorer's split, and set them against ``findings`` at one label fraction."""
    if not findings:
        return ConfoundCheck([], [])
    train = scorer.split.train
    families: list[Sequence[Encoder]] = [[column] for column in ColumnEncoder.suspects(train)]
    families.append(FileEncoder.forms(train))
    baselines = []
    differences = []
    confound = Confound()
    for forms in filter(None, families):
        scored = [scorer.score(form, [scorer.target.head], [findings[0].label_fraction])[0] for form in forms]
        # To pick the form on the test set can only count against the findings.
        baseline = strongest(scored)
        by_finding = [paired_differences(finding, baseline) for finding in findings]
        row = result_rows(baseline)[0]
        # The training labels have shown already that a column is more than luck.
        is_ahead = row.gain((row.value or 0) - (row.baseline or 0)) > 0
        predicts = row.beats_baseline or (is_ahead and isinstance(forms[0], ColumnEncoder))
        unproven = [headline.encoder for headline, *_ in by_finding if headline.direction != "better"]
        if unproven and predicts and not confound.warning:
            score = f"{metric_name(row.metric)} {shown(row, row.value)}"
            confound = warn_of_confound(baseline.encoder, unproven, score)
        baselines.append(baseline)
        differences += [difference for own in by_finding for difference in own]
    return ConfoundCheck(baselines, differences, confound)
