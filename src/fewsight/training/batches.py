"""Makes the batch of any step from the seed and the step alone, so that resuming needs no loader state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import numpy as np
import torch

from fewsight.core.memory import is_device_out_of_memory
from fewsight.core.seeds import numpy_generator
from fewsight.core.threads import limited_threads, loaded_libraries
from fewsight.data.io.store import ImageStore
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.geometry import to_device
from fewsight.data.transforms.tensors import as_unit, croppable, sendable, standardise
from fewsight.data.transforms.views import make_views
from fewsight.methods.base import Batch, Method

_IMAGES_SENT_AT_ONCE = 1024


def _beside_workers() -> AbstractContextManager[None]:
    """Leave half the cores to the workers, as OpenMP's threads all wait for any that has lost its core.

    Stored images get the same, so that streaming cannot change a rounding.
    """
    return limited_threads(max(1, torch.get_num_threads() // 2), loaded_libraries("openmp"))


class _Order:
    """Gives the images of any step. Every epoch is a fresh shuffle, without its last partial batch."""

    def __init__(self, images: int, batch_size: int, seed: int) -> None:
        self._images = images
        self._batch_size = batch_size
        self._seed = seed
        self._epoch = -1
        self._shuffled = np.arange(0)

    def rows(self, step: int) -> np.ndarray:
        """Return the images of a step."""
        epoch, place = divmod(step, self._images // self._batch_size)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffled = numpy_generator(self._seed, "order", epoch).permutation(self._images)
        return self._shuffled[place * self._batch_size : (place + 1) * self._batch_size]

    def rows_for(self, method: Method[Any], step: int) -> np.ndarray:
        """Return the images that a method takes at a step."""
        return method.batch_rows(self.rows(step), numpy_generator(self._seed, "rows", step))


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
        self._order = _Order(len(store), batch_size, seed)
        self._next_step = -1
        self._coming: Iterator[tuple[np.ndarray, np.ndarray]] | None = None
        self.resident: torch.Tensor | None = None

    def rows(self, step: int) -> np.ndarray:
        """Return the images of a step."""
        return self._order.rows(step)

    def batch(self, method: Method[Any], step: int, part: slice = slice(None)) -> Batch:
        """Return the batch of a step, or a ``part`` of it, which is exactly what it is within the whole."""
        rows = self._order.rows_for(method, step)[part]
        if self.resident is None:
            images = croppable(self._pixels(rows, method, step, part), self.scaling, self.device, self.dtype)
        else:
            images = as_unit(self.resident.index_select(0, to_device(rows, self.device)), self.dtype)
        rngs = [numpy_generator(self.seed, "view", step, index) for index in range(len(method.views))]
        with _beside_workers() if images.dtype == torch.uint8 else nullcontext():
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
        images = len(self.store)
        if first.nbytes * images > most_bytes:
            return
        try:
            resident = first.new_empty(images, *first.shape[1:])
            for start in range(0, images, _IMAGES_SENT_AT_ONCE):
                stop = min(images, start + _IMAGES_SENT_AT_ONCE)
                resident[start:stop] = piece(np.arange(start, stop))
        except RuntimeError as error:
            # Another program may have taken the memory since it was measured. The batches are the same.
            if not is_device_out_of_memory(error):
                raise
        else:
            self.resident = resident

    def _pixels(self, rows: np.ndarray, method: Method[Any], step: int, part: slice) -> np.ndarray:
        """Return a step's images. While steps follow each other, streamed ones are decoded ahead."""
        is_in_turn = step == self._next_step
        self._next_step = step + 1
        if self.store.streamed_parts and is_in_turn:
            if self._coming is None:
                # With an order of its own it does not refer to this feed, so its workers end with the feed.
                order = _Order(len(self.store), self.batch_size, self.seed)
                batches = (order.rows_for(method, each)[part] for each in count(step))
                self._coming = self.store.stream(batches, len(rows))
            foreseen, pixels = next(self._coming)
            # A plugin's method may choose its images by what it has learned since.
            if np.array_equal(foreseen, rows):
                return pixels
        else:
            self._coming = None
        return self.store.take(rows)
