"""What ``scaling`` returns and stores; the report is drawn from this alone."""

from pathlib import Path

from fewsight.core.results import Record, Result, Skipped

RESULT_FILE = "results.json"


class Agreement(Record):
    """Between predicted and measured values."""

    runs: int
    mse: float
    mse_low: float
    mse_high: float
    baseline_mse: float
    """Of always predicting the mean of the fitted runs."""
    pearson: float | None
    spearman: float | None


class Forecast(Record):
    run: dict[str, float]
    value: float
    low: float
    high: float
    """Where 95% of such runs should fall, if the law holds there."""
    outside: list[str]
    """The quantities that lie beyond those of the fitted runs."""


class Fit(Record):
    law: str
    formula: str
    target: str
    parameters: dict[str, float]
    """Fitted on every run."""
    intervals: dict[str, tuple[float, float]]
    """95%, by the bootstrap. Parameters that were held fixed have none."""
    rivals: list[dict[str, float]]
    """Other optima that fit as well."""
    unidentified: list[str]
    warnings: list[str]
    agreement: Agreement
    train: Agreement | None
    test: Agreement | None
    """Of a second fit, on the runs that are not held out; and of that fit on those that are."""
    predicted: list[float]
    """For each run: by the second fit, if there is one."""
    predictions: list[Forecast]


class ScalingResult(Result):
    fits: list[Fit]
    baseline: Fit | None
    """The compute-only law, where it is not among ``fits``."""
    runs: dict[str, list[float]]
    held_out: list[bool]
    split: str
    summary: str
    skipped: list[Skipped]
    report: Path | None = None

    @property
    def every_fit(self) -> list[Fit]:
        return [*self.fits, *filter(None, [self.baseline])]
