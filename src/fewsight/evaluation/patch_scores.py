"""How a model of masks does on each class, and one of anomalies on each kind of defect."""

from collections.abc import Sequence

import numpy as np

from fewsight.core.messages import counted, examples
from fewsight.core.results import ResultRow, RowRecord
from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.recall import ClassRecall
from fewsight.reporting.tables import TextTable, interval, percent
from fewsight.stats.anomalies import DefectsFound, FalseAlarms
from fewsight.stats.intervals import accuracy_interval
from fewsight.stats.segmentation import ClassIoU
from fewsight.targets.anomalies import NORMAL, Anomalies
from fewsight.targets.masks import Masks

_WEAK = 0.5


class ClassOverlap(RowRecord):
    """One class's intersection over union, with its 95% interval."""

    encoder: str
    label: str
    share: float
    """Of the painted pixels. It is also the IoU of painting every pixel as this class."""
    images: int
    """How many of the masks have it."""
    iou: float
    low: float
    high: float


def class_overlaps(held_out: HeldOut, encoder: str) -> list[ClassOverlap]:
    """Return a row for each class that the scored masks have."""
    if not isinstance(held_out.target, Masks):
        return []
    totals = held_out.y.sum(axis=0)
    rows = []
    for index in np.flatnonzero(totals).tolist():
        iou, low, high = held_out.own_interval(ClassIoU(index))
        rows.append(
            ClassOverlap(
                encoder=encoder,
                label=held_out.target.names[index],
                share=totals[index] / totals.sum(),
                images=int(np.count_nonzero(held_out.y[:, index])),
                iou=iou,
                low=low,
                high=high,
            )
        )
    return rows


def overlap_table(rows: Sequence[ClassOverlap]) -> TextTable:
    """Return the classes, the weakest first."""
    has_several = len({row.encoder for row in rows}) > 1
    cells = [
        [
            *[row.encoder] * has_several,
            row.label,
            percent(row.iou),
            f"{percent(row.low)} to {percent(row.high)}",
            f"{100 * row.share:.3g}%",
            f"{row.images:,}",
        ]
        for row in sorted(rows, key=lambda row: row.iou)
    ]
    return TextTable(
        [*["model"] * has_several, "class", "IoU", "95% interval", "share of pixels", "masks"], cells
    )


def weak_overlaps(rows: Sequence[ClassOverlap]) -> list[str]:
    """Name the classes that a mean would hide."""
    ordered = sorted(rows, key=lambda row: row.iou)
    weak = [f"“{row.label}” ({percent(row.iou)})" for row in ordered if row.iou < _WEAK]
    if weak:
        return [f"Its IoU is under a half on {examples(weak, 4)}."]
    return [
        f"It does least well on “{row.label}”: an IoU of {percent(row.iou)} ({percent(row.low)} to "
        f"{percent(row.high)})."
        for row in ordered[:1]
    ]


def defects_found(held_out: HeldOut, labels: Sequence[str]) -> list[ClassRecall]:
    """Return the share that is flagged of each kind of defect, where there are several."""
    kinds = sorted(set(labels) - {NORMAL}) if isinstance(held_out.target, Anomalies) else []
    rows = []
    for kind in kinds if len(kinds) > 1 else []:
        here = np.array(labels) == kind
        recall, low, high = accuracy_interval(
            (held_out.scores[here, 0] > 1).astype(float), held_out.groups[here]
        )
        rows.append(ClassRecall(label=kind, n=int(here.sum()), recall=recall, low=low, high=high))
    return rows


def alarms_in_words(rows: Sequence[ResultRow]) -> list[str]:
    """Say what one model's threshold does to good images, and to defects."""
    sentences = []
    for row in rows:
        if row.value is None or row.n is None:
            continue
        flagged = f"{round(row.value * row.n):,} of"
        limits = f"{percent(row.value)}; 95% interval {interval(row)}"
        if row.metric == FalseAlarms.name:
            assert row.baseline is not None
            asked = f"{100 * row.baseline:g}%"
            sentences.append(
                f"It flags {flagged} {counted(row.n, 'good image')} ({limits}; {asked} was asked for)."
            )
            if (row.low or 0) > row.baseline:
                sentences.append("That is more than was asked for, so these differ from its training images.")
        elif row.metric == DefectsFound.name:
            sentences.append(f"It finds {flagged} {counted(row.n, 'defective image')} ({limits}).")
    return sentences
