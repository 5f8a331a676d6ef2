"""The features of a run's images, kept in its folder so that an update embeds only what is new.

The cache holds them too, but may be cleared or on another machine by then.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from fewsight.core.errors import MachineFault
from fewsight.core.messages import notify
from fewsight.core.outputs import Ledger, check_stays_inside, file_hash, write_bytes
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder
from fewsight.encoders.feature_cache import add_to_cache
from fewsight.encoders.fusion import FusedEncoder, layer_to_fuse

FEATURES_FILE = "features.safetensors"
_MOST_BYTES = 2**28
_HASHES = "content_hashes"


def save_features(folder: Path, encoder: Encoder, sets: Sequence[ImageDataset]) -> None:
    """Write the pooled features of these images, which the cache holds. Earlier ``sets`` have room first."""
    room = _MOST_BYTES // (4 * encoder.width)
    kept: list[ImageDataset] = []
    for images in sets:
        sample = images.sample(room - sum(len(each) for each in kept))
        if len(sample):
            kept.append(sample)
    if not kept or not _cached_layers(encoder):
        return
    arrays = {_HASHES: np.concatenate([images.content_hashes for images in kept])}
    for part, layer in _cached_layers(encoder):
        entry = part.cache_entry(layer)
        arrays[f"{entry} keys"] = np.concatenate([part.as_read(images).pixel_keys() for images in kept])
        arrays[entry] = np.concatenate([part.features(images, layer) for images in kept])
    write_bytes(folder / FEATURES_FILE, safetensors.numpy.save(arrays))


def restore_features(folder: Path, encoder: Encoder) -> np.ndarray:
    """Put the features that ``folder`` keeps into the cache, and return their images' content hashes."""
    path = folder / FEATURES_FILE
    nothing = np.zeros(0, np.uint64)
    if not path.exists():
        return nothing
    check_stays_inside(path, folder)
    if file_hash(path) not in Ledger.inside(folder).versions(path):
        notify(
            f"{path} is not the file that fewsight wrote there, so its features are not used.",
            kind="the earlier features were not used",
        )
        return nothing
    arrays = safetensors.numpy.load_file(path)
    for part, layer in _cached_layers(encoder):
        # A part that computes in another precision here has another entry.
        entry = part.cache_entry(layer)
        if entry not in arrays:
            return nothing
        try:
            add_to_cache(entry, arrays[f"{entry} keys"], arrays[entry])
        except MachineFault:
            # The first embedding says that there is no cache.
            return nothing
    return arrays[_HASHES]


def _cached_layers(encoder: Encoder) -> list[tuple[Encoder, str]]:
    """Return each part that takes time to run, with the layer that is read of it."""
    is_fused = isinstance(encoder, FusedEncoder)
    parts = [part for part in encoder.parts if part.is_cached and part.parameter_count]
    return [(part, layer_to_fuse(part) if is_fused else "pooled") for part in parts]
