"""Features kept on disk for each image, so that no image is embedded twice however the images are grouped."""

from collections.abc import Callable, Iterator

import numpy as np

from fewsight.core.errors import MachineFault
from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.keyed_store import MappedArrays, open_store
from fewsight.data.io.large_arrays import stacked
from fewsight.data.io.room import LIMIT_VARIABLE, lack_of_room, make_room
from fewsight.encoders.preprocessing import batch_rows

_BYTES_READ_AT_ONCE = 2**24


def cached_features(
    name: str, images: ImageDataset, embed: Callable[[ImageDataset], Iterator[np.ndarray]]
) -> np.ndarray:
    """Return the features of ``images``. Those that the entry ``name`` lacks come from ``embed``, in batches.

    ``name`` must change with anything but the images that changes the features.
    """
    keys = images.pixel_keys()
    try:
        stored = _stored_features(name, keys, images, embed)
    except MachineFault as fault:
        # A fault in reading the images comes again here, and then stops the command.
        features = stacked(embed(images), len(images))
        notify(f"Features are not being cached. {fault}", kind="features not cached")
        return features
    rows_at_once = max(1, _BYTES_READ_AT_ONCE // stored.take(np.arange(1)).nbytes)
    return stacked(map(stored.take, batch_rows(len(keys), rows_at_once)), len(keys))


def _stored_features(
    name: str, keys: np.ndarray, images: ImageDataset, embed: Callable[[ImageDataset], Iterator[np.ndarray]]
) -> MappedArrays:
    with open_store("features", name) as store:
        missing = store.missing(keys)
        done = 0
        for batch in embed(images.subset(missing)) if len(missing) else ():
            size = len(missing) * batch[0].nbytes
            if not done and not make_room(size):
                raise MachineFault(f"They {lack_of_room(size)}. {LIMIT_VARIABLE} sets its limit.")
            store.add_arrays(keys[missing[done : done + len(batch)]], batch)
            done += len(batch)
        return store.read_arrays(keys)


def add_to_cache(name: str, keys: np.ndarray, features: np.ndarray) -> None:
    """Give the entry ``name`` those of these features that it lacks, by their images' pixel ``keys``."""
    with open_store("features", name) as store:
        missing = store.missing(keys)
        if len(missing):
            store.add_arrays(keys[missing], features[missing])
            store.flush()
