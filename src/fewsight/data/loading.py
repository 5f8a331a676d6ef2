"""The one path by which every command reads DATA."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.data.assembly import assemble, notify_of_mixed_depths
from fewsight.data.feature_set import FeatureSet, read_features
from fewsight.data.image_set import ImageSet
from fewsight.data.in_memory import list_objects
from fewsight.data.layouts.path import list_path
from fewsight.data.names import split_in, unify_labels, unique_names
from fewsight.data.wording import counted


class Indexed(Protocol):
    """An array, a tensor, a list of paths or images, an ``(images, labels)`` pair or a torch data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Data: TypeAlias = str | os.PathLike[str] | Indexed | ImageSet | FeatureSet
GroupColumns: TypeAlias = str | Sequence[str] | None


def load_data(
    data: Data, *, group: GroupColumns = None, ignore_labels: bool = False
) -> ImageSet | FeatureSet:
    """Images, or the features in an ``.npz``. Skipped files and assumptions are reported as notices."""
    if isinstance(data, ImageSet | FeatureSet):
        return data
    if not isinstance(data, str | os.PathLike):
        return assemble("images", list_objects(data))
    path = _existing(data)
    if path.suffix.lower() == ".npz" and path.is_file():
        return read_features(path)
    return assemble(_short_name(path), list_path(path))


def load_together(*data: Data | None, group: GroupColumns = None) -> list[Any]:
    """Each set that one command uses, or ``None`` where none was given."""
    return [None if each is None else load_data(each, group=group) for each in data]


def load_images_together(
    *data: Data | None, group: GroupColumns = None, must_use_labels: bool = False
) -> list[Any]:
    """As :func:`load_together`, for a command that needs images."""
    return [None if each is None else load_images(each, group=group) for each in data]


def load_images(data: Data, *, group: GroupColumns = None) -> ImageSet:
    loaded = load_data(data, group=group)
    if isinstance(loaded, FeatureSet):
        raise FewsightError(
            f"{loaded.name} holds features, and this needs images. Name a folder, archive or label table."
        )
    return loaded


def _existing(data: str | os.PathLike[str]) -> Path:
    text = os.fspath(data)
    try:
        path = Path(text).expanduser()
        if text and path.exists():
            return Path(os.path.abspath(path))  # noqa: PTH100  # Unlike resolve, it keeps a link's own name.
    except (OSError, RuntimeError) as error:
        raise FewsightError(f"Cannot open {text}: {error}. Check the path and its permissions.") from None
    raise FewsightError(f"'{text}' does not exist. Name a folder, archive or label table of images.")


def _short_name(path: Path) -> str:
    name = path.name if path.is_dir() else path.stem.removesuffix(".tar")
    mention = split_in(name)
    return f"{path.parent.name}/{name}" if mention and not mention[1] else name


def concatenate(sets: Sequence[ImageSet]) -> ImageSet:
    """One set after another. If paths would clash, each gets its set's name in front."""
    if len(sets) == 1:
        return sets[0]
    counts = {images.bands for images in sets}
    if len(counts) > 1 and counts != {1, 3}:
        each = " and ".join(f"{images.name} has {counted(images.bands, 'band')}" for images in sets)
        raise FewsightError(f"{each}. Data that are used together need the same bands.")
    paths = [path for images in sets for path in images.paths]
    if len(set(paths)) < len(paths):
        paths = unique_names([f"{images.name}/{path}" for images in sets for path in images.paths])
    first_shelves = np.cumsum([0, *(len(images.shelves) for images in sets)])
    joined = ImageSet(
        name=" + ".join(dict.fromkeys(images.name for images in sets)),
        paths=paths,
        labels=unify_labels([label for images in sets for label in images.labels]),
        groups=[group for images in sets for group in images.groups],
        splits=[split for images in sets for split in images.splits],
        digests=np.concatenate([images.digests for images in sets]),
        skipped=list(dict.fromkeys(skip for images in sets for skip in images.skipped)),
        bands=max(counts),
        dtype=np.result_type(*(images.dtype for images in sets)),
        sizes=np.concatenate([images.sizes for images in sets]),
        depths=np.concatenate([images.depths for images in sets]),
        shelves=tuple(shelf for images in sets for shelf in images.shelves),
        places=np.concatenate(
            [images.places + np.array([first, 0]) for images, first in zip(sets, first_shelves, strict=False)]
        ),
    )
    if len({frozenset(images.depths.tolist()) for images in sets if len(images)}) > 1:
        notify_of_mixed_depths(joined)
    return joined
