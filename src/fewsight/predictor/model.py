"""What a model is made of: an encoder, a head, a decision rule and a target.

The encoder turns images into features, and the head turns features into scores. The target turns scores
into answers, such as a label and its probability, with what the decision rule fitted on held-out scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.results import ResultRow
from fewsight.data.dataset import Dataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.large_arrays import row_pieces
from fewsight.data.structure import OFF, Structure
from fewsight.encoders.base import Encoder
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.evaluation.outputs import MapTaker, Outputs
from fewsight.heads.base import Head
from fewsight.heads.map_head import MapHead
from fewsight.predictor.decision import DecisionRule
from fewsight.predictor.drift import Reference
from fewsight.predictor.ground_size import GroundSize
from fewsight.targets.base import Target

if TYPE_CHECKING:
    from fewsight.evaluation.patches.mapping import Mapper


@dataclass(frozen=True, eq=False)
class Model:
    """The parts of a model, with what its folder records of it."""

    encoder: Encoder
    head: Head
    """Fitted on the layer of the encoder that the target names."""
    rule: DecisionRule
    target: Target
    caution: str | None = None
    """What users should know of its predictions. It is said whenever they are made."""
    reference: Reference | None = None
    """What batches are tested for drift against."""
    structure: Structure = field(default_factory=Structure)
    """The options that its training data were read by. New images are read by the same."""
    naming_rule: str | None = None
    """A pattern by which the training images' names gave their groups, if there was one."""
    ground_size: GroundSize | None = None
    """How much ground a training image covered, if they were georeferenced."""
    name: str = "the model"
    """That of its folder, which holds the next two beside it."""
    image_table: ImageTable = field(default_factory=ImageTable.empty)
    stored_score: ResultRow | None = None
    lists_its_images: bool = True
    """False for release 0.1.0, whose table lacks the images that only the head learned from."""

    def features(self, dataset: Dataset) -> np.ndarray:
        """Return what the head reads, for images or for a file of their features."""
        features = self.encoder.features(dataset, self.target.layer)
        if self.target.layer == "pooled" and features.shape[1] != self.encoder.width:
            raise FewsightError(
                f"The model was fitted on {self.encoder.width} features an image, and these have "
                f"{features.shape[1]}. Embed the new images with the same encoder."
            )
        return features

    def outputs(self, dataset: Dataset, take_map: MapTaker | None = None) -> Outputs:
        """Return the features and the scores. A model of masks or anomalies also hands over its maps."""
        if self.target.reads_patches:
            return self.mapper().outputs(dataset, take_map)
        features = self.features(dataset)
        return Outputs(features, np.concatenate([*map(self.head.scores, row_pieces(features))]))

    def scores(self, dataset: Dataset) -> np.ndarray:
        """Return the head's scores [n, ...], which the target's metrics read."""
        return self.outputs(dataset).scores

    def mapper(self) -> "Mapper":
        """Return a model of masks or anomalies as what gives its maps."""
        # These import PyTorch, which other models can do without.
        from fewsight.encoders.patches import PatchEncoder
        from fewsight.evaluation.patches.mapping import Mapper

        assert isinstance(self.encoder, PatchEncoder) and isinstance(self.head, MapHead)
        return Mapper(self.encoder, self.head, self.target)


def usual_structure(structure: Structure, ways: Sequence[Preprocessing | None]) -> Structure:
    """Return how a model reads new images. One of grey files takes each as an image, however it is named."""
    scalings = [way.scaling for way in ways if way is not None]
    if scalings and all(scaling.takes_single_files for scaling in scalings):
        return structure.model_copy(update={"channel_pattern": OFF})
    return structure
