"""What ``predict`` and ``Predictor.predict`` return."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ConfigDict, Field

from fewsight.core.results import RowRecord
from fewsight.evaluation.stored_models import ModelScores
from fewsight.predictor.drift import Drift
from fewsight.targets.base import Target


class _Answer(RowRecord):
    model_config = ConfigDict(extra="allow")

    if TYPE_CHECKING:

        def __getattr__(self, column: str) -> Any: ...


class Prediction(_Answer):
    """One image's row: ``path``, the target's own columns, and ``unfamiliar``.

    For classes, the target's columns are ``label`` and its calibrated ``probability``. An ``unfamiliar``
    image is unlike anything seen in training, so the other columns cannot be trusted.
    """

    path: str


class GroupPrediction(_Answer):
    """One group's row, from the mean of its images' scores. It is ``unfamiliar`` if half of them are."""

    group: str


class ClassArea(RowRecord):
    """The area of one class on one map."""

    map: str
    label: str
    pixels: int
    mapped: float
    """The area of those pixels."""
    area: float | None = None
    low: float | None = None
    high: float | None = None
    """The area corrected for the map's errors, and its 95% interval. They need reference points."""
    unit: Literal["ha", "pixels"]
    n: int = 0
    """How many reference points were used, of all classes."""


class PredictResult(ModelScores):
    """A prediction for each image that could be read. There are scores only where there were labels."""

    main_table = "predictions"

    predictions: list[Prediction]
    classes: list[Any]
    """In the type in which the labels were given, as ``label`` is."""
    drift: Drift | None = None
    """``None`` for a batch that is too small to tell."""
    out: Path | None = None
    maps: list[Path] = Field(default_factory=list)
    """In a map of tiles, 0 is no tile, 1 is the first of ``classes``, and the last code is unfamiliar."""
    legend: dict[int, str] = Field(default_factory=dict)
    """What each value of the ``maps`` stands for."""
    areas: list[ClassArea] = Field(default_factory=list)
    masks: list[Path] = Field(default_factory=list)
    heatmaps: list[Path] = Field(default_factory=list)
    """As ``masks``, a file for each image, in their order."""

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Sequence[Any]],
        target: Target,
        scores: ModelScores,
        drift: Drift | None,
    ) -> Self:
        """Return the result whose rows have these ``columns``."""
        if "label" in columns:
            columns = {**columns, "label": target.as_given(columns["label"])}
        rows = zip(*columns.values(), strict=True)
        predictions = [dict(zip(columns, row, strict=True)) for row in rows]
        summary = scores.summary if drift is None else f"{scores.summary}\n{drift.summary}".strip()
        own = {
            "summary": summary,
            "predictions": predictions,
            "classes": target.as_given(target.names),
            "drift": drift,
        }
        return cls.model_validate(dict(scores) | own)


class PerGroupResult(PredictResult):
    """A prediction for each group."""

    predictions: list[GroupPrediction]  # type: ignore[assignment]
