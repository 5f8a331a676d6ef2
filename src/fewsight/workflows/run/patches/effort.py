"""How large, how often and how many of the images a budget lets a model of patches see."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewsight.heads.nearest_patches import BANK_SIZE
from fewsight.heads.pixel_classifier import training_flops
from fewsight.targets.anomalies import Anomalies
from fewsight.workflows.patch_models.encoders import USUAL_ENLARGEMENT, PatchSource
from fewsight.workflows.patch_models.fitting import PatchTask

_ENLARGEMENTS = (3.0, 2.5, USUAL_ENLARGEMENT, 1.5, 1.0)
_ZOOM_FOR_MASKS = 1.6
_ZOOM_FOR_ANOMALIES = 1.05
"""Beyond the usual enlargement, the images are not seen at more than these times their own size."""
_AMPLE_GOOD_IMAGES = 60
_AMPLE_MASKS = 30
_AMPLE_TEST_IMAGES = 200
_FEWEST_IMAGES = 20
_MOST_VIEWS = 10
_VIEWS_WORTH_HAVING = 120
_SHARE_FOR_HEADS = 0.25
_FEWEST_STEPS = 150
_MOST_STEPS = 2000
# What is done for each image besides the networks, as FLOPs at their speed.
_FLOPS_FOR_A_PIXEL = 2e4
_FLOPS_FOR_AN_INPUT_PIXEL = 1e5
_FLOPS_FOR_THE_BASELINE = 1e10
_HEAD_SLOWNESS = 5.0
_USUAL_HYPERCOLUMN = 1400


class Effort(NamedTuple):
    """What a run has time for."""

    size: tuple[int, int]
    train: int
    test: int
    views: int
    steps: int
    seconds_an_image: float


@dataclass(frozen=True)
class EffortPlanner:
    """Arithmetic on counts and a speed, with no label or clock in sight."""

    source: PatchSource
    task: PatchTask
    speed: float
    """In FLOPs a second."""

    def effort(self, seconds: float, steps: int | None = None) -> Effort:
        """Return the largest size at which ample images fit in the time, and then as many as do.

        Args:
            steps: Of the head, where the budget is a count.
        """
        task = self.task
        fits = 0 if isinstance(task.target, Anomalies) else 1 + len(task.folds)
        each_step = _HEAD_SLOWNESS * fits * training_flops(_USUAL_HYPERCOLUMN, 1) / self.speed
        if steps is None:
            steps = int(
                np.clip(_SHARE_FOR_HEADS * seconds / max(each_step, 1e-9), _FEWEST_STEPS, _MOST_STEPS)
            )
        seconds -= steps * each_step
        # A mask is learned from in two views, and in cross-validation it is seen once more.
        passes = 1 if isinstance(task.target, Anomalies) else 2 + bool(task.folds)
        ample = min(len(task.train), self._ample())
        tested = min(len(task.test), _AMPLE_TEST_IMAGES)
        sizes = self._sizes()
        size = next(
            (each for each in sizes if (passes * ample + tested) * self._seconds(each) <= seconds), sizes[-1]
        )
        affordable = max(0.0, seconds / self._seconds(size))
        test = min(
            len(task.test),
            max(_FEWEST_IMAGES, int(min(affordable - passes * ample, max(tested, affordable / 2)))),
        )
        train = min(len(task.train), max(min(ample, _FEWEST_IMAGES), int((affordable - test) / passes)))
        test = min(len(task.test), max(test, int(affordable - passes * train)))
        views = int((affordable - test) / train) - bool(task.folds)
        views = int(np.clip(min(views, _VIEWS_WORTH_HAVING // train), 1 + (views > 1), _MOST_VIEWS))
        return Effort(size, train, test, views if fits else 1, steps, self._seconds(size))

    def _ample(self) -> int:
        target = self.task.target
        return (
            max(_AMPLE_GOOD_IMAGES, target.fewest_for_a_promise)
            if isinstance(target, Anomalies)
            else _AMPLE_MASKS
        )

    def _sizes(self) -> list[tuple[int, int]]:
        source = self.source
        if source.fit == "windows":
            return [source.size_at(USUAL_ENLARGEMENT)]
        zoom = _ZOOM_FOR_ANOMALIES if isinstance(self.task.target, Anomalies) else _ZOOM_FOR_MASKS
        most = max(USUAL_ENLARGEMENT, zoom * math.sqrt(math.prod(source.image_size)) / source.usual_side)
        return [source.size_at(min(each, most)) for each in _ENLARGEMENTS]

    def _seconds(self, size: tuple[int, int]) -> float:
        """Return the time for one image."""
        source = self.source
        flops = source.flops(size) + _FLOPS_FOR_THE_BASELINE
        if isinstance(self.task.target, Anomalies) and source.networks:
            backbone = source.networks[0].backbone
            flops += 3 * backbone.token_width * BANK_SIZE * math.prod(size) / 14**2
        else:
            flops += _FLOPS_FOR_AN_INPUT_PIXEL * math.prod(size)
        flops *= source.windows(self.task.train, size)
        return (flops + _FLOPS_FOR_A_PIXEL * math.prod(source.image_size)) / self.speed
