"""How the labels of a data set are spread, as bars for the terminal and for the page."""

from collections import Counter

import numpy as np

from fewsight.core.messages import counted, examples
from fewsight.core.results import RowRecord
from fewsight.data.dataset import Dataset
from fewsight.reporting.tables import number
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.grades import Grades
from fewsight.targets.label_sets import EMPTY, parse_label_set
from fewsight.targets.masks import Masks
from fewsight.targets.multilabel import Multilabel
from fewsight.targets.numbers import Numbers

_BINS = 10
_LONGEST_BAR = 24


class Bar(RowRecord):
    """A class, a grade, a label or a range of numbers, and how many images have it."""

    label: str
    images: int


def distribution(data: Dataset) -> list[Bar]:
    """Return the bars, in the order in which they are drawn."""
    if isinstance(data.target, Masks):
        images = np.count_nonzero(data.y(), axis=0).tolist()
        return [Bar(label=name, images=count) for name, count in zip(data.target.names, images, strict=True)]
    labels = [label for label in data.labels if isinstance(label, str)]
    if not labels:
        return []
    if data.target_kind == Numbers.kind:
        return _histogram(data.target.encode(labels))
    counts = Counter(labels)
    names = sorted(counts) if data.target_kind == Anomalies.kind else list(data.target.names)
    if data.target_kind == Multilabel.kind:
        counts = Counter(name for label in labels for name in parse_label_set(label).present)
        counts[EMPTY] = labels.count(EMPTY)
        names = [
            name for name, count in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])) if count
        ]
    return [Bar(label=name, images=counts[name]) for name in names]


def _histogram(values: np.ndarray) -> list[Bar]:
    if not np.ptp(values):
        return [Bar(label=f"{values[0]:g}", images=len(values))]
    are_whole = bool((values == values.round()).all())
    least_width = max(np.ptp(values) / _BINS, are_whole)
    widths = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(least_width))
    width = widths[widths >= least_width][0]
    places = np.floor(values / width + 1e-9).astype(np.int64)
    return [
        Bar(label=f"{place * width:.10g} to under {(place + 1) * width:.10g}", images=count)
        for place, count in enumerate(np.bincount(places - places.min()).tolist(), places.min())
    ]


def drawn(bars: list[Bar]) -> list[str]:
    """Return each bar as a row of blocks."""
    longest = max((bar.images for bar in bars), default=1)
    return ["█" * -(-_LONGEST_BAR * bar.images // longest) for bar in bars]


def in_words(data: Dataset) -> str:
    """Say what the labels are, for a data set that has some."""
    labelled = data.labelled()
    target = labelled.target
    if isinstance(target, Numbers):
        least, median, most = np.quantile(labelled.y(), [0, 0.5, 1])
        return f"Numbers from {least:g} to {most:g}, median {number(median)}"
    if isinstance(target, Multilabel):
        y = labelled.y()
        unknown = f", and {np.isnan(y).mean():.1%} of them unknown" if np.isnan(y).any() else ""
        return f"{counted(y.shape[1], 'label')}, {(y == 1).sum() / len(y):.1f} an image{unknown}"
    if isinstance(target, Masks):
        pixels = labelled.y().sum(axis=0)
        shares = [
            f"{name} {100 * count / pixels.sum():.3g}%"
            for name, count in zip(target.names, pixels, strict=True)
        ]
        return f"{counted(len(labelled), 'mask')}, whose painted pixels are {examples(shares, 12)}"
    if isinstance(target, Anomalies):
        defects = int(labelled.y().sum())
        return f"{len(labelled) - defects:,} good and {defects:,} defective"
    if not target.labels_are_names:
        return f"{len(labelled):,} labelled for {target.kind}"
    counts = sorted(Counter(labelled.labels).values())
    balance = f"{counts[0]:,}" if counts[0] == counts[-1] else f"{counts[0]:,} to {counts[-1]:,}"
    nouns = ("grade", "grades") if isinstance(target, Grades) else ("class", "classes")
    return f"{counted(len(counts), *nouns)} of {balance}"
