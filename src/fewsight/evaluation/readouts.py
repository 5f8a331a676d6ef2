"""What a protocol reads from an encoder: pooled features, the last four blocks, or the token map."""

from functools import partial

import numpy as np
import psutil

from fewsight.core.errors import FewsightError
from fewsight.core.seeds import numpy_generator
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.transforms.views import View, ViewsConfig
from fewsight.encoders.base import Encoder
from fewsight.encoders.cache import features
from fewsight.encoders.network import NetworkEncoder, Readout
from fewsight.evaluation.protocols import PROTOCOLS

_READOUTS: dict[str, Readout] = {
    "pooled": lambda backbone, images: backbone.pooled(images),
    "last4": lambda backbone, images: backbone.last_pooled(images, 4),
    "tokens": lambda backbone, images: backbone.probe_tokens(images),
}
# Tokens are held once whole, once for the rows being fitted, and once more for a label subset.
_COPIES_OF_TOKENS = 3


def obstacle(encoder: Encoder | None, protocol: str, crops: bool) -> str | None:
    """Why ``protocol`` cannot score this encoder; ``None`` stands for features from a file."""
    needs = PROTOCOLS[protocol]
    if isinstance(encoder, NetworkEncoder):
        return None
    if needs.reads == "last4" or (crops and needs.takes_crops):
        return f"{'probe.crops' if crops else 'it'} needs a backbone that fewsight trained, or random"
    if needs.reads == "tokens" and not hasattr(encoder, "tokens"):
        return "it needs a network's token map"
    return None


def read(encoder: Encoder | None, items: Dataset, reads: str) -> np.ndarray:
    if isinstance(items, FeatureDataset):
        return items.features
    assert encoder is not None and isinstance(items, ImageDataset)
    if reads == "pooled":
        return features(encoder, items)
    if isinstance(encoder, NetworkEncoder):
        readout = partial(encoder.read_out, readout=_READOUTS[reads])
    else:
        readout = getattr(encoder, reads)
    needed = _COPIES_OF_TOKENS * len(items) * readout(items.subset([0])).nbytes
    if needed > psutil.virtual_memory().available:
        raise FewsightError(
            f"The token maps of {len(items)} images from {encoder.name} need about {needed / 2**30:.0f} GiB, "
            "more than is free. Use fewer with --set probe.bank_limit=N, or another protocol."
        )
    return readout(items)


def read_cropped(
    encoder: NetworkEncoder, images: ImageDataset, reads: str, area: float, seed: int, epoch: int
) -> np.ndarray:
    """The readout of one random resized crop and flip of each image."""
    size = encoder.backbone.config.size
    view = View(ViewsConfig(jitter=0, grey=0), size, size, (area, 1.0), blur=0, solarise=0)
    cut = partial(view, rng=numpy_generator(seed, "probe crops", epoch))
    source_size = max(size, min(2 * size, int(np.median(images.sizes.min(axis=1)))))
    return encoder.read_out(images, _READOUTS[reads], cut, source_size)
