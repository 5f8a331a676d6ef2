"""Images handed over from Python: arrays, tensors, lists of paths or images, and torch data sets."""

import bisect
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.data.decoding.files import as_unreadable, has_image_suffix, read_file
from fewsight.data.decoding.picture import Picture, Unreadable, to_picture
from fewsight.data.decoding.pillow_images import from_pillow
from fewsight.data.listing import Files, Listing
from fewsight.data.names import as_text, unique_names

_ACCEPTED = "a path, an array of images, a list of paths or images, (images, labels) or a torch data set"


def list_objects(data: Any) -> Listing:
    if isinstance(data, tuple) and len(data) == 2 and _is_column(data[1]) and not _is_single(data[0]):
        listing, labels = list_objects(data[0]), [_label(label) for label in data[1]]
        if len(labels) != len(listing.paths):
            raise FewsightError(
                f"There are {len(listing.paths):,} images and {len(labels):,} labels. Give one for each "
                "image, with None for no label."
            )
        return replace(listing, labels=labels)

    items = _indexable(data)
    if isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items):
        files = [str(Path(item).expanduser().absolute()) for item in items]
        location = hashlib.sha256(ascii(files).encode()).hexdigest()
        return Listing(
            Files(Path(), files, location), unique_names([Path(item).as_posix() for item in items])
        )
    source = _Items(items, [None] * len(items))
    return Listing(source, [str(row) for row in range(len(items))], source.labels)


def _is_single(item: Any) -> bool:
    """Whether this is one image, or one ``(image, label)``, rather than several images."""
    if isinstance(item, tuple) and len(item) == 2:
        return isinstance(item[1], str | int) and not has_image_suffix(str(item[1]))
    return isinstance(item, str | os.PathLike | Image.Image)


def _is_column(values: Any) -> bool:
    if hasattr(values, "shape"):
        return len(values.shape) == 1 or tuple(values.shape[1:]) == (1,)
    return isinstance(values, Sequence) and not isinstance(values, str)


def _indexable(data: Any) -> Any:
    if isinstance(data, Image.Image):
        return [data]
    if hasattr(data, "shape"):
        shape = list(data.shape)
        if len(shape) == 1:
            return list(data)  # Paths, or arrays of different sizes.
        if len(shape) not in (3, 4) or (len(shape) == 3 and shape[2] in (3, 4)):
            raise FewsightError(
                f"An array of shape {shape} is not a stack of images. Give it the shape [n, height, width] "
                "or [n, height, width, bands]; put a single image in a list, and features in an .npz."
            )
    elif isinstance(data, Mapping | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise FewsightError(f"Cannot read images from a {type(data).__name__}. Give {_ACCEPTED}.")
    return data


@dataclass(frozen=True)
class _Items:
    items: Any
    labels: list[str | None]
    """Filled while decoding: a data set gives image and label together, and should be asked only once."""

    def __len__(self) -> int:
        return len(self.labels)

    def identity(self) -> None:
        return None

    def decode(self, row: int) -> Picture:
        try:
            item = self.items[row]
        except Exception as error:
            raise Unreadable(f"the data set raised {type(error).__name__}: {error}") from error
        if isinstance(item, Mapping):
            if "image" not in item:
                raise FewsightError(f"Item {row} has the keys {list(item)}. Call them 'image' and 'label'.")
            item = item["image"], item.get("label")
        if isinstance(item, tuple) and item:
            self.labels[row] = _label(item[1], _class_names(self.items, row)) if len(item) > 1 else None
            item = item[0]
        if isinstance(item, str | os.PathLike):
            return read_file(str(Path(item).expanduser()))
        with as_unreadable():
            return from_pillow(item) if isinstance(item, Image.Image) else _from_array(item)


def _from_array(item: Any) -> Picture:
    is_tensor = hasattr(item, "detach")
    if is_tensor:
        item = item.detach().cpu()
        item = item.float() if item.is_floating_point() else item
    values = np.asarray(item.numpy() if is_tensor else item)
    if values.ndim == 2:
        return to_picture(values[..., None])
    if values.ndim != 3:
        raise Unreadable(
            f"an array of shape {list(values.shape)}, not [height, width] or [height, width, bands]"
        )
    first, middle, last = values.shape
    if first == last:
        bands_first = is_tensor
    elif min(first, last) > 4 and middle in (first, last):
        bands_first = middle == last
    else:
        bands_first = first < last
    order = "[bands, height, width]" if bands_first else "[height, width, bands]"
    notes = () if bands_first == is_tensor else (f"the axes are taken as {order}",)
    return to_picture(np.moveaxis(values, 0, 2) if bands_first else values, notes)


def _class_names(dataset: Any, row: int) -> Sequence[object] | None:
    """torchvision's ``classes``, looked for through ``Subset`` and ``ConcatDataset``."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        return _class_names(dataset.dataset, int(dataset.indices[row]))
    if hasattr(dataset, "cumulative_sizes"):
        part = bisect.bisect_right(dataset.cumulative_sizes, row)
        return _class_names(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
    return None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)


def _label(value: Any, classes: Sequence[object] | None = None) -> str | None:
    if isinstance(value, list | tuple | Mapping) or hasattr(value, "shape"):
        if isinstance(value, Mapping) or np.prod(np.shape(value)) != 1:
            raise FewsightError("A label holds several values. Give one class name or number for each image.")
        value = value.item() if hasattr(value, "item") else value[0]
    if classes is not None and isinstance(value, int) and value < len(classes):
        return as_text(classes[value]) if value >= 0 else None
    return as_text(value)
