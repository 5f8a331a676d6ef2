"""Fits the layers of a :class:`PatchNet` that no gradient trains: its first whitening and its projection."""

from collections.abc import Iterator

import numpy as np
import torch

from fewsight.core.seeds import numpy_generator
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.transforms.tensors import unit_images
from fewsight.data.transforms.views import ViewsConfig
from fewsight.encoders.preprocessing import Preprocessing, batch_rows
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.invariance import invariant_projection
from fewsight.nn.patch_net import PatchNet

_MOST_PAIRS = 8000
_MOST_PAIRS_OF_AN_IMAGE = 8
_MOST_PAIRS_FOR_A_FEATURE = 5
_IMAGES_FOR_PATCHES = 512
_BATCH = 128
_FLOPS_TO_SOLVE = 20
"""Times the cube of the width. An eigendecomposition runs far below the speed of a product."""
# Milder than those of training, so that the features keep where things are and what colour they have.
_VIEWS = ViewsConfig(
    global_area=(0.7, 1.0),
    brightness=0.1,
    contrast=0.1,
    saturation=0.1,
    hue=0.0,
    grey=0.0,
    blur=(0.0, 0.0, 0.0),
    solarise=(0.0, 0.0, 0.0),
)


def fit_input(backbone: Backbone, preprocessing: Preprocessing, images: ImageDataset) -> None:
    """Whiten the patches of an untrained network that has such a layer."""
    if isinstance(backbone, PatchNet):
        sample = preprocessing.adapt(images.sample(_IMAGES_FOR_PATCHES))
        pixels = np.concatenate(list(preprocessing.pixels(sample, _BATCH)))
        backbone.fit_input(preprocessing.inputs(pixels, torch.device("cpu"), torch.float32))


def _pairs_to_fit_on(images: int, features: int) -> int:
    """Return on how many pairs of views a projection of so many features is fitted."""
    return min(_MOST_PAIRS, _MOST_PAIRS_OF_AN_IMAGE * images, _MOST_PAIRS_FOR_A_FEATURE * features)


def projection_flops(config: BackboneConfig, bands: int, images: int) -> float:
    """Return the FLOPs that :func:`fit_projection` is worth, at the speed of a network in float32."""
    with torch.device("meta"):
        backbone = build_backbone(config, bands, 0)
    if not isinstance(backbone, PatchNet) or backbone.projection is None:
        return 0.0
    read = backbone.projection.in_features
    pairs = _pairs_to_fit_on(images, read)
    return pairs * 4 * (backbone.stage_macs(config.size) + read**2) + _FLOPS_TO_SOLVE * read**3


@torch.no_grad()
def fit_projection(
    backbone: Backbone, preprocessing: Preprocessing, images: ImageDataset, device: torch.device
) -> None:
    """Set the projection of a network that has one, from pairs of views of the ``images``."""
    if not isinstance(backbone, PatchNet) or backbone.projection is None:
        return
    size = backbone.config.size
    count = _pairs_to_fit_on(len(images), backbone.projection.in_features)
    store = preprocessing.adapt(images.sample(count)).store(size, preprocessing.fit)
    ignores = backbone.config.ignores
    symmetries = {"flip": 0.5 * ("flip" in ignores), "quarter_turns": "quarter_turns" in ignores}
    (view,) = _VIEWS.model_copy(update=symmetries).global_views(size, 1)
    rng = numpy_generator(0, "projection")

    def pairs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for rows in batch_rows(count, _BATCH):
            whole = unit_images(store.take(rows % len(store)), preprocessing.scaling, device)
            first, second = (
                backbone.unprojected(preprocessing.standardise(view(whole, rng))) for _ in range(2)
            )
            yield first, second

    backbone.projection.load_state_dict(invariant_projection(pairs(), backbone.width))
