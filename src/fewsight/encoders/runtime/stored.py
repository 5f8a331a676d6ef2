"""A copy of a small encoder as a graph beside its weights, with which ``predict`` starts without PyTorch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from fewsight.core.outputs import write_bytes
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.core.run_folder import GRAPH_DESCRIPTION_FILE, GRAPH_FILE
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import Encoder, Precision
from fewsight.encoders.preprocessing import Crop, Preprocessing
from fewsight.encoders.runtime.network import RuntimeNetwork, runtime_works

# Beyond this, loading the weights takes as long as importing PyTorch, and the copy would only take up room.
_MOST_BYTES = 2**26


class _GraphDescription(Record):
    width: int
    precision: Precision
    size: tuple[int, int]
    scaling: PixelScaling
    fit: Fit
    crop: Crop | None
    inner_widths: tuple[int, ...] = ()


def save_graph_beside(encoder: Encoder, folder: Path) -> None:
    """Write the encoder's graph into its output folder, if it has one that is small enough."""
    bytes_per_weight = 1 if encoder.precision == "int8" else 4
    preprocessing = encoder.preprocessing
    if preprocessing is None or encoder.parameter_count * bytes_per_weight > _MOST_BYTES:
        return
    graph = encoder.runtime_graph()
    if graph is None:
        return
    write_bytes(folder / GRAPH_FILE, graph)
    description = _GraphDescription(
        width=encoder.width,
        inner_widths=encoder.inner_widths,
        precision=encoder.precision,
        **{name: getattr(preprocessing, name) for name in ("size", "scaling", "fit", "crop")},
    )
    write_record(folder / GRAPH_DESCRIPTION_FILE, description)


class GraphEncoder(Encoder):
    """Gives the features of a stored encoder that heads read, and does nothing else that the encoder can."""

    kind = "graph"
    is_cached = False
    preprocessing: Preprocessing

    def __init__(self, name: str, description: _GraphDescription, graph: bytes) -> None:
        self.name = name
        self.width = description.width
        self.inner_widths = description.inner_widths
        self.layers = ("pooled", "multilayer") if self.inner_widths else ("pooled",)
        self.precision = description.precision
        self.preprocessing = Preprocessing(
            description.size, description.scaling, description.fit, crop=description.crop
        )
        self._network = RuntimeNetwork(graph)

    @classmethod
    def find(cls, folder: Path, precision: Precision) -> Self | None:
        """Return the graph in an output folder, if there is one in this precision and it can be run."""
        files = (folder / GRAPH_DESCRIPTION_FILE, folder / GRAPH_FILE)
        if not all(map(Path.is_file, files)) or not runtime_works():
            return None
        description = read_record(files[0], _GraphDescription)
        return (
            cls(str(folder), description, files[1].read_bytes())
            if description.precision == precision
            else None
        )

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        return self._network.batches(images, self.preprocessing, self.width)
