"""The tasks of a suite as splits to score on.

Means over the tasks of a suite.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from fewsight.core.errors import FewsightError
from fewsight.core.results import ResultRow
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.suites.finding import how_to_get, load_task, named_suite, suite_in_vtab_layout, task_folder
from fewsight.data.suites.published import Suite, SuiteTask
from fewsight.evaluation.splitting import Split, split_data
from fewsight.stats.intervals import Interval
from fewsight.stats.means import deviation_of_mean, mean_over_sets


def suite_at(root: Path, name: str | None) -> Suite | None:
    """The named suite; without a name, any in VTAB's layout that ``root`` holds."""
    if name is None:
        return suite_in_vtab_layout(root) if root.is_dir() else None
    return named_suite(name)


def task_split(task: SuiteTask, root: Path) -> Split[ImageDataset]:
    """Probes are tuned on any validation split, and then learn from it too."""
    if (folder := task_folder(task, root)) is None:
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


RowT = TypeVar("RowT", bound=ResultRow)


class TaskGroup(NamedTuple):
    name: str
    """It says so if some of its tasks are missing."""
    part: str
    """``suite``, ``category`` or ``leave-one-out``."""
    category: str
    tasks: list[str]


def task_groups(suite: str, categories: Mapping[str, str], scored: Sequence[str]) -> Iterator[TaskGroup]:
    """``categories`` holds every task of the suite. The overall mean is over tasks, not over categories."""
    for category in [*filter(None, dict.fromkeys(categories.values())), ""]:
        due = [task for task, own in categories.items() if category in (own, "")]
        tasks, name = [task for task in due if task in scored], f"{category or suite} mean"
        if tasks:
            share = f" ({len(tasks)} of {len(due)} tasks)" if len(tasks) < len(due) else ""
            yield TaskGroup(name + share, "category" if category else "suite", category or "all", tasks)
        for left_out in tasks if category and len(tasks) > 1 else ():
            others = [task for task in tasks if task != left_out]
            yield TaskGroup(f"{category} without {left_out}", "leave-one-out", category, others)


def mean_row(rows: Sequence[RowT], name: str) -> RowT:
    """The unweighted mean of the same score on several tasks."""

    def each(field: str) -> list[float]:
        return [value for row in rows if (value := getattr(row, field)) is not None]

    interval = mean_over_sets(list(map(Interval, each("value"), each("low"), each("high"))))
    shared = {
        "baseline": sum(each("baseline")) / len(rows) if each("baseline") else None,
        "deviation": deviation_of_mean(each("deviation")) if each("deviation") else None,
        "note": "leak in a task" if any("leak" in row.note for row in rows) else "",
    }
    return rows[0].model_copy(
        update=interval._asdict() | shared | {"dataset": name, "n": sum(each("n")), "p": None}
    )
