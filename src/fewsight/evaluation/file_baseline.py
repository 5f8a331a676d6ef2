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
from fewsight.evaluation.rows import Scored, paired_differences, result_rows, strongest
from fewsight.reporting.tables import metric_name, shown

if TYPE_CHECKING:
    # It imports PyTorch, which compare does without.
    from fewsight.evaluation.scorer import Scorer

CONFOUNDED = (
    "The size, format or camera tags of this model's training files predicted their labels, and it did not "
    "clearly do better. It may go by how an image was taken or saved, and not by what it shows."
)
"""The caution of a stored model that does not beat this baseline."""

_SUBJECTS = {"chosen": "the chosen model", "trained": "the trained encoder"}
_MOST_KINDS = 32
_FEWEST_OF_A_KIND = 2
_QUARTILES = (0.25, 0.5, 0.75)


class FileEncoder(Encoder):
    """Describes a file by its amounts, and by whether it is of each common kind.

    The ``detailed`` form adds common values and quartiles of the amounts, by which a linear head can single
    out an exact size or a middling one. With few images they are mostly noise, so both forms are tried.
    """

    kind = "files"
    name = "file properties"
    is_baseline = True

    def __init__(self, properties: np.ndarray, detailed: bool) -> None:
        """Suit the features to the ``properties`` of the training files. Labels play no part."""
        self._detailed = detailed
        self._varying = np.flatnonzero(np.ptp(properties, axis=0))
        self._kinds = [_common_values(column) for column in properties.T]
        self._quartiles = np.quantile(properties, _QUARTILES, axis=0).T
        self._shapes = _common_values(_aspect_ratios(properties))
        self.width = self._described(properties[:1]).shape[1]

    @classmethod
    def forms(cls, train: Dataset) -> list[Self]:
        """Return the encoders for these files: none if they are all alike, or if no head can read them."""
        properties = train.file_properties()
        if train.target.layer != "pooled" or not len(train) or not np.ptp(properties, axis=0).any():
            return []
        return [cls(properties, detailed) for detailed in (False, True)]

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        return self._described(dataset.file_properties())

    def _described(self, properties: np.ndarray) -> np.ndarray:
        aspect_ratios = _aspect_ratios(properties)[:, None]
        columns = [np.log(aspect_ratios)]
        details = [aspect_ratios == self._shapes]
        for place in self._varying:
            values = properties[:, place, None]
            if PROPERTIES[place] in AMOUNTS:
                columns.append(np.log(np.where(values > 0, values, 1)))
                details += [values == self._kinds[place], values > self._quartiles[place]]
            else:
                columns.append(values == self._kinds[place])
        return np.hstack(columns + details if self._detailed else columns, dtype=np.float32)


def _common_values(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_KINDS]
    return distinct[commonest[counts[commonest] >= _FEWEST_OF_A_KIND]]


def _aspect_ratios(properties: np.ndarray) -> np.ndarray:
    heights, widths = (properties[:, PROPERTIES.index(side)].clip(1) for side in ("height", "width"))
    return widths / heights


def warn_of_confound(subjects: Sequence[str], score: str) -> str:
    """Say that the ``subjects`` do not beat the baseline, which has this ``score``. Return the sentences."""
    subjects = [_SUBJECTS.get(name, name) for name in subjects]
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
    forms = FileEncoder.forms(scorer.split.train)
    if not forms or not findings:
        return FileCheck([], [], "")
    scored = [scorer.score(form, [scorer.target.head], [findings[0].label_fraction])[0] for form in forms]
    # To pick the form on the test set can only count against the findings.
    files = strongest(scored)
    by_finding = [paired_differences(finding, files) for finding in findings]
    row = result_rows(files)[0]
    unproven = [headline.encoder for headline, *_ in by_finding if headline.direction != "better"]
    warning = ""
    if unproven and row.beats_baseline:
        warning = warn_of_confound(unproven, f"{metric_name(row.metric)} {shown(row, row.value)}")
    return FileCheck([files], [difference for own in by_finding for difference in own], warning)
