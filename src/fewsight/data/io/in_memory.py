"""Images handed over from Python: arrays, tensors, lists of paths or images, and torch data sets."""

import bisect
import io
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.decoding.files import (
    as_unreadable,
    is_reducible,
    read_bytes,
    read_file,
    read_reduced,
)
from fewsight.data.decoding.picture import Layers, Picture, Unreadable, flattened
from fewsight.data.decoding.pillow_images import from_pillow
from fewsight.data.decoding.projection import Projection
from fewsight.data.io.containers import (
    FILE_CONTENT,
    Unpacked,
    as_array,
    holds_pixels,
    is_table,
)
from fewsight.data.io.file_names import as_unicode, existing_file, on_disk
from fewsight.data.io.first_reading import jpegs_are_only_reduced
from fewsight.data.io.item_labels import Cells, plain_cell
from fewsight.data.io.listing import Files, Listing
from fewsight.data.names import as_text, unique_names
from fewsight.data.tables.columns import columns_by_role

_ACCEPTED = (
    "a path, an array or list of images, (images, labels), a DataFrame, or a data set that has a length"
)
_ALIKE = 0.5


def list_images(unpacked: Unpacked, z: Projection | None) -> tuple[Listing, Cells]:
    """List the images of a container. The cells of a data set's items are filled as they are decoded."""
    has_labels = unpacked.labels is not None
    counts = [len(each) for each in (unpacked.labels, *unpacked.columns.values()) if each is not None]
    items = _indexable(unpacked.items, next(iter(counts), None))
    if isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items):
        files = [_file(item) for item in items]
        names = unique_names([as_unicode(Path(item).as_posix()) for item in items])
        return Listing(Files(Path(), files), names), {}
    source = _Items(items, len(items), with_labels=not has_labels, z=z)
    return Listing(source, unpacked.names or [str(row) for row in range(len(items))]), source.cells


def is_one_image(data: Any, bands: int) -> bool:
    """Tell whether an object is one image and not several, for a model that takes this many bands."""
    shape = () if is_table(data) or hasattr(data, "column_names") else tuple(getattr(data, "shape", ()))
    if len(shape) != 3:
        return len(shape) == 2
    if bands not in (1, 3):
        return True  # A stack of grey images would not suit the model.
    return shape[2] in (1, 3, 4) or (shape[0] == 3 and hasattr(data, "detach"))


def are_features(array: Any, widths: Collection[int]) -> bool:
    """Tell whether [n, D] holds features of one of these ``widths``, and is not one grey image."""
    values = as_array(array)
    if values.ndim != 2 or values.dtype.kind != "f" or values.shape[1] not in widths:
        return False
    # Pixels resemble their neighbours, and features do not.
    with np.errstate(invalid="ignore", divide="ignore"):
        return bool(np.corrcoef(values[:, 1:].ravel(), values[:, :-1].ravel())[0, 1] < _ALIKE)


def with_alpha_understood(images: Any) -> Any:
    """Return a list or stack for a model of pictures, to which a fourth band of bytes can only be opacity."""

    def is_rgba(array: Any, dimensions: int) -> bool:
        is_bytes = isinstance(array, np.ndarray) and array.dtype == np.uint8
        return is_bytes and array.ndim == dimensions and array.shape[-1] == 4 and array.shape[-3] > 4

    if not isinstance(images, list) and not is_rgba(images, 4):
        return images
    return [Image.fromarray(image) if is_rgba(image, 3) else image for image in images]


def _file(path: str | os.PathLike[str]) -> str:
    whole = as_unicode(str(Path(path).expanduser().absolute()))
    return on_disk(whole if whole.isascii() else existing_file(Path(), whole) or whole)


def _indexable(data: Any, label_count: int | None = None) -> Any:
    # The shape of a Hugging Face data set counts its rows and columns.
    if hasattr(data, "shape") and not hasattr(data, "column_names"):
        shape = list(data.shape)
        if len(shape) == 1:
            return list(data)  # Paths, or arrays of different sizes.
        if len(shape) == 3 and label_count != shape[0] and _is_one_colour_image(data):
            notify(
                f"An array of shape {shape} is taken as one colour image. If it is three grey images, put "
                "them in a list.",
                kind="an array taken as one image",
            )
            return [data]
        if len(shape) not in (3, 4) or (len(shape) == 3 and shape[2] in (3, 4)):
            raise FewsightError(
                f"An array of shape {shape} is not a stack of images. Give it the shape [n, height, width] "
                "or [n, height, width, bands], and put a single image in a list."
            )
    elif not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise FewsightError(f"Cannot read images from a {type(data).__name__}. Give {_ACCEPTED}.")
    return data


def _is_one_colour_image(array: Any) -> bool:
    """Tell whether [3, H, W] is one colour image. For a tensor, that is PyTorch's own convention."""
    if array.shape[0] != 3 or min(array.shape[1:]) <= 4:
        return False
    if hasattr(array, "detach"):
        return True
    # NumPy has no convention. But the bands of one picture have their edges in the same places.
    edges = np.diff(np.asarray(array, np.float32), axis=2).reshape(3, -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return bool(np.corrcoef(edges).min() > _ALIKE)


@dataclass(frozen=True)
class _Items:
    """The items of a Python object, as an ``ImageSource``."""

    items: Any
    count: int
    with_labels: bool
    """If not, the labels were given apart, and those of the items do not count."""
    z: Projection | None = None
    cells: Cells = field(default_factory=dict)
    """Filled while decoding: a data set gives image and label together, and should be asked only once."""
    _class_names: dict[int, dict[int, str]] = field(default_factory=dict)
    """By the ``id`` of the data set that has them."""
    _reduces_jpegs: bool = field(default_factory=jpegs_are_only_reduced)

    def __len__(self) -> int:
        return self.count

    def decode(self, row: int) -> Picture:
        try:
            item = self.items[row]
        except Exception as error:
            raise Unreadable(f"the data set raised {type(error).__name__}: {error}") from error
        image, values = _image_and_values(item, row)
        titles = list(values)
        label_titles = [titles[at] for at in columns_by_role(titles).get("label", [])]
        for title, value in values.items():
            is_label = title in label_titles or title == "y"
            if self.with_labels or not is_label:
                if title not in self.cells:
                    self.cells[title] = [None] * self.count
                self.cells[title][row] = plain_cell(value, self._names_for(row) if is_label else None)
        if isinstance(image, Mapping) and holds_pixels(image):
            image = image["bytes"] or image["path"]
        if image is None:
            raise Unreadable("its cell is empty")
        if isinstance(image, str | os.PathLike | FILE_CONTENT):
            file = _file(image) if isinstance(image, str | os.PathLike) else _content_of(image)
            if self._reduces_jpegs and is_reducible(file):
                return read_reduced(file)
            return read_file(file, self.z) if isinstance(file, str) else read_bytes(file, self.z)
        with as_unreadable():
            return from_pillow(image) if isinstance(image, Image.Image) else _from_array(image)

    def _names_for(self, row: int) -> dict[int, str]:
        dataset = _innermost(self.items, row)
        if id(dataset) not in self._class_names:
            self._class_names[id(dataset)] = _class_names(dataset)
        return self._class_names[id(dataset)]


def _image_and_values(item: Any, row: int) -> tuple[Any, dict[str, Any]]:
    """Split an item into its image and the rest, which is keyed as a table's columns are."""
    if isinstance(item, Mapping):
        values = {str(key): value for key, value in item.items()}
        titles = list(values)
        titled = [titles[at] for at in columns_by_role(titles).get("path", [])]
        # Pixels come before a file's name, which may be there only to say where they came from.
        keys = [key for key in (*titled, *titles) if holds_pixels(values[key])]
        keys += [key for key in titled if isinstance(values[key], str | os.PathLike)]
        if "image" in values:
            keys.append("image")
        if not keys:
            raise FewsightError(f"Item {row} has the keys {titles}. Call its image 'image'.")
        key = "image" if "image" in keys else keys[0]
        return values.pop(key), values
    if isinstance(item, tuple) and item:
        further = getattr(item, "_fields", [f"value {at + 1}" for at in range(len(item))])[2:]
        titles = ["label", *further]
        return item[0], dict(zip(titles, item[1:], strict=False))
    return item, {}


def _content_of(file: Any) -> bytes:
    """Return bytes as they are, and all of an open file, however much of it was read before."""
    if not isinstance(file, io.IOBase):
        return file
    if isinstance(file, io.TextIOBase):
        raise Unreadable("the file is open as text; open it with mode 'rb'")
    with as_unreadable():
        if file.seekable():
            file.seek(0)
        return file.read()


def _from_array(item: Any) -> Picture:
    is_tensor = hasattr(item, "detach")
    if is_tensor:
        item = item.detach().cpu()
        item = item.float() if item.is_floating_point() else item
    values = np.asarray(item.numpy() if is_tensor else item)
    if values.ndim == 2:
        return flattened(Layers(values[..., None]))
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
    return flattened(Layers(np.moveaxis(values, 0, 2) if bands_first else values), notes)


def _innermost(dataset: Any, row: int) -> Any:
    """Find the data set that a row comes from, through ``Subset`` and ``ConcatDataset``."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        return _innermost(dataset.dataset, int(dataset.indices[row]))
    if hasattr(dataset, "cumulative_sizes"):
        part = bisect.bisect_right(dataset.cumulative_sizes, row)
        return _innermost(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
    return dataset


def _class_names(dataset: Any) -> dict[int, str]:
    """Give a data set's name for each number. ``class_to_idx`` need not follow the order of ``classes``."""
    if getattr(dataset, "target_transform", None):
        return {}
    numbers = getattr(dataset, "class_to_idx", None)
    if isinstance(numbers, Mapping) and numbers:
        names: dict[int, list[str]] = {}
        for name, number in numbers.items():
            names.setdefault(number, []).append(as_text(name) or "")
        return {number: " + ".join(merged) for number, merged in names.items()}
    classes = getattr(dataset, "classes", None)
    if classes is None and isinstance(getattr(dataset, "features", None), Mapping):
        classes = getattr(dataset.features.get("label"), "names", None)
    return {} if classes is None else {at: as_text(name) or "" for at, name in enumerate(classes)}
