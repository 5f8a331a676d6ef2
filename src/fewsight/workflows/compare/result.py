"""What ``compare`` returns and stores. The report is drawn from these records alone."""

from pathlib import Path

from fewsight.core.results import Record, ResultRow, ScoredResult, Skipped
from fewsight.evaluation.ranking import Verdict

RESULT_FILE = "results.json"
DETAIL_FILE = "figures.json"


class EncoderFacts(Record):
    """What the report says about one of the encoders."""

    name: str
    features: int
    parameters: int | None = None
    pooling: str | None = None
    fit: str | None = None
    """How an image meets it: ``stretch`` or ``crop``."""
    size: tuple[int, int] | None = None
    """The height and width of its input."""

    @property
    def view(self) -> str:
        """What it sees of an image, in words, or nothing if that is not known."""
        if self.size is None:
            return ""
        part = "the centre of each image, cropped" if self.fit == "crop" else "each image whole, stretched"
        return f"{part} to {self.size[0]}×{self.size[1]} px"


class Choice(Record):
    """The encoder and probe with the highest AUC."""

    encoder: str
    probe: str
    results: list[ResultRow]
    """Its scores, corrected for its having been picked."""
    indistinguishable: list[str]
    """The other encoders that these data cannot tell apart from it."""
    behind: list[str]
    """The other encoders that are clearly worse."""


class CompareResult(ScoredResult):
    """The scores of every encoder under every probe, the winner, and whether it is more than luck."""

    dataset: str
    classes: dict[str, int]
    units: int
    """The number of independent groups. Duplicates share a group, and so do the images of one subject."""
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
    """The AUC of one encoder and probe with the real labels, and with each shuffle of them."""

    encoder: str
    probe: str
    observed: float
    shuffled: list[float]


class RocCurve(Record):
    """One class against the rest, from one encoder's held-out scores."""

    encoder: str
    label: str
    false_positives: list[float]
    true_positives: list[float]


class LearningPoint(Record):
    """The winner's balanced accuracy, with its interval, when it is trained on fewer images."""

    images: float
    """The mean size of the training folds."""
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
    """The numbers behind the report's figures."""

    nulls: list[NullDistribution]
    roc: list[RocCurve]
    learning: list[LearningPoint]
    doubts: list[LikelyLabelError]
