"""What ``scaling`` returns and stores; the report is drawn from this alone."""

from pathlib import Path

from fewsight.core.results import Record, Result, RowRecord, Skipped

RESULT_FILE = "results.json"


class Agreement(Record):
    """How well predicted values agree with measured ones."""

    runs: int
    mse: float
    mse_low: float
    mse_high: float
    baseline_mse: float
    """The error of always predicting the mean of the fitted runs."""
    pearson: float | None
    spearman: float | None


class Forecast(RowRecord):
    """What a law predicts for a planned run."""

    run: dict[str, float]
    value: float
    low: float
    high: float
    """Where 95% of such runs should fall, if the law holds there."""
    outside: list[str]
    """The quantities that lie beyond those of the fitted runs."""


class Fit(RowRecord):
    """One law, fitted to one series of runs and checked."""

    series: str = ""
    """The runs that it is of, like ``dataset = eurosat``, where the table holds several series."""
    law: str
    formula: str
    target: str
    parameters: dict[str, float]
    """Fitted on every run of the series."""
    intervals: dict[str, tuple[float, float]]
    """95%, by the bootstrap. Parameters that were held fixed have none."""
    rivals: list[dict[str, float]]
    """Other optima that fit as well."""
    unidentified: list[str]
    warnings: list[str]
    agreement: Agreement
    train: Agreement | None
    test: Agreement | None
    """A second fit sees only the runs that are not held out. These score it on both kinds of run."""
    predicted: list[float]
    """For each run of the series: by the second fit, if there is one."""
    predictions: list[Forecast]


class SeriesResult(RowRecord):
    """One of several series of runs, which are fitted apart."""

    name: str
    rows: list[int]
    """Its places in the lists of ``ScalingResult.runs``."""
    baseline: Fit | None
    split: str
    summary: str


class ScalingResult(Result):
    """The fitted laws, with the runs that they were fitted to."""

    main_table = "fits"

    fits: list[Fit]
    baseline: Fit | None
    """The compute-only law, where it is not among ``fits``. Several series each have their own instead."""
    series: tuple[SeriesResult, ...] = ()
    """Empty where all runs are one series."""
    runs: dict[str, list[float]]
    held_out: list[bool]
    split: str
    summary: str
    skipped: list[Skipped]
    report: Path | None = None

    @property
    def every_fit(self) -> list[Fit]:
        """The fits of all series, and their baselines."""
        if self.series:
            return [fit for part in self.by_series().values() for fit in part.every_fit]
        return [*self.fits, *filter(None, [self.baseline])]

    def by_series(self) -> dict[str, "ScalingResult"]:
        """Return each series as if it had been the whole table. A lone one has the name ``""``."""
        parts = {
            series.name: ScalingResult(
                fits=[fit for fit in self.fits if fit.series == series.name],
                baseline=series.baseline,
                runs={name: [column[row] for row in series.rows] for name, column in self.runs.items()},
                held_out=[self.held_out[row] for row in series.rows],
                split=series.split,
                summary=series.summary,
                skipped=[],
            )
            for series in self.series
        }
        return parts or {"": self}
