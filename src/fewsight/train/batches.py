"""The batch of any step, from the seed and the step alone, so that resuming needs no loader state."""

from typing import Any

import numpy as np
import torch

from fewsight.core.seeds import numpy_generator
from fewsight.data.scaling import PixelScaling
from fewsight.data.store import ImageStore
from fewsight.data.views_input import standardise, unit_images
from fewsight.methods.base import Batch, Method


class BatchFeed:
    def __init__(
        self,
        store: ImageStore,
        labels: np.ndarray,
        scaling: PixelScaling,
        batch_size: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.store, self.labels, self.scaling = store, labels, scaling
        self.batch_size, self.seed, self.device = batch_size, seed, device
        self._epoch, self._order = -1, np.arange(0)

    def rows(self, step: int) -> np.ndarray:
        """Every epoch is a fresh shuffle, without its last partial batch."""
        epoch, place = divmod(step, len(self.store) // self.batch_size)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = numpy_generator(self.seed, "order", epoch).permutation(len(self.store))
        return self._order[place * self.batch_size : (place + 1) * self.batch_size]

    def batch(self, method: Method[Any], step: int) -> Batch:
        rows = self.rows(step)
        images = unit_images(self.store.take(rows), self.scaling, self.device)
        views = [
            standardise(view(images, numpy_generator(self.seed, "view", step, index)), self.scaling)
            for index, view in enumerate(method.views)
        ]
        drawn = method.draw(len(rows), numpy_generator(self.seed, "draw", step))
        moved = {name: self._moved(values) for name, values in drawn.items()}
        return Batch(views, self._moved(self.labels[rows]), moved, self._moved(rows))

    def _moved(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device)
