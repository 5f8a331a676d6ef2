"""``pretrain``: one training run."""

from collections.abc import Sequence
from pathlib import Path

from fewsight.core.config import Overrides
from fewsight.core.training_result import TrainingResult
from fewsight.data.loading import Data, GroupColumns
from fewsight.workflows.training_job import TrainingJob


def pretrain(
    data: Data,
    out: str | Path,
    *,
    method: str | None = None,
    recipe: str | Path | None = None,
    budget: str | None = None,
    batch_size: int | None = None,
    backbone: str | None = None,
    init: str | Path | None = None,
    teacher: str | Path | None = None,
    labelled: Data | None = None,
    test: Data | None = None,
    protocol: str | Sequence[str] | None = None,
    branch: str | Sequence[str] | None = None,
    group: GroupColumns = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> TrainingResult:
    """Train an encoder on ``data``, and score it beside its start and raw pixels.

    ``method`` defaults to the recipe's, or ``dino``; ``budget`` to the recipe's, or ten minutes.
    ``backbone`` is a timm architecture. ``init`` is an output folder or a released model to start from, and
    ``teacher`` any encoder to distil. ``branch`` names shorter budgets that share this run's stable phase and
    then decay by themselves. Calling again with the same arguments carries on from the last
    checkpoint in ``out``.
    """
    return TrainingJob(**locals()).execute()
