"""What ``run`` returns and stores."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fewsight.core.results import Record, ResultRow, write_rows
from fewsight.reporting.tables import TextTable, percent
from fewsight.workflows.pretrain.result import TrainingResult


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


def candidate_table(candidates: Sequence[Candidate]) -> TextTable:
    columns: dict[str, Callable[[Candidate], str]] = {
        "candidate": lambda row: row.name,
        "outcome": lambda row: row.outcome,
        "accuracy": lambda row: "" if row.value is None else percent(row.value),
        "95% interval": lambda row: "" if row.low is None else f"{percent(row.low)} to {percent(row.high)}",
        "baseline": lambda row: "" if row.baseline is None else percent(row.baseline),
        "scored by": lambda row: row.scored_on,
        "parameters": lambda row: f"{row.parameters / 1e6:.3g}M",
        "px": lambda row: str(row.size),
        "images/s": lambda row: f"{float(f'{row.images_per_second:.2g}'):,g}",
        "seconds": lambda row: f"{row.seconds:.0f}",
    }
    kept = {title: cell for title, cell in columns.items() if any(map(cell, candidates))}
    return TextTable(list(kept), [[cell(row) for cell in kept.values()] for row in candidates])
