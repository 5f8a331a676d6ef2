"""A graph from ``graphs``, run by ONNX Runtime. Nothing here imports PyTorch."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fewsight.core.threads import map_in_threads, worker_count
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.preprocessing import Preprocessing

_IMAGES_IN_A_TASK = 4
_ERRORS_ONLY = 3


def runtime_works() -> bool:
    """Tell whether ONNX Runtime can be imported. An installed one may lack a library of the system's."""
    try:
        import onnxruntime  # noqa: F401
    except ImportError:
        return False
    return True


class RuntimeNetwork:
    """Embeds each image apart, so that in int8 its features do not depend on the others in its batch."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the sessions behind, which cannot be pickled."""
        return RuntimeNetwork, (self.model,)

    def batches(
        self, images: ImageDataset, preprocessing: Preprocessing, width: int
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield all that the graph gives as ``multilayer``, and its first ``width`` columns as ``pooled``.

        Each core takes images of its own, and never waits for another between operations. This thread
        reads the next ones meanwhile. A single image gets all the cores.
        """
        cores = worker_count()
        lanes = min(cores, len(images))

        def embed(pixels: Any) -> dict[str, np.ndarray]:
            inputs = preprocessing.input_array(pixels)
            features = self.features(inputs, threads=cores if lanes == 1 else 1)
            return {"pooled": features[:, :width], "multilayer": features}

        task_size = min(_IMAGES_IN_A_TASK, len(images) // lanes)
        tasks = preprocessing.pixels(preprocessing.adapt(images), task_size)
        return map(embed, tasks) if lanes == 1 else map_in_threads(embed, tasks, lanes, ahead=4 * lanes)

    def of_pixels(self, pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
        """Return [B, D] for pixels that have the input's size already, with a share of them on each core."""
        lanes = min(worker_count(), len(pixels))
        shares = np.array_split(preprocessing.input_array(pixels), lanes)
        return np.concatenate(
            list(map_in_threads(partial(self.features, threads=1), shares, lanes, ahead=lanes))
        )

    def features(self, inputs: np.ndarray, threads: int) -> np.ndarray:
        """Return [B, D] for standardised images [B, C, S, S]. Several threads may call it at once."""
        session = self.session(threads)
        return np.concatenate([session.run(None, {"image": image[None]})[0] for image in inputs])

    def session(self, threads: int) -> Any:
        """Return the session that computes on so many threads, which is made when first asked for."""
        import onnxruntime

        with self._lock:
            if threads not in self._sessions:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = threads
                options.log_severity_level = _ERRORS_ONLY
                # Idle threads would otherwise keep a core busy after each image.
                options.add_session_config_entry("session.force_spinning_stop", "1")
                self._sessions[threads] = onnxruntime.InferenceSession(
                    self.model, options, providers=["CPUExecutionProvider"]
                )
            return self._sessions[threads]
