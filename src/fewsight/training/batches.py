"""Makes the batch of any step from the seed and the step alone, so that resuming needs no loader state."""

from typing import Any

import numpy as np
import torch

from fewsight.core.memory import is_device_out_of_memory
from fewsight.core.seeds import numpy_generator
from fewsight.data.io.store import ImageStore
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.geometry import to_device
from fewsight.data.transforms.tensors import as_unit, sendable, standardise
from fewsight.data.transforms.views import make_views
from fewsight.methods.base import Batch, Method

_IMAGES_SENT_AT_ONCE = 1024


class BatchFeed:
    """Draws each step's images, and makes their views. ``dtype`` is what 8-bit images are cropped in."""

    def __init__(
        self,
        store: ImageStore,
        labels: np.ndarray,
        scaling: PixelScaling,
        batch_size: int,
        seed: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.store = store
        self.labels = labels
        self.scaling = scaling
        self.batch_size = batch_size
        self.seed = seed
        self.device = device
        self.dtype = dtype
        self._epoch = -1
        self._order = np.arange(0)
        self.resident: torch.Tensor | None = None

    def rows(self, step: int) -> np.ndarray:
        """Return the images of a step. Every epoch is a fresh shuffle, without its last partial batch."""
        epoch, place = divmod(step, len(self.store) // self.batch_size)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = numpy_generator(self.seed, "order", epoch).permutation(len(self.store))
        return self._order[place * self.batch_size : (place + 1) * self.batch_size]

    def batch(self, method: Method[Any], step: int, part: slice = slice(None)) -> Batch:
        """Return the batch of a step, or a ``part`` of it, which is exactly what it is within the whole."""
        rows = method.batch_rows(self.rows(step), numpy_generator(self.seed, "rows", step))[part]
        images = self._images(rows)
        rngs = [numpy_generator(self.seed, "view", step, index) for index in range(len(method.views))]
        made = make_views(method.views, images, rngs, self.batch_size, part)
        views = [standardise(view, self.scaling) for view in made]
        drawn = method.draw(self.batch_size, numpy_generator(self.seed, "draw", step))
        moved = {name: to_device(values[part], self.device) for name, values in drawn.items()}
        masks = {name: values[part] for name, values in drawn.items() if values.dtype == bool}
        counts = {name: mask.reshape(len(rows), -1).sum(axis=1) for name, mask in masks.items()}
        labels = to_device(self.labels[rows], self.device)
        return Batch(views, labels, moved, to_device(rows, self.device), counts)

    def make_resident(self, most_bytes: float) -> None:
        """Keep every image on the device, if they take no more than this."""

        def piece(rows: np.ndarray) -> torch.Tensor:
            return sendable(self.store.take(rows), self.scaling, self.device)

        first = piece(np.arange(1))
        count = len(self.store)
        if first.nbytes * count > most_bytes:
            return
        try:
            resident = first.new_empty(count, *first.shape[1:])
            for start in range(0, count, _IMAGES_SENT_AT_ONCE):
                stop = min(count, start + _IMAGES_SENT_AT_ONCE)
                resident[start:stop] = piece(np.arange(start, stop))
        except RuntimeError as error:
            # Another program may have taken the memory since it was measured. The batches are the same.
            if not is_device_out_of_memory(error):
                raise
        else:
            self.resident = resident

    def _images(self, rows: np.ndarray) -> torch.Tensor:
        if self.resident is None:
            return as_unit(sendable(self.store.take(rows), self.scaling, self.device), self.dtype)
        return as_unit(self.resident.index_select(0, to_device(rows, self.device)), self.dtype)
