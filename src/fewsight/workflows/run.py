"""``run``: the main job."""

from collections.abc import Sequence
from pathlib import Path

from fewsight.core.config import Overrides
from fewsight.core.training_result import TrainingResult
from fewsight.data.loading import Data
from fewsight.workflows.training_job import TrainingJob


def run(
    data: Data,
    out: str | Path,
    *,
    labelled: Data | None = None,
    test: Data | None = None,
    budget: str | None = None,
    recipe: str | Path | None = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> TrainingResult:
    """Images in; a trained encoder, a classifier (given labels) and ``report.html`` in ``out``.

    ``budget`` is a time for the whole call (ten minutes by default) or a count such as ``200epochs``.
    Calling again with the same arguments carries on from the last checkpoint.
    """
    return TrainingJob("run", **locals()).execute()
