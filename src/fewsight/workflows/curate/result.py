"""What ``curate`` returns."""

from pathlib import Path

from fewsight.core.results import Record, Result, RowRecord, Skipped


class VersusRandom(Record):
    """A measure of the subset, beside the same measure of random subsets of its size."""

    value: float
    random: float
    random_low: float
    random_high: float
    """Where 95% of random subsets fall."""


class Subset(RowRecord):
    """One subset, and how it compares with random ones."""

    size: int
    out: Path | None
    vendi: VersusRandom | None
    class_entropy: VersusRandom | None
    """In nats, where the pool has labels."""
    classes: dict[str, int]


class CurateResult(Result):
    """The subsets that were drawn, and what the pool holds."""

    main_table = "subsets"

    method: str
    encoder: str | None
    pool: int
    duplicates: int
    """Images that are identical to an earlier one."""
    near_duplicates: int
    levels: list[int]
    classes: dict[str, int]
    subsets: list[Subset]
    paths: list[str]
    """The images of the largest subset, as the pool names them."""
    summary: str
    report: Path | None
    skipped: list[Skipped]
