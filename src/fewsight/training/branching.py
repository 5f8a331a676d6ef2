"""One stable phase that branches into decays at several budgets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fewsight.core.budget import Budget
from fewsight.core.config import build_config
from fewsight.core.errors import FewsightError
from fewsight.core.outputs import write_bytes
from fewsight.core.timeline import Timeline, is_span
from fewsight.training.checkpoint import CHECKPOINT, TrainingState, save_checkpoint
from fewsight.training.loop import METRICS
from fewsight.training.recipe import Recipe
from fewsight.training.step import Trainer

BRANCHES = "branches"


@dataclass(frozen=True)
class Branch:
    """A shorter run that is the same as the trunk, bit for bit, up to the step at which its decay begins."""

    budget: str
    recipe: Recipe
    timeline: Timeline

    @property
    def fork_step(self) -> int:
        return self.timeline.stable_steps

    def fork_folder(self, trunk: Path) -> Path:
        return trunk / BRANCHES / f".fork-{self.budget}"

    def save_fork(self, trunk: Path, trainer: Trainer, state: TrainingState) -> None:
        folder = self.fork_folder(trunk)
        write_bytes(folder / METRICS, (trunk / METRICS).read_bytes())
        save_checkpoint(folder, trainer, replace(state, steps=self.timeline.steps))


def start_from_fork(fork: Path, folder: Path) -> None:
    """Without the fork's files, the branch is simply trained from its first step."""
    if (fork / CHECKPOINT).exists() and not (folder / CHECKPOINT).exists():
        for name in (METRICS, CHECKPOINT):
            write_bytes(folder / name, (fork / name).read_bytes())


def branches_of(trunk: Recipe, images: int, budgets: Sequence[str]) -> list[Branch]:
    if not budgets:
        return []
    parsed = list(dict.fromkeys(map(Budget.parse, budgets)))
    if (
        any(budget.is_time for budget in (Budget.parse(trunk.budget), *parsed))
        or trunk.optim.schedule != "wsd"
    ):
        raise FewsightError(
            "Branches need a stable phase and counted budgets. Use --set optim.schedule=wsd, and "
            "budgets like 10Mimages or 500steps."
        )
    whole, branches = trunk.timeline(images), []
    spans = {key: span for key, span in _spans(trunk).items() if key != "optim.decay"}
    lengths = {key: whole.length(span) for key, span in spans.items()}
    # A share of the run, or a span that was cut to fit it, has to keep the trunk's length in every branch.
    fixed = {
        key: f"{lengths[key]}steps" if lengths[key] else "0%"
        for key, span in spans.items()
        if span.endswith("%") or Budget.parse(span).steps(images, whole.batch_size) != lengths[key]
    }
    for budget in parsed:
        recipe = build_config(type(trunk), trunk.model_dump(), fixed, {"budget": str(budget)})
        timeline, longest = recipe.timeline(images), max(lengths, key=lengths.__getitem__)
        if not 0 < timeline.stable_steps <= whole.stable_steps or timeline.steps >= whole.steps:
            raise FewsightError(
                f"The branch {budget} has {timeline.steps} steps, and the whole run {whole.steps}. A "
                f"branch must be shorter than --budget, and longer than its own decay."
            )
        if lengths[longest] >= timeline.steps:
            raise FewsightError(
                f"The branch {budget} has {timeline.steps} steps, and {longest} takes "
                f"{lengths[longest]}. Shorten that, or drop the branch."
            )
        branches.append(Branch(str(budget), recipe, timeline))
    return sorted(branches, key=lambda branch: branch.timeline.steps)


def _spans(config: BaseModel, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, field in type(config).model_fields.items():
        if isinstance(value := getattr(config, name), BaseModel):
            found |= _spans(value, f"{prefix}{name}.")
        elif is_span(field):
            found[f"{prefix}{name}"] = value
    return found
