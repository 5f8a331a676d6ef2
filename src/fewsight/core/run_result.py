"""What ``run`` returns and stores."""

from pathlib import Path

from fewsight.core.results import Record, ResultRow, write_rows
from fewsight.core.run_folder import RunFolder
from fewsight.core.training_result import TrainingResult


class Candidate(Record):
    name: str
    kind: str
    """``frozen``, ``fine-tuned``, ``adapted``, ``distilled``, ``supervised`` or ``self-supervised``."""
    outcome: str
    scored_on: str = ""
    """Which held-out labels ``value`` comes from. They are never the test split."""
    value: float | None = None
    low: float | None = None
    high: float | None = None
    baseline: float | None = None
    parameters: int
    size: int
    """The side of its input, in pixels."""
    images_per_second: float
    """Embedding in float32, estimated from its FLOPs and this machine's measured speed."""
    seconds: float
    outside_weights: list[str]


class RunResult(TrainingResult):
    """``steps``, ``images`` and ``seconds`` are those of the winner's last training; 0 for a frozen one."""

    winner: str
    reason: str
    candidates: list[Candidate]
    outside_weights: list[str]
    """The released models that the winner is, started from or was taught by."""
    outlook: list[str]
    """What more labels or time would be likely to bring."""
    cross_validation: list[ResultRow]
    """For few labels: the statistics of ``compare``, on the training labels."""
    cross_validation_summary: str
    near_duplicates: int = 0
    """Training images that look like resized or re-saved copies of others."""
    thinned: int = 0
    """Unlabelled duplicates and near-duplicates that were left out of training."""

    def save(self, folder: Path) -> None:
        write_rows(folder / "candidates.csv", self.candidates, Candidate)
        super().save(folder)


def load_result(folder: Path) -> TrainingResult:
    return (RunResult if RunFolder.open(folder).kind == "run" else TrainingResult).load(folder)
