"""The tasks of a suite as splits to score on, and the means over them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

from fewsight.core.errors import FewsightError
from fewsight.core.results import Difference, ResultRow
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.suites.finding import how_to_get, load_task, named_suite, suite_in_vtab_layout, task_folder
from fewsight.data.suites.published import Suite, SuiteTask
from fewsight.evaluation.splitting import Split, split_data
from fewsight.stats.intervals import Interval, deviation_of_mean, mean_over_sets

RowT = TypeVar("RowT", bound=ResultRow)


def suite_at(root: Path, name: str | None) -> Suite | None:
    """Return the named suite or, without a name, any in VTAB's layout that ``root`` holds."""
    if name is None:
        return suite_in_vtab_layout(root) if root.is_dir() else None
    return named_suite(name)


def task_split(task: SuiteTask, root: Path) -> Split[ImageDataset]:
    """Return a task's split. Heads are tuned on any validation images, and then learn from them too."""
    folder = task_folder(task, root)
    if folder is None:
        raise FewsightError(how_to_get(task, root))
    images = load_task(task, folder)
    tuning = frozenset(
        path for path, split in zip(images.paths, images.splits, strict=True) if split == "val"
    )
    if "test" not in images.splits:
        raise FewsightError(f"{task.name} at {folder} has no test split. Unpack it again.")
    merged = replace(images, splits=["train" if split == "val" else split for split in images.splits])
    split = split_data(merged, None, None, task.test_share, seed=0)
    if not len(split.test):
        raise FewsightError(f"{task.name} at {folder} has too few labels to score. Unpack it again.")
    return replace(split, test=replace(split.test, name=task.name), tuning_paths=tuning)


class TaskGroup(NamedTuple):
    """Tasks whose scores are averaged."""

    name: str
    """It says so if some of its tasks are missing."""
    part: str
    """``suite``, ``category`` or ``leave-one-out``."""
    category: str
    tasks: list[str]


def task_groups(suite: str, categories: Mapping[str, str], scored: Sequence[str]) -> Iterator[TaskGroup]:
    """Yield each category with its leave-one-out groups, and then the whole suite.

    ``categories`` holds every task of the suite. The overall mean is over tasks, not over categories.
    """
    for category in [*filter(None, dict.fromkeys(categories.values())), ""]:
        due = [task for task, own in categories.items() if category in (own, "")]
        tasks = [task for task in due if task in scored]
        name = f"{category or suite} mean"
        if tasks:
            share = f" ({len(tasks)} of {len(due)} tasks)" if len(tasks) < len(due) else ""
            yield TaskGroup(name + share, "category" if category else "suite", category or "all", tasks)
        if category and len(tasks) > 1:
            for left_out in tasks:
                others = [task for task in tasks if task != left_out]
                yield TaskGroup(f"{category} without {left_out}", "leave-one-out", category, others)


def mean_rows(rows_by_task: Sequence[Sequence[RowT]], name: str) -> list[RowT]:
    """Return the mean of each score that every one of these tasks has."""
    alike: dict[tuple[object, ...], list[RowT]] = {}
    for rows in rows_by_task:
        for row in rows:
            reference = row.reference if isinstance(row, Difference) else None
            key = (row.encoder, row.protocol, row.metric, row.label_fraction, reference)
            alike.setdefault(key, []).append(row)
    return [mean_row(rows, name) for rows in alike.values() if len(rows) == len(rows_by_task)]


def mean_row(rows: Sequence[RowT], name: str) -> RowT:
    """Return the unweighted mean of the same score on several tasks. What one task lacks, the mean lacks."""

    def of_all(field: str) -> list[float]:
        values = [getattr(row, field) for row in rows]
        return [] if None in values else values

    values, lows, highs = of_all("value"), of_all("low"), of_all("high")
    baselines = of_all("baseline")
    deviations = of_all("deviation")
    fields = {
        "dataset": name,
        "value": fmean(values) if values else None,
        "low": None,
        "high": None,
        "p": None,
        "baseline": fmean(baselines) if baselines else None,
        "n": sum(of_all("n")),
        "deviation": deviation_of_mean(deviations) if deviations else None,
        "note": "leak in a task" if any("leak" in row.note for row in rows) else "",
    }
    if values and lows and highs:
        fields |= mean_over_sets(list(map(Interval, values, lows, highs)))._asdict()
    return rows[0].model_copy(update=fields)
