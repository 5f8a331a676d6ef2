"""Features kept on disk, by encoder and data fingerprint."""

import hashlib
from contextlib import suppress

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress, without_progress
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.cache import entry_path, write_entry
from fewsight.data.io.survey import scratch_file
from fewsight.encoders.base import Encoder

_IMAGES_IN_A_PIECE = 2000


def features(encoder: Encoder, images: ImageDataset) -> np.ndarray:
    """[n, D] finite float32 features."""
    scaling = getattr(encoder, "scaling", None)
    if scaling is not None:
        images = scaling.adapt(images)
    fingerprint = encoder.fingerprint() if getattr(encoder, "is_cached", True) else None
    if fingerprint is None:
        return _checked(encoder, images)
    identity = f"{fingerprint} {images.pixels_fingerprint()}"
    path = entry_path("features", f"{hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()}.npy")
    # A missing or damaged entry is simply made again.
    with suppress(OSError, ValueError, EOFError):
        return np.load(path, allow_pickle=False)
    embedded = _checked(encoder, images)
    if not write_entry(path, lambda file: np.save(file, embedded)):
        notify(
            f"Features are not being cached, because {path.parent} cannot be written.",
            kind="features not cached",
        )
    return embedded


def features_in_pieces(encoder: Encoder, images: ImageDataset) -> np.ndarray:
    """As :func:`features`, but a stopped command loses little, and a large matrix stays on disk."""
    pieces = np.array_split(np.arange(len(images)), -(-len(images) // _IMAGES_IN_A_PIECE))
    first = features(encoder, images.subset(pieces[0]))
    if len(pieces) == 1:
        return first
    with (
        scratch_file() as file,
        progress(f"Embedding with {encoder.name}", len(images), len(first)) as advance,
    ):
        file.write(first.tobytes())
        for rows in pieces[1:]:
            with without_progress():
                file.write(features(encoder, images.subset(rows)).tobytes())
            advance(len(rows))
        file.flush()
        return np.asarray(np.memmap(file, np.float32, "c", shape=(len(images), first.shape[1])))


def _checked(encoder: Encoder, images: ImageDataset) -> np.ndarray:
    embedded = encoder.embed(images)
    broken = np.flatnonzero(~np.isfinite(embedded).all(axis=1))
    if len(broken):
        raise FewsightError(
            f"The encoder '{encoder.name}' gives non-finite features for {len(broken)} images, such as "
            f"{images.paths[broken[0]]}. Its weights have diverged: train again with a lower optim.lr."
        )
    return embedded
