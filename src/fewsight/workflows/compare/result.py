"""What ``compare`` returns and stores; the report is drawn from these alone."""

from pathlib import Path
from typing import Literal, TypeAlias

from fewsight.core.results import Record, ResultRow, ScoredResult, Skipped

RESULT_FILE, DETAIL_FILE = "results.json", "figures.json"

Verdict: TypeAlias = Literal["signal", "too few", "no signal", "untested"]


class EncoderFacts(Record):
    name: str
    features: int
    parameters: int | None = None
    pooling: str | None = None


class Choice(Record):
    """The encoder and probe with the highest AUC."""

    encoder: str
    probe: str
    results: list[ResultRow]
    """Its scores, corrected for its having been picked."""
    indistinguishable: list[str]
    """The other encoders that these data cannot tell apart from it."""
    behind: list[str]


class CompareResult(ScoredResult):
    dataset: str
    classes: dict[str, int]
    units: int
    """How many independent items there are, once groups and duplicates count as one."""
    scheme: str
    majority_rate: float
    permutations: dict[str, int]
    """For each probe."""
    p_floor: dict[str, float]
    """The smallest p that each tested probe's permutations can give."""
    verdict: Verdict
    chosen: Choice | None
    encoders: list[EncoderFacts]
    unavailable: list[Skipped]
    """Encoders that could not be used."""
    out: Path | None = None
    report: Path | None = None


class NullDistribution(Record):
    encoder: str
    probe: str
    observed: float
    shuffled: list[float]


class RocCurve(Record):
    encoder: str
    label: str
    false_positives: list[float]
    true_positives: list[float]


class LearningPoint(Record):
    images: float
    value: float
    low: float
    high: float


class LikelyLabelError(Record):
    """An image whose label the chosen probe, which had not seen it, found least likely."""

    path: str
    label: str
    predicted: str
    label_probability: float
    picture: str | None


class CompareDetail(Record):
    nulls: list[NullDistribution]
    roc: list[RocCurve]
    learning: list[LearningPoint]
    doubts: list[LikelyLabelError]
