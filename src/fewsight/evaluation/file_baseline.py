"""The baseline that never looks at a picture: a head on the files' sizes, formats and camera tags.

Where classes were photographed or saved in different ways, an encoder can tell them apart by the traces of
that. So a finding has to beat this baseline wherever it does better than chance.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fewsight.core.messages import notify
from fewsight.core.results import Difference
from fewsight.data.dataset import Dataset
from fewsight.data.file_properties import AMOUNTS, PROPERTIES
from fewsight.encoders.base import Encoder
from fewsight.evaluation.rows import Scored, paired_differences, result_rows
from fewsight.reporting.tables import metric_name, shown

if TYPE_CHECKING:
    # It imports PyTorch, which compare does without.
    from fewsight.evaluation.scorer import Scorer

_MOST_KINDS = 32
_FEWEST_OF_A_KIND = 2
_QUARTILES = (0.25, 0.5, 0.75)


class FileEncoder(Encoder):
    """Describes a file by whether it has each common value of a property, and by its amounts."""

    kind = "files"
    name = "file properties"
    is_baseline = True

    def __init__(self, properties: np.ndarray) -> None:
        """Suit the features to the ``properties`` of the training files. Labels play no part."""
        self._varying = np.flatnonzero(np.ptp(properties, axis=0))
        self._kinds = [_common_values(column) for column in properties.T]
        self._quartiles = np.quantile(properties, _QUARTILES, axis=0).T
        self._shapes = _common_values(_aspect_ratios(properties))
        self.width = self._described(properties[:1]).shape[1]

    @classmethod
    def of(cls, train: Dataset) -> Self | None:
        """Return the encoder for these files, unless they are all alike or no head can read it."""
        properties = train.file_properties()
        if train.target.layer != "pooled" or not len(train) or not np.ptp(properties, axis=0).any():
            return None
        return cls(properties)

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        return self._described(dataset.file_properties())

    def _described(self, properties: np.ndarray) -> np.ndarray:
        aspect_ratios = _aspect_ratios(properties)[:, None]
        columns = [np.log(aspect_ratios), aspect_ratios == self._shapes]
        for place in self._varying:
            values = properties[:, place, None]
            columns.append(values == self._kinds[place])
            if PROPERTIES[place] in AMOUNTS:
                # With the steps, a linear head can single out a class that lies in the middle.
                columns += [np.log(np.where(values > 0, values, 1)), values > self._quartiles[place]]
        return np.hstack(columns, dtype=np.float32)


def _common_values(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_KINDS]
    return distinct[commonest[counts[commonest] >= _FEWEST_OF_A_KIND]]


def _aspect_ratios(properties: np.ndarray) -> np.ndarray:
    heights, widths = (properties[:, PROPERTIES.index(side)].clip(1) for side in ("height", "width"))
    return widths / heights


def warn_of_confound(subjects: Sequence[str], score: str) -> str:
    """Say that the ``subjects`` do not beat the baseline, which has this ``score``. Return the sentences."""
    warning = (
        f"The files' size, format or camera tags alone predict the labels ({score}), and "
        f"{' and '.join(subjects)} {'does' if len(subjects) == 1 else 'do'} not clearly do better. So the "
        "scores may rest on how the images were taken or saved, and not on what they show. Take and save "
        "the images of every label in the same way."
    )
    notify(warning, kind="the files' properties alone predict the labels")
    return warning


class FileCheck(NamedTuple):
    """How some findings on a test set stand to the baseline. All is empty where the files are alike."""

    scored: list[Scored]
    """The baseline's own predictions."""
    differences: list[Difference]
    warning: str
    """Set if the baseline does better than chance, and a finding does not beat it."""


def check_files(scorer: "Scorer", *findings: Scored) -> FileCheck:
    """Score the baseline on the scorer's split, and set it against ``findings`` at one label fraction."""
    encoder = FileEncoder.of(scorer.split.train)
    if encoder is None or not findings:
        return FileCheck([], [], "")
    (files,) = scorer.score(encoder, [scorer.target.head], [findings[0].label_fraction])
    by_finding = [paired_differences(finding, files) for finding in findings]
    row = result_rows(files)[0]
    unproven = [headline.encoder for headline, *_ in by_finding if headline.direction != "better"]
    warning = ""
    if unproven and row.beats_baseline:
        warning = warn_of_confound(unproven, f"{metric_name(row.metric)} {shown(row, row.value)}")
    return FileCheck([files], [difference for own in by_finding for difference in own], warning)
