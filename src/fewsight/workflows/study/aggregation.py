"""From the cells' folders to one tidy table."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.records import read_record
from fewsight.core.results import ResultRow
from fewsight.evaluation.suites import mean_row, task_groups
from fewsight.stats.intervals import Interval, paired_difference
from fewsight.stats.means import mean_over_sets
from fewsight.workflows.study.cells import END, Job, Scores, Scoring
from fewsight.workflows.study.grid import axis_value, matches
from fewsight.workflows.study.index import Cell, CellIndex
from fewsight.workflows.study.report.wording import is_percent
from fewsight.workflows.study.result import COSTS, FigureSpec, Row


class _Scored(NamedTuple):
    row: ResultRow
    correct: np.ndarray | None
    groups: np.ndarray | None


_ByKey = dict[tuple[Any, ...], _Scored]
"""By data set, protocol, metric and label fraction; and by encoder, where a cell has several."""


@dataclass
class Aggregator:
    index: CellIndex
    cells: list[Cell]
    _ks: dict[tuple[str, str], int] = field(default_factory=dict)
    _headlined: set[str] = field(default_factory=set)

    def rows(self) -> list[Row]:
        return [row for cell in self.cells for row in self._rows_of(cell)]

    def _rows_of(self, cell: Cell) -> Iterator[Row]:
        (status, reason), job, options = (
            self.index.status(cell),
            self.index.finished_job(cell),
            cell.job.options,
        )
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
            yield shared | {
                "part": "tuning",
                "metric": "validation_accuracy",
                "value": self.index.validation(cell),
            }
        # The test scores of a candidate that lost are never shown, so nothing can be chosen by them.
        for point in () if cell.is_candidate else job.points:
            for place in range(len(job.scorings)):
                yield from (shared | row for row in self._point_rows(cell, job, point, place))
        self._headlined |= set() if cell.is_candidate else {job.key}

    def _point_rows(self, cell: Cell, job: Job, point: str, place: int) -> Iterator[Row]:
        stored, own = self._read(job, point, job.scorings[place])
        versus, theirs = self._reference(cell, point, place)
        for warning in stored.facts.get("warnings", ()):
            notify(
                warning if job.options.task != "pretrain" else f"{cell.name}: {warning}",
                kind="notes from a cell",
            )
        facts = {name: stored.facts.get(name) for name in COSTS} | {"point": point}
        evaluation, is_pretraining = job.scorings[place].evaluation, job.options.task == "pretrain"
        is_finished = point == END or point.startswith("branch-")
        is_own_run = facts["exposures"] and not job.options.baseline and job.key not in self._headlined
        for row, gain, part, category in _with_means(stored, own, theirs):
            is_main = (
                part == ("suite" if stored.suite else "task")
                and row.protocol in evaluation.protocol[:1]
                and (row.protocol == "head" or row.label_fraction == evaluation.label_fractions[-1])
            )
            fields = facts | row.model_dump(exclude={"encoder"} if is_pretraining else None)
            fields |= {"part": part, "category": category}
            fields["headline"] = bool(not place and is_own_run and is_finished and is_main)
            if gain:
                fields |= {"gain": gain.value, "gain_low": gain.low, "gain_high": gain.high, "versus": versus}
            yield fields

    def _read(self, job: Job, point: str, scoring: Scoring) -> tuple[Scores, _ByKey]:
        path = self.index.cell_folder(job).scores(point, scoring)
        stored, arrays, found = read_record(path, Scores), {}, {}
        if job.options.task == "pretrain":
            try:
                with np.load(path.with_suffix(".npz")) as saved:
                    arrays = dict(saved)
            except Exception as error:
                raise FewsightError(
                    f"{path.with_suffix('.npz')} is damaged. Delete {path}, and repeat the command."
                ) from error
        for place, score in enumerate(stored.scores):
            row = score.row
            if score.k is None or score.k == self._k(scoring, row.dataset):
                key = (
                    row.dataset,
                    row.protocol,
                    row.metric,
                    row.label_fraction,
                    "" if arrays else row.encoder,
                )
                found[key] = _Scored(row, arrays.get(f"correct {place}"), arrays.get(f"units {row.dataset}"))
        return stored, found

    def _k(self, scoring: Scoring, dataset: str) -> int:
        """Chosen once for a data set: on validation data, by the study's first finished cell."""
        if (scoring.key, dataset) not in self._ks:
            jobs = (self.index.finished_job(cell) for cell in self.cells if not cell.is_candidate)
            first = next(job for job in jobs if job and scoring.key in [each.key for each in job.scorings])
            scores = read_record(self.index.cell_folder(first).scores(END, scoring), Scores).scores
            best = max(
                (each for each in scores if each.k and each.row.dataset == dataset),
                key=lambda each: each.validation or 0,
            )
            self._ks[scoring.key, dataset] = best.k or 0
        return self._ks[scoring.key, dataset]

    def _reference(self, cell: Cell, point: str, place: int) -> tuple[str, _ByKey]:
        """The scores of the arm that differs only in what ``versus`` names, with the same seeds."""
        experiment = cell.arm.experiment
        rule = experiment.versus or {axis: values[0] for axis, values in list(experiment.axes.items())[:1]}
        if cell.arm.baseline or matches(rule, cell.arm.axes):
            return "", {}
        wanted = cell.arm.axes | {axis: axis_value(value) for axis, value in rule.items()}
        for other in self.cells:
            is_twin = (
                other.arm.experiment is experiment and other.arm.axes == wanted and not other.arm.baseline
            )
            is_paired = (other.job.data_seed, other.job.model_seed) == (
                cell.job.data_seed,
                cell.job.model_seed,
            )
            job = self.index.finished_job(other) if is_twin and is_paired and not other.is_candidate else None
            # Only scores of the very same test images can be paired.
            if (
                job
                and point in job.points
                and cell.job.scorings[place].key in [each.key for each in job.scorings]
            ):
                versus = " ".join(f"{axis}={wanted[axis]}" for axis in rule)
                return versus, self._read(job, point, cell.job.scorings[place])[1]
        return "", {}


def _with_means(
    stored: Scores, own: _ByKey, theirs: _ByKey
) -> Iterator[tuple[ResultRow, Interval | None, str, str]]:
    """Each score with its gain, part and category: those of the tasks, then a suite's means."""
    gains = {key: _gain(each, theirs.get(key)) for key, each in own.items()}
    for key, each in own.items():
        yield each.row, gains[key], "task", stored.categories.get(each.row.dataset, "")
    scored = list(dict.fromkeys(key[0] for key in own))
    for group in task_groups(stored.suite, stored.categories, scored) if stored.suite else ():
        for kind in dict.fromkeys(key[1:] for key in own):
            keys = [(task, *kind) for task in group.tasks]
            paired = [gain for key in keys if (gain := gains[key])]
            mean = mean_over_sets(paired) if len(paired) == len(keys) else None
            yield mean_row([own[key].row for key in keys], group.name), mean, group.part, group.category


def _gain(ours: _Scored, theirs: _Scored | None) -> Interval | None:
    if theirs is None or ours.correct is None or theirs.correct is None:
        return None
    both = np.isfinite(ours.correct) & np.isfinite(theirs.correct)
    if not both.any():
        return None
    groups = None if ours.groups is None else ours.groups[both]
    return paired_difference(ours.correct[both], theirs.correct[both], groups, is_tested=False)[0]


def published_rows(figure: FigureSpec) -> Iterator[Row]:
    """A series is the row's ``encoder``, and its place along x the ``point``."""
    for series, values in figure.published.items():
        for x, value in zip_longest(figure.published.get("x", []), values) if series != "x" else ():
            if x is not None and isinstance(value, int | float) and np.isfinite(value):
                yield {
                    "experiment": figure.name,
                    "encoder": series,
                    "point": axis_value(x),
                    "value": round(value / (100 if is_percent(figure.where.get("metric")) else 1), 9),
                    "source": "published",
                }
