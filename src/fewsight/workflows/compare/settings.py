"""The settings of ``compare``, and the defaults that follow the size of the data."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from fewsight.core.errors import FewsightError, check_known
from fewsight.data.folds import Scheme, suits_leave_one_out
from fewsight.evaluation.task import Task
from fewsight.heads.settings import LINEAR_PROBES, PROBES, ProbeSettings

_SMALL, _MEDIUM = 300, 2000
_MOST_PERMUTATIONS = 100_000


class CompareSettings(ProbeSettings):
    folds: Literal["auto", "leave-one-out"] | Annotated[int, Field(ge=2)] = "auto"
    repeats: int | None = Field(None, ge=1)
    """Of the stratified folds."""
    tree_permutations: int | None = Field(None, ge=0, le=_MOST_PERMUTATIONS)
    gaussian_draws: int | None = Field(None, ge=3)

    def scheme(self, task: Task) -> Scheme:
        if self.folds == "leave-one-out" or (self.folds == "auto" and suits_leave_one_out(task.groups)):
            return Scheme.leave_one_out(task.groups)
        folds = self.folds if isinstance(self.folds, int) else 5
        return Scheme.stratified(
            task.labels, task.groups, folds, self.repeats or _by_size(len(task.labels), 5, 3, 1), task.seed
        )

    def permutations(self, images: int, probes: Sequence[str], asked: int | None) -> dict[str, int]:
        """For each probe."""
        if asked is not None and not 0 <= asked <= _MOST_PERMUTATIONS:
            raise FewsightError(
                f"--permutations cannot be {asked}. Give a number from 0 to {_MOST_PERMUTATIONS:,}."
            )
        linear = _by_size(images, 1000, 199, 99) if asked is None else asked
        trees = next(count for count in (self.tree_permutations, asked, 99) if count is not None)
        return {probe: linear if probe in LINEAR_PROBES else trees for probe in probes}

    def draws(self, task: Task, probe: str) -> int:
        return self.gaussian_draws or _by_size(len(task.labels), 50 if probe in LINEAR_PROBES else 20, 20, 10)


def _by_size(images: int, small: int, medium: int, large: int) -> int:
    if images <= _SMALL:
        return small
    return medium if images <= _MEDIUM else large


def chosen_probes(probe: str | Sequence[str] | None) -> list[str]:
    names = [probe] if isinstance(probe, str) else list(probe or LINEAR_PROBES)
    check_known("probe", names, PROBES)
    return [name for name in PROBES if name in names]
