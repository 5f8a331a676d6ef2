"""How many images a network embeds at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fewsight.core.devices import free_memory
from fewsight.core.memory import is_out_of_memory
from fewsight.core.messages import say

# Small batches stay in a CPU's cache; large ones keep an accelerator busy.
_VALUES_AT_ONCE = {"cpu": 2**19, "cuda": 2**25, "mps": 2**22}
# A block holds about 16 float32 tensors the size of its input, and half of the memory is left alone.
_BYTES_FOR_A_VALUE = 128
_FEWEST_IMAGES = 4


def batch_size_for(values: int, device: torch.device) -> int:
    """Return the batch size for a network that passes so many ``values`` of an image from layer to layer."""
    most = _VALUES_AT_ONCE[device.type]
    free = free_memory(device)
    # A power of two, so that a little more or less free memory does not change the rounding of features.
    while free is not None and most > values and most * _BYTES_FOR_A_VALUE > free:
        most //= 2
    return max(_FEWEST_IMAGES, most // values)


class ShrinkingBatches:
    """Runs a network on a batch in parts, whose size is halved for good each time that one does not fit.

    If a single image does not fit, the error is raised.
    """

    def __init__(
        self, prepare: Callable[[Any], Any], read: Callable[[Any], dict[str, torch.Tensor]], size: int
    ) -> None:
        self._prepare = prepare
        self._read = read
        self._size = size

    def __call__(self, batch: Any) -> dict[str, np.ndarray]:
        results = []
        start = 0
        while start < len(batch):
            part = batch[start : start + self._size]
            try:
                results.append(self._encode(part))
                start += len(part)
                continue
            except (MemoryError, RuntimeError) as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
            # Only here has the error let go of the tensors in its traceback.
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            self._size = len(part) // 2
            say(f"Memory ran out, so images are now embedded {self._size} at a time.")
        # This copies even a single part, or each class token would keep its whole batch of tokens alive.
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    @torch.inference_mode()
    def _encode(self, part: Any) -> dict[str, np.ndarray]:
        return {
            name: values.float().cpu().numpy() for name, values in self._read(self._prepare(part)).items()
        }
