"""What ``study`` returns and stores: its tidy table, and how that is to be drawn."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from fewsight.core.config import Config, flatten
from fewsight.core.csv_text import unguard, write_csv
from fewsight.core.errors import FewsightError
from fewsight.core.results import Record, RowRecord, ScoredResult, ShownAs, WithNotices

RESULTS = "results.csv"
LAYOUT = "study.json"
CLAIMS = "claims"
"""The name of the figure and the tables of a study's claims."""

Row: TypeAlias = dict[str, Any]
"""One score of one cell, by column. A study's axes stand between ``cell`` and ``data_seed``."""
LEADING = ("experiment", "cell")
SCORED = ("encoder", "point", "dataset", "part", "category", "protocol", "metric", "label_fraction")
COSTS = (
    "step",
    "epoch",
    "unique",
    "exposures",
    "repetitions",
    "vendi",
    "parameters",
    "flops",
    "proxy_cost",
    "seconds",
)
_NUMBERS = (
    "value",
    "low",
    "high",
    "deviation",
    "baseline",
    "n",
    "p",
    "p_adjusted",
    "gain",
    "gain_low",
    "gain_high",
)
_ADDED_AFTER_0_1 = ("higher_is_better", "shown_as", "drawn_share")
TRAILING = (
    "data_seed",
    "model_seed",
    *SCORED,
    *_NUMBERS,
    "versus",
    *COSTS,
    "tuned",
    "note",
    "headline",
    "status",
    "source",
    *_ADDED_AFTER_0_1,
)
MARGIN_METRICS = ("margin_drop", "scaled_margin_drop", "beyond_sham")
"""The metrics of ``sensitivity`` that are no shares. The rows of release 0.1.0 do not say so themselves."""


class FigureSpec(Config):
    """A figure, and the table of the same numbers."""

    name: str = Field(pattern=r"^[\w-]+$")
    title: str = ""
    experiments: tuple[str, ...] = ()
    where: dict[str, Any] = Field(default_factory=dict)
    """Columns, with the value or values to keep."""
    x: str
    y: Literal["value", "gain"] = "value"
    series: tuple[str, ...] = ()
    panels: tuple[str, ...] = ()
    kind: Literal["line", "bar"] = "line"
    log_x: bool = False
    published: dict[str, list[Any]] = Field(default_factory=dict)
    """``x``, and for each published series its figures there, in percent; ``nan`` for none."""
    overlay: bool = False
    """Whether the published series are drawn on our own axes, where the two are scored alike."""


Rule = Annotated[dict[str, Any], AfterValidator(flatten)]
"""Columns of the table, each with the one value to keep."""


class ClaimSpec(Config):
    """A ``[[claim]]`` table: the lead ``of`` one arm ``over`` another."""

    text: str
    experiment: str = ""
    """By default the first."""
    of: Rule = Field(min_length=1)
    over: Rule = Field(min_length=1)
    where: Rule = Field(default_factory=dict)
    minus: Rule = Field(default_factory=dict)
    """If given, the same difference under these changes to ``where`` is subtracted."""
    published: float | None = Field(None, allow_inf_nan=False)

    @model_validator(mode="after")
    def _is_a_difference(self) -> Self:
        if self.of == self.over:
            raise ValueError("Its of and over are the same. Name two sides")
        if twice := sorted({*self.of, *self.over} & {*self.where, *self.minus}):
            raise ValueError(f"Its sides are named by {twice[0]}. Take that out of where and minus")
        if self.minus and self.where | self.minus == self.where:
            raise ValueError("Its minus changes nothing in where. Name another value")
        return self

    @property
    def rules(self) -> tuple[Rule, ...]:
        """Every table of columns and values in it."""
        return self.of, self.over, self.where, self.minus


class Claim(RowRecord):
    """A claimed effect as it was measured. Where scores are percentages, its numbers are in points."""

    text: str
    published: float | None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    unit: str = ""
    dataset: str = ""
    seeds: int = 0
    reading: str
    """Where the interval lies, in words; or why there is none."""


class StudyLayout(WithNotices):
    """What a study's page needs beside its table."""

    title: str
    about: str
    figures: list[FigureSpec]
    claims: Sequence[ClaimSpec] = ()
    scaling: str = ""
    """What the scaling laws found, if they were fitted."""
    fits: Sequence[str] = ()
    """The fits by which its results came about. Release 0.1.0 did not store them."""


Status: TypeAlias = Literal["done", "new", "started", "stale", "failed", "waiting", "missing data"]


class CellReport(RowRecord):
    """Where one cell stands, and what it costs."""

    name: str
    experiment: str
    axes: dict[str, str]
    data_seed: int
    model_seed: int
    status: Status
    reason: str
    """Why it failed or is stale."""
    method: str
    images: int | None
    steps: int | None
    flops: float | None
    seconds: float | None
    """A rough estimate of its training on this machine."""
    folder: str | None


class Needs(Record):
    """Estimates for the cells that are still to run. Sizes are in bytes."""

    gpu_hours: float
    choosing_gpu_hours: float
    """The part of those that embeds and clusters a pool."""
    disk: int
    """For the study's folder and the cache together."""
    decoded_disk: int
    """What decoded images would add. Without room for them, they are streamed."""
    memory: int
    """Of each process."""
    gpu_memory: int
    """Over all the GPUs of one cell."""
    images: int
    """In the largest set."""


class StudyResult(ScoredResult):
    """A study's cells and scores. ``results`` holds the means over seeds, with each arm as ``encoder``."""

    cells: list[CellReport]
    missing: list[str]
    claims: list[Claim] = Field(default_factory=list)
    needs: Needs | None = None
    """After a dry run."""
    ran: int = 0
    """The cells that this call worked on."""
    out: Path | None = None
    report: Path | None = None


def write_study_rows(path: Path, axes: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a study's table, with a column for each of its axes."""
    columns = [*LEADING, *(axis for axis in axes if axis not in TRAILING), *TRAILING]
    write_csv(path, columns, ([row.get(column) for column in columns] for row in rows))


def read_study_rows(path: Path) -> tuple[list[str], list[Row]]:
    """Return the axes and the rows of a study's table. An empty number is ``None``."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = (list(map(unguard, line)) for line in csv.reader(file))
        lacking = {*LEADING, *TRAILING} - {*header, *_ADDED_AFTER_0_1}
        if lacking:
            raise KeyError(min(lacking))
        axes = header[len(LEADING) : header.index(TRAILING[0])]
        return axes, [_parsed(dict(zip(header, line, strict=True))) for line in lines]
    except (OSError, ValueError, KeyError, csv.Error) as error:
        raise FewsightError(
            f"{path} is missing, or is not a study's table as it was written ({error}). Repeat the "
            f"study's command, which runs no finished cell again."
        ) from error


def _parsed(row: Row) -> Row:
    for name in (*_NUMBERS, *COSTS, "label_fraction", "drawn_share"):
        row[name] = float(row[name]) if row.get(name) else None
    row["higher_is_better"] = row.get("higher_is_better", "").lower() != "false"
    # A published row names no metric.
    row.setdefault("shown_as", shown_as_by_name(row["metric"]) if row["metric"] else "")
    return row


def shown_as_by_name(metric: object) -> ShownAs:
    """Return how a metric is shown, where no row says it: in release 0.1.0, or for a published number."""
    return "number" if metric in MARGIN_METRICS else "percent"
