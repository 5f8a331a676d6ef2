"""Embedding in smaller batches when memory runs out."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fewsight.core.memory import is_out_of_memory
from fewsight.core.messages import say


class ShrinkingBatches:
    """Calls ``work`` on a batch in parts, whose size is halved for good each time that one does not fit.

    If a single image does not fit, the error is raised.
    """

    def __init__(self, work: Callable[[Any], np.ndarray], size: int) -> None:
        self._work = work
        self._size = size

    def __call__(self, batch: Any) -> np.ndarray:
        results = []
        start = 0
        while start < len(batch):
            part = batch[start : start + self._size]
            try:
                results.append(self._work(part))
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
        return results[0] if len(results) == 1 else np.concatenate(results)
