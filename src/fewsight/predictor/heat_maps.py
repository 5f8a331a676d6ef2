"""Where in an image the evidence for a model's answer lies.

For a head on pooled features it is a class activation map ("Learning Deep Features for Discriminative
Localization"): the head's slope at the image's features is applied to the patches that they were pooled from.
"""

from collections.abc import Iterator

import numpy as np
import torch

from fewsight.core.errors import FewsightError
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.transforms.windows import mosaic
from fewsight.encoders.fusion import FusedEncoder, width_when_fused
from fewsight.predictor.model import Model

_COOLEST = 0.6
_HOTTEST = 1.4
"""Of the threshold on anomalies, which so lies in the middle of the colours."""


def anomaly_levels(distances: np.ndarray, threshold: float) -> np.ndarray:
    """Return uint8 on one scale for all images. Beyond the hottest, it is stretched to keep the peak."""
    relative = distances / threshold
    above = 0.5 + 0.5 * (relative - 1) / (max(_HOTTEST, relative.max()) - 1)
    below = 0.5 * (relative - _COOLEST) / (1 - _COOLEST)
    return (255 * np.where(relative > 1, above, below).clip(0, 1)).round().astype(np.uint8)


def has_heat_maps(model: Model) -> bool:
    """Tell whether a head on pooled features can be followed back to the image, through networks."""
    try:
        model.head.as_module()
        for part in model.encoder.parts:
            part.module()
    except FewsightError:
        return False
    ways = [part.preprocessing for part in model.encoder.parts]
    return model.target.layer == "pooled" and all(way is not None and way.processor is None for way in ways)


def heat_maps(model: Model, images: ImageDataset, features: np.ndarray) -> Iterator[np.ndarray]:
    """Yield [H, W] uint8 for each image with these pooled ``features``, in which its own peak is 255."""
    parts = model.encoder.parts
    is_fused = isinstance(model.encoder, FusedEncoder)
    ends = np.cumsum([width_when_fused(part) if is_fused else part.width for part in parts])
    adapted = [part.as_read(images) for part in parts]
    head = model.head.as_module().requires_grad_(False)
    for row, shape in enumerate(map(tuple, images.sizes.tolist())):
        with torch.enable_grad():
            own = torch.tensor(features[[row]], dtype=torch.float32, requires_grad=True)
            (slopes,) = torch.autograd.grad(model.target.to_explain(head(own)[0]), own)
        heat = np.zeros(shape, np.float32)
        for part, seen, weights in zip(parts, adapted, np.split(slopes[0].numpy(), ends[:-1]), strict=True):
            preprocessing = part.preprocessing
            assert preprocessing is not None
            windows = preprocessing.windows(seen.read(row))
            maps = np.concatenate([part.evidence(window[None], weights) for window in windows])[:, None]
            rows, columns = preprocessing.ways_back(shape, maps.shape[-2:])
            heat += rows @ mosaic(maps, shape, preprocessing.size, preprocessing.fit)[0] @ columns.T
        yield (255 * (heat.clip(min=0) / max(float(heat.max()), 1e-30))).round().astype(np.uint8)
