"""Plans branches: shorter trainings that share a trunk's stable phase, and then decay by themselves."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError
from fewsight.core.outputs import write_bytes
from fewsight.core.timeline import Timeline, is_span
from fewsight.training.checkpoint import CHECKPOINT, TrainingState
from fewsight.training.loop import METRICS, Milestone
from fewsight.training.recipe import Recipe
from fewsight.training.step import Trainer

BRANCHES = "branches"


@dataclass(frozen=True)
class Branch:
    """A shorter run that is the same as the trunk, bit for bit, up to the step at which its decay begins."""

    budget: str
    recipe: Recipe
    timeline: Timeline

    def folder(self, trunk: Path) -> Path:
        """Return where the branch is trained."""
        return trunk / BRANCHES / self.budget

    def fork_folder(self, trunk: Path) -> Path:
        """Return where the trunk leaves the checkpoint that the branch starts from."""
        return trunk / BRANCHES / f".fork-{self.budget}"

    def fork_milestone(self, trunk: Path) -> Milestone:
        """Return the work by which the trunk leaves that checkpoint."""

        def save(trainer: Trainer, state: TrainingState) -> None:
            fork = self.fork_folder(trunk)
            write_bytes(fork / METRICS, (trunk / METRICS).read_bytes())
            trainer.save_checkpoint(fork, replace(state, steps=self.timeline.steps))

        return Milestone(self.timeline.stable_steps, save)


def start_from_fork(fork: Path, folder: Path) -> None:
    """Move the trunk's checkpoint into a branch's folder. Without one, the branch trains from step 0."""
    if (fork / CHECKPOINT).exists() and not (folder / CHECKPOINT).exists():
        for name in (METRICS, CHECKPOINT):
            write_bytes(folder / name, (fork / name).read_bytes())
    shutil.rmtree(fork, ignore_errors=True)


def branches_of(trunk: Recipe, images: int, budgets: Sequence[str]) -> list[Branch]:
    """Return a branch for each budget, shortest first, or refuse one that the trunk cannot share."""
    if not budgets:
        return []
    parsed = list(dict.fromkeys(map(Budget.parse, budgets)))
    has_time_budget = any(budget.is_time for budget in (Budget.parse(trunk.budget), *parsed))
    if has_time_budget or trunk.optim.schedule != "wsd":
        raise FewsightError(
            "Branches need a stable phase and counted budgets. Use --set optim.schedule=wsd, and "
            "budgets like 10Mimages or 500steps."
        )
    whole = trunk.timeline(images)
    spans = {key: span for key, span in _spans(trunk).items() if key != "optim.decay"}
    lengths = {key: whole.length(span) for key, span in spans.items()}
    longest = max(lengths, key=lengths.__getitem__)
    # A share of the run, or a span that was cut to fit it, has to keep the trunk's length in every branch.
    fixed = {
        key: f"{lengths[key]}steps" if lengths[key] else "0%"
        for key, span in spans.items()
        if span.endswith("%") or Budget.parse(span).steps(images, whole.batch_size) != lengths[key]
    }
    branches = []
    for budget in parsed:
        recipe = trunk.changed(fixed | {"budget": str(budget)})
        timeline = recipe.timeline(images)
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
    """Return every setting that is a stretch of the run, such as a warm-up, by its dotted key."""
    found: dict[str, Any] = {}
    for name, field in type(config).model_fields.items():
        value = getattr(config, name)
        if isinstance(value, BaseModel):
            found |= _spans(value, f"{prefix}{name}.")
        elif is_span(field):
            found[f"{prefix}{name}"] = value
    return found
