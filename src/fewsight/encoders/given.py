"""Features that were made elsewhere, as an encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples
from fewsight.core.records import read_record
from fewsight.core.results import Record
from fewsight.core.run_folder import ENCODER_FILE
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import EncoderStamp, FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.stored_features import read_features
from fewsight.encoders.base import ENCODERS, Encoder


class _StoredFeatures(Record):
    kind: str
    name: str
    width: int
    made_by: EncoderStamp | None


@dataclass(eq=False)
class GivenFeatures(Encoder):
    """Stands for whatever made a file of features. It passes such features on, and cannot embed images."""

    kind = "given"
    is_cached = False
    reads_images = False

    name: str
    width: int
    made_by: EncoderStamp | None = None
    """What made the features, if their file says."""
    source: FeatureDataset | None = None
    """The features that a command was given. They are never stored with a model."""

    @classmethod
    def of(cls, dataset: FeatureDataset, name: str = "features") -> Self:
        """Return the encoder of a data set that holds features."""
        return cls(name, dataset.features.shape[1], dataset.encoder, dataset)

    @staticmethod
    def read(spec: str | Path) -> "GivenFeatures":
        """Return the encoder that gives each row of another data set the features of its path in a file."""
        return _FeaturesByPath.of(read_features(Path(spec).expanduser()), str(spec))

    def fingerprint(self) -> str:
        return "given features" if self.made_by is None else self.made_by.fingerprint

    def stamp(self, images: ImageDataset | None = None) -> EncoderStamp | None:
        return self.made_by

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        raise FewsightError(
            "The model was made from a file of features, so it has no encoder for images. Embed the new "
            "images in the same way, and give their .npz."
        )

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        # The command that was given the features needs no check that they are their own.
        if self.source is not None and isinstance(dataset, FeatureDataset) and layer == "pooled":
            return dataset.features
        return super().features(dataset, layer)

    def settings(self) -> dict[str, Any]:
        made_by = None if self.made_by is None else self.made_by.model_dump(mode="json")
        return {"name": self.name, "width": self.width, "made_by": made_by}

    @classmethod
    def load(cls, folder: Path, device: object) -> Self:
        stored = read_record(folder / ENCODER_FILE, _StoredFeatures)
        return cls(stored.name, stored.width, stored.made_by)


class _FeaturesByPath(GivenFeatures):
    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        assert self.source is not None
        rows = {path: row for row, path in enumerate(self.source.paths)}
        absent = [path for path in dataset.paths if path not in rows]
        if absent:
            raise FewsightError(
                f"{self.name} has no features for {counted(len(absent), 'image')} of {dataset.name} "
                f"({examples(absent)}). Give it a 'paths' array with the same names."
            )
        return super().features(self.source.subset([rows[path] for path in dataset.paths]), layer)


ENCODERS["given"] = GivenFeatures
