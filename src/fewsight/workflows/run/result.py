"""What ``run`` returns and stores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import Field

from fewsight.core.results import Difference, Record, ResultRow, RowRecord, ShownAs, write_rows
from fewsight.data.inventory import DataChanges
from fewsight.evaluation.label_scores import LabelScore
from fewsight.evaluation.patch_scores import ClassOverlap
from fewsight.evaluation.recall import ClassPrecision, ClassRecall
from fewsight.reporting.tables import TextTable, compact, metric_name, shown
from fewsight.targets.classes import Classes
from fewsight.workflows.pretrain.result import TrainingResult

TEST_IMAGES = "test images"
CROSS_VALIDATED_IMAGES = "cross-validated images"


class CandidateRow(RowRecord):
    """One candidate that was tried, with its score on held-out training labels."""

    name: str
    kind: str
    """``fused``, ``detailed``, ``frozen``, ``companion``, ``fine-tuned``, ``adapted``, ``distilled``,
    ``supervised``, ``self-supervised``, ``self-trained``, ``inherited``, or the baselines ``untrained`` and
    ``pixels``."""
    outcome: str
    scored_on: str = ""
    """Which held-out labels ``value`` comes from. They are never the test set."""
    value: float | None = None
    low: float | None = None
    high: float | None = None
    baseline: float | None = None
    parameters: int
    size: int
    """The side of its input in pixels, or the largest if it has several."""
    images_per_second: float
    """Embedding on this machine: as timed in screening, or else estimated from its FLOPs in float32."""
    seconds: float
    outside_weights: list[str]
    metric: str = "accuracy"
    higher_is_better: bool = True
    shown_as: ShownAs = "percent"


class BaselineToBeat(Record):
    """The baseline that scores best on the images that the stored predictor was scored on."""

    encoder: str
    value: float
    balanced_accuracy: float | None = None
    direction: str
    """How the stored predictor stands to it: ``better``, ``worse`` or ``unclear``."""


class DoubtfulLabel(RowRecord):
    """A labelled image that a model which never saw it confidently gives another class."""

    path: str
    label: str
    predicted: str
    probability: float
    """Of ``predicted``, calibrated."""


class RecallPrice(RowRecord):
    """What ``--min-recall`` did for one class on the scored images, and what that cost."""

    label: str
    wanted: float
    has_threshold: bool
    """False where it was given up for the sake of another class."""
    recall_without: float | None = None
    """Without any threshold, as are the next two. ``recalls`` and ``precisions`` have the figures with it."""
    precision_without: float | None = None
    accuracy_without: float


class SearchSize(Record):
    """How many training images there were when an encoder was chosen."""

    labels: int
    images: int


Replacing: TypeAlias = Literal["replace", "keep", "unclear"]


class Update(Record):
    """How a model stands to the one that it was made from."""

    parent: str
    """That model's folder, as it was named."""
    parent_fingerprint: str
    """The start of the SHA-256 of its ``result.json``."""
    changes: DataChanges | None
    """``None`` after a run of release 0.1.0, which did not list its data."""
    verdict: Replacing
    summary: str
    results: list[ResultRow]
    """Of ``chosen`` and ``parent``, on the scored images whose labels neither learned from."""
    differences: list[Difference]
    searched_with: SearchSize


class RunResult(TrainingResult):
    """The result of ``run``.

    ``steps``, ``images`` and ``seconds`` are those of the winner's last training, and 0 for a frozen one.
    """

    winner: str
    task: str = Classes.kind
    update: Update | None = None
    precision: str = "fp32"
    """The arithmetic that the model was fitted and tested in."""
    reason: str
    candidates: list[CandidateRow]
    outside_weights: list[str]
    """The pretrained models that the winner is, started from or was taught by."""
    outlook: list[str]
    """What more labels or time would be likely to bring."""
    cross_validation: list[ResultRow]
    """For few labels: the statistics of ``compare``, on the training labels."""
    cross_validation_summary: str
    scored_on: str = TEST_IMAGES
    """What ``results`` and the figures of each class come from. It follows a number: "60 test images"."""
    strongest_baseline: BaselineToBeat | None = None
    recalls: list[ClassRecall] = Field(default_factory=list)
    """Of the stored classifier, for each class of the test set."""
    precisions: list[ClassPrecision] = Field(default_factory=list)
    """The same, also for any other class that it predicted."""
    balanced_accuracy: ResultRow | None = None
    label_scores: list[LabelScore] = Field(default_factory=list)
    """For each of an image's several labels."""
    class_ious: list[ClassOverlap] = Field(default_factory=list)
    """For each class of the scored masks."""
    threshold: str = ""
    """For anomalies: what the threshold promises, in words."""
    min_recall: list[RecallPrice] = Field(default_factory=list)
    single_encoder: str = ""
    """Of a fused model: the part that ``embed``, ``export`` and ``--init`` take."""
    more_labels: str = ""
    """Whether more labels would help, in plain words."""
    doubtful_labels: list[DoubtfulLabel] = Field(default_factory=list)
    """The most doubtful comes first."""
    checked_labels: int = 0
    """How many labels were searched for doubtful ones."""
    can_export: bool | None = None
    """Whether ``export --with-head`` takes the stored predictor. Release 0.1.0 did not record it."""
    caution: str | None = None
    """What the test showed that ``predict`` repeats. The model's own files never depend on the test set."""
    unscored: str = ""
    """Names any part of the predictor that could not be scored, and any scored images that a model chose."""
    group_summary: str = ""
    batch_summary: str = ""
    """``group_scores`` and ``batch_scores`` in words."""
    near_duplicates: int = 0
    """How many training images look like resized or re-saved copies of others."""
    thinned: int = 0
    """How many unlabelled duplicates and near-duplicates were left out of training."""

    def save(self, folder: Path) -> None:
        write_rows(folder / "candidates.csv", self.candidates, CandidateRow)
        super().save(folder)


def candidate_table(candidates: Sequence[CandidateRow]) -> TextTable:
    """Return the candidates as cells of text, without the columns that have nothing to say."""
    first = candidates[0]
    metric = metric_name(first.metric) + ("" if first.higher_is_better else " (lower is better)")
    columns: dict[str, Callable[[CandidateRow], str]] = {
        "candidate": lambda row: row.name,
        "outcome": lambda row: row.outcome,
        metric: lambda row: "" if row.value is None else shown(row, row.value),
        "95% interval": lambda row: (
            "" if row.low is None else f"{shown(row, row.low)} to {shown(row, row.high)}"
        ),
        "baseline": lambda row: "" if row.baseline is None else shown(row, row.baseline),
        "scored by": lambda row: row.scored_on,
        "parameters": lambda row: compact(row.parameters),
        "px": lambda row: str(row.size or ""),
        "images/s": lambda row: f"{float(f'{row.images_per_second:.2g}'):,g}",
        "seconds": lambda row: f"{row.seconds:.0f}",
    }
    kept = {title: cell for title, cell in columns.items() if any(map(cell, candidates))}
    return TextTable(list(kept), [[cell(row) for cell in kept.values()] for row in candidates])
