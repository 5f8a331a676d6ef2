"""Means over the tasks of a suite."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from fewsight.core.results import ResultRow
from fewsight.stats.intervals import Interval
from fewsight.stats.means import deviation_of_mean, mean_over_sets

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
