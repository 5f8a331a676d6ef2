"""Which class is the good one, where the task is to find anomalies."""

from collections.abc import Sequence
from dataclasses import replace

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import examples, in_a_series, notify
from fewsight.data.dataset import Dataset, SetT
from fewsight.data.findings import Findings
from fewsight.targets.anomalies import ANOMALY, NORMAL, Anomalies
from fewsight.targets.label_sets import EMPTY

_USUAL_NAMES = ("good", "normal", "ok")


def are_anomalies_sought(sets: Sequence[Dataset], findings: Sequence[Findings]) -> bool:
    """Tell whether the task is ``anomaly``: as asked, or because every training image is a good one."""
    task = findings[0].structure.task
    if task is not None or not findings[0].takes_patch_tasks:
        return task == Anomalies.kind
    first = sets[0]
    trained_on = {
        label
        for label, split in zip(first.label_keys(), first.splits, strict=True)
        if label and split in (None, "train")
    }
    if (
        not trained_on
        or not all(label.casefold() in _USUAL_NAMES for label in trained_on)
        or len(trained_on) > 1
    ):
        return False
    notify(
        f"Every training image is '{trained_on.pop()}', so the task is anomaly. --task names another.",
        kind="the task was inferred",
    )
    return True


def with_good_images(sets: Sequence[SetT], findings: Sequence[Findings]) -> list[SetT]:
    """Label the good images as ``NORMAL``. Every other label stays, as the name of a kind of defect."""
    classes = sorted({label for each in sets for label in each.label_keys() if label is not None})
    try:
        good = _good_classes(classes, findings[0]) if classes else []
    except FewsightError as error:
        if findings[0].needs_labels or findings[0].asked.normal:
            raise
        notify(f"The labels are not used. {error}", kind="labels not read")
        return [replace(each, labels=[None] * len(each), target_kind=Anomalies.kind) for each in sets]
    # Only the labels of the good class may now say so.
    spelt: dict[str | None, str | None] = {None: None, NORMAL: ANOMALY} | dict.fromkeys(good, NORMAL)
    for each in findings:
        each.unread_labels.clear()
    return [
        replace(
            each,
            labels=[spelt.get(label, label) for label in each.label_keys()],
            target_kind=Anomalies.kind,
            label_type="text",
        )
        for each in sets
    ]


def _good_classes(classes: Sequence[str], findings: Findings) -> list[str]:
    def named(names: Sequence[str]) -> list[str]:
        return [each for each in classes if each.casefold() in map(str.casefold, names)]

    for name in findings.asked.normal:
        if not named([name]):
            raise unknown_name("class in --normal", name, classes)
    if good := named(findings.structure.normal):
        return good
    good = named([*_USUAL_NAMES, *[EMPTY] * findings.has_label_sets])
    if not good and (len(classes) > 1 or not findings.needs_labels):
        raise FewsightError(
            f"None of the classes ({examples(classes, 8)}) is called {in_a_series(_USUAL_NAMES, 'or')}. Name "
            "the good one with --normal."
        )
    if len(good) != 1:
        notify("These are taken as the good images", kind="the good class inferred", examples=good or classes)
    return good or list(classes)
