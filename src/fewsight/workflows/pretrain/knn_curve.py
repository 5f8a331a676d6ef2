"""``--knn-every``: a kNN score on validation images as training goes, which chooses nothing."""

import copy
from dataclasses import dataclass
from pathlib import Path

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError
from fewsight.core.messages import say
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder
from fewsight.evaluation.scorer import Scorer
from fewsight.evaluation.splitting import Split
from fewsight.training.checkpoint import TrainingState
from fewsight.training.loop import Milestone
from fewsight.training.setup import Training
from fewsight.training.step import Trainer

_FILE = "knn.json"


class CurvePoint(Record):
    """The accuracy after some steps, with its 95% interval."""

    step: int
    epoch: float
    value: float
    low: float
    high: float


class KnnCurve(Record):
    """The points so far, of which the first is the start."""

    points: list[CurvePoint]

    @classmethod
    def read(cls, folder: Path) -> "KnnCurve":
        """Read a run's curve, which is empty if none was asked for."""
        return read_record(folder / _FILE, cls) if (folder / _FILE).exists() else cls(points=[])


def steps_between(every: str, training: Training, split: Split[ImageDataset]) -> int:
    """Return the steps from one point to the next, and refuse a curve that could not be scored fairly."""
    try:
        span = Budget.parse(every)
    except FewsightError:
        span = None
    if span is None or span.is_time:
        raise FewsightError(f"--knn-every cannot be '{every}'. Write it like 20epochs or 500steps.")
    if training.user_settings.uses_labels:
        raise FewsightError(
            f"--knn-every would score {training.recipe.method} on labels that it trains on. Leave it out."
        )
    if (
        "knn" not in split.target.protocols
        or not len(split.train)
        or not len(split.validation_images(training.seed))
    ):
        raise FewsightError(
            "--knn-every needs some labelled images of each class. Give them with --labelled."
        )
    return span.steps(len(training.images), training.recipe.optim.batch_size)


@dataclass(frozen=True)
class CurveWriter:
    """Adds points to the curve of the run in ``folder``."""

    training: Training
    scorer: Scorer
    folder: Path

    def add(self, encoder: Encoder, step: int) -> None:
        """Score an encoder, and store its point in place of any that a stopped run left at that step."""
        held_out = self.scorer.on_validation(encoder, "knn")
        if held_out is None:
            return
        epoch = step / max(1, len(self.training.images) // self.training.recipe.optim.batch_size)
        point = CurvePoint(step=step, epoch=epoch, **held_out.interval()._asdict())
        say(
            f"kNN on validation images at epoch {epoch:.4g}: {point.value:.1%} ({point.low:.1%} to "
            f"{point.high:.1%})."
        )
        others = [each for each in KnnCurve.read(self.folder).points if each.step != step]
        write_record(
            self.folder / _FILE, KnnCurve(points=sorted([*others, point], key=lambda each: each.step))
        )

    def milestone(self, steps: int) -> Milestone:
        """Return the work that adds a point every so many steps, but for the last."""

        def act(trainer: Trainer, state: TrainingState) -> None:
            if state.done < state.steps:
                # Its norms' statistics are fitted again, which must not reach the network in training.
                backbone = copy.deepcopy(trainer.method.encoder())
                self.add(
                    self.training.trained_encoder(backbone).renamed("trained", is_cached=False), state.done
                )

        return Milestone(steps, act, repeats=True)
