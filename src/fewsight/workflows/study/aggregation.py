"""Gathers the scores in the cells' folders into one tidy table, with paired differences between arms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import notify
from fewsight.core.records import read_record
from fewsight.core.results import ResultRow
from fewsight.evaluation.suites import mean_row, task_groups
from fewsight.stats.intervals import Interval, mean_over_sets
from fewsight.workflows.study.cells import END, Job, ScoreRecords, Scores, Scoring, read_score_records
from fewsight.workflows.study.grid import axis_value, matches
from fewsight.workflows.study.index import Cell, CellIndex
from fewsight.workflows.study.result import COSTS, MARGIN_METRICS, FigureSpec, Row, shown_as_by_name


class _ScoreKey(NamedTuple):
    """What two arms' scores have in common if they can be paired."""

    dataset: str
    protocol: str
    metric: str
    label_fraction: float
    encoder: str
    """Empty unless the cell scores several."""


class _StoredScore(NamedTuple):
    row: ResultRow
    records: ScoreRecords | None
    """``None`` in a cell of ``compare`` or ``sensitivity``."""


_ByKey = dict[_ScoreKey, _StoredScore]


@dataclass
class Aggregator:
    """Makes the rows of ``results.csv``."""

    index: CellIndex
    cells: list[Cell]
    _chosen_ks: dict[tuple[str, str], int] = field(default_factory=dict)
    _headlined: set[str] = field(default_factory=set)
    """The jobs that have their headline row. One that several experiments share gets it only once."""

    def rows(self) -> list[Row]:
        """Return a row for every score, and one for each cell that has not finished."""
        return [row for cell in self.cells for row in self._rows_of(cell)]

    def _rows_of(self, cell: Cell) -> Iterator[Row]:
        status, reason = self.index.status(cell)
        job = self.index.finished_job(cell)
        options = cell.job.options
        shared = {
            "experiment": cell.arm.experiment.name,
            "cell": (job or cell.job).key,
            "encoder": options.baseline or options.encoder or "trained",
            **cell.arm.axes,
            "data_seed": cell.job.data_seed,
            "model_seed": cell.job.model_seed,
            "tuned": cell.tuned_text,
            "status": status,
            "source": "ours",
            "headline": False,
        }
        if job is None:
            yield shared | {"note": reason}
            return
        if cell.tuned:
            row, value = self.index.validation(job)
            tuning = {"part": "tuning", "metric": f"validation_{row.metric}", "value": value}
            yield shared | tuning | row.model_dump(include={"higher_is_better", "shown_as"})
        # The test scores of a candidate that lost are never shown, so nothing can be chosen by them.
        if cell.is_candidate:
            return
        for point in job.points:
            for place in range(len(job.scorings)):
                yield from (shared | row for row in self._point_rows(cell, job, point, place))
        self._headlined.add(job.key)

    def _point_rows(self, cell: Cell, job: Job, point: str, place: int) -> Iterator[Row]:
        """Yield the rows of the job's evaluation number ``place`` at one point."""
        stored, own = self._read(job, point, job.scorings[place])
        versus, theirs = self._reference(cell, point, place)
        is_pretraining = job.options.task == "pretrain"
        for warning in stored.facts.get("warnings", ()):
            notify(f"{cell.name}: {warning}" if is_pretraining else warning, kind="notes from a cell")
        facts = {name: stored.facts.get(name) for name in (*COSTS, "drawn_share")} | {"point": point}
        evaluation = job.scorings[place].evaluation
        is_finished = point == END or point.startswith("branch-")
        is_own_run = facts["exposures"] and not job.options.baseline and job.key not in self._headlined
        for row, gain, part, category in _with_means(stored, own, theirs):
            is_main = (
                part == ("suite" if stored.suite else "task")
                and row.protocol in evaluation.protocol[:1]
                and row.metric == stored.scores[0].row.metric
                and (row.protocol == "head" or row.label_fraction == evaluation.label_fractions[-1])
            )
            fields = facts | row.model_dump(exclude={"encoder"} if is_pretraining else None)
            fields |= {"part": part, "category": category}
            fields["headline"] = bool(place == 0 and is_own_run and is_finished and is_main)
            if row.metric in MARGIN_METRICS:
                fields["shown_as"] = "number"
            if gain:
                fields |= {"gain": gain.value, "gain_low": gain.low, "gain_high": gain.high, "versus": versus}
            yield fields

    def _read(self, job: Job, point: str, scoring: Scoring) -> tuple[Scores, _ByKey]:
        """Read the scores of one evaluation, and keep those of kNN only at the chosen k."""
        path = self.index.cell_folder(job).scores(point, scoring)
        stored = read_record(path, Scores)
        records = read_score_records(path, stored.scores) if job.options.task == "pretrain" else None
        found = {}
        for place, score in enumerate(stored.scores):
            row = score.row
            if score.k is None or score.k == self._chosen_k(scoring, row.dataset):
                encoder = "" if records else row.encoder
                key = _ScoreKey(row.dataset, row.protocol, row.metric, row.label_fraction, encoder)
                found[key] = _StoredScore(row, records[place] if records else None)
        return stored, found

    def _chosen_k(self, scoring: Scoring, dataset: str) -> int:
        """Return a data set's k, which the study's first finished cell chooses on validation data."""
        if (scoring.key, dataset) not in self._chosen_ks:
            jobs = (self.index.finished_job(cell) for cell in self.cells if not cell.is_candidate)
            first = next(job for job in jobs if job and job.has(scoring))
            scores = read_record(self.index.cell_folder(first).scores(END, scoring), Scores).scores
            tried = [score for score in scores if score.k and score.row.dataset == dataset]
            validated = [score for score in tried if score.validation is not None]
            best = max(validated, key=lambda score: score.row.gain(score.validation or 0), default=tried[0])
            self._chosen_ks[scoring.key, dataset] = best.k or 0
        return self._chosen_ks[scoring.key, dataset]

    def _reference(self, cell: Cell, point: str, place: int) -> tuple[str, _ByKey]:
        """Return the name and scores of the arm that differs only by ``versus``, with the same seeds."""
        experiment = cell.arm.experiment
        rule = experiment.versus or {axis: values[0] for axis, values in list(experiment.axes.items())[:1]}
        if cell.arm.baseline or matches(rule, cell.arm.axes):
            return "", {}
        wanted = cell.arm.axes | {axis: axis_value(value) for axis, value in rule.items()}
        for other in self.cells:
            is_reference = other.arm.experiment is experiment and other.arm.axes == wanted
            if not is_reference or other.arm.baseline or other.is_candidate or other.seeds != cell.seeds:
                continue
            job = self.index.finished_job(other)
            # Only scores of the very same test images can be paired.
            if job and point in job.points and job.has(cell.job.scorings[place]):
                versus = " ".join(f"{axis}={wanted[axis]}" for axis in rule)
                return versus, self._read(job, point, cell.job.scorings[place])[1]
        return "", {}


def _with_means(
    stored: Scores, own: _ByKey, theirs: _ByKey
) -> Iterator[tuple[ResultRow, Interval | None, str, str]]:
    """Yield each score with its gain, part and category: those of the tasks, and then a suite's means."""
    gains = {key: _paired_difference(stored, score, theirs.get(key)) for key, score in own.items()}
    for key, score in own.items():
        yield score.row, gains[key], "task", stored.categories.get(key.dataset, "")
    if not stored.suite:
        return
    datasets = list(dict.fromkeys(key.dataset for key in own))
    for group in task_groups(stored.suite, stored.categories, datasets):
        for kind in dict.fromkeys(key._replace(dataset="") for key in own):
            keys = [kind._replace(dataset=task) for task in group.tasks]
            paired = [gain for key in keys if (gain := gains[key])]
            mean = mean_over_sets(paired) if len(paired) == len(keys) else None
            yield mean_row([own[key].row for key in keys], group.name), mean, group.part, group.category


def _paired_difference(stored: Scores, ours: _StoredScore, theirs: _StoredScore | None) -> Interval | None:
    """Return our score minus theirs, on the test images that both were scored on."""
    if theirs is None or ours.records is None or theirs.records is None:
        return None
    both = ours.records.is_scored & theirs.records.is_scored
    if not both.any():
        return None
    interval, _ = stored.metric_of(ours.row).difference(
        list(ours.records.records[:, both]),
        list(theirs.records.records[:, both]),
        ours.records.groups[both],
        is_tested=False,
    )
    return interval


def published_rows(figure: FigureSpec, ours: Sequence[Row]) -> Iterator[Row]:
    """Yield a figure's published numbers. A series is the row's ``encoder``, and its x the ``point``.

    They are given as our scores of the same metric are shown, so percentages become fractions.
    """
    metric = figure.where.get("metric")
    alike = (
        row
        for row in ours
        if row.get("part") == "task"
        and metric in (None, row["metric"])
        and (not figure.experiments or row["experiment"] in figure.experiments)
    )
    shown_as = next((row["shown_as"] for row in alike), shown_as_by_name(metric))
    scale = 100 if shown_as == "percent" else 1
    for series, values in figure.published.items():
        if series == "x":
            continue
        for x, value in zip(figure.published.get("x", []), values, strict=False):
            if isinstance(value, int | float) and np.isfinite(value):
                yield {
                    "experiment": figure.name,
                    "encoder": series,
                    "point": axis_value(x),
                    "value": round(value / scale, 9),
                    "source": "published",
                    "shown_as": shown_as,
                }
