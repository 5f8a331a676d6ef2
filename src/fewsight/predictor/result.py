"""What ``predict`` and ``Predictor.predict`` return."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict, Field

from fewsight.core.results import Record, Result, Skipped
from fewsight.data.dataset import Dataset


class Prediction(Record):
    """One image's row: ``path``, the target's own columns, and ``unfamiliar``.

    For classes, the target's columns are ``label`` and its calibrated ``probability``. An ``unfamiliar``
    image is unlike anything seen in training, so the other columns cannot be trusted.
    """

    model_config = ConfigDict(extra="allow")

    path: str

    if TYPE_CHECKING:

        def __getattr__(self, column: str) -> Any: ...


class PredictResult(Result):
    """A prediction for each image that could be read."""

    predictions: list[Prediction]
    classes: list[str]
    skipped: list[Skipped]
    out: Path | None = None
    maps: list[Path] = Field(default_factory=list)
    """In a map, 0 is no tile, 1 is the first of ``classes``, and the code after the last is unfamiliar."""

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        columns: Mapping[str, Sequence[Any]],
        classes: Sequence[str],
        notices: list[str],
    ) -> Self:
        """Return the result whose ``columns`` have a value for each row of ``dataset``."""
        predictions = [
            Prediction(path=path, **{title: values[row] for title, values in columns.items()})
            for row, path in enumerate(dataset.paths)
        ]
        return cls(
            predictions=predictions, classes=list(classes), skipped=list(dataset.skipped), notices=notices
        )
