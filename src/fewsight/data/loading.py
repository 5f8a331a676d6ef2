"""The one path by which every command reads DATA."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.wording import counted
from fewsight.data.feature_dataset import FeatureDataset, read_features
from fewsight.data.findings import Findings, check_named_columns, groups_of, refuse_unread_labels
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.assembly import assemble
from fewsight.data.io.file_names import as_unicode, on_disk
from fewsight.data.io.in_memory import columns_of, list_objects
from fewsight.data.layouts.path import list_path
from fewsight.data.names import split_in, unify_labels, unique_names
from fewsight.data.reading import on_one_scale
from fewsight.data.tables.keyed_columns import further_arrays, with_columns


class Indexed(Protocol):
    """An array, a tensor, a list of paths or images, an ``(images, labels)`` pair or a torch data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Data: TypeAlias = str | os.PathLike[str] | Indexed | ImageDataset | FeatureDataset
GroupColumns: TypeAlias = str | Sequence[str] | None


def load_data(
    data: Data, *, group: GroupColumns = None, ignore_labels: bool = False
) -> ImageDataset | FeatureDataset:
    """Read images, or the features in an ``.npz``. Skipped files and assumptions are reported as notices.

    Args:
        data: What the user gave as DATA.
        group: Columns that identify a subject, besides those whose titles say so.
        ignore_labels: Go on where the tables in a folder disagree or cannot be read.
    """
    return _load([data], group, ignore_labels)[0][0]


def load_images(data: Data, *, group: GroupColumns = None) -> ImageDataset:
    return _images(load_data(data, group=group))


def load_together(*data: Data | None, group: GroupColumns = None) -> list[Any]:
    """Read all the sets of one command, and give ``None`` for each that is ``None``.

    A subject has one group in them all, and a column in ``group`` need be in only one of them.
    """
    loaded = iter(_load([each for each in data if each is not None], group))
    return [None if each is None else next(loaded)[0] for each in data]


def load_images_together(
    *data: Data | None, group: GroupColumns = None, must_use_labels: bool = False
) -> list[Any]:
    """Do as :func:`load_together`, for a command that needs images.

    With ``must_use_labels``, stop where the only labels to learn from are of a kind that is not read.
    """
    loaded = _load([each for each in data if each is not None], group)
    sets = iter([_images(items) for items, _ in loaded])
    if must_use_labels:
        refuse_unread_labels(loaded)
    return [None if each is None else next(sets) for each in data]


def _images(loaded: ImageDataset | FeatureDataset) -> ImageDataset:
    if isinstance(loaded, FeatureDataset):
        raise FewsightError(
            f"{loaded.name} holds features, and this needs images. Name a folder, archive or label table."
        )
    return loaded


def _load(
    given: Sequence[Data], group: GroupColumns, ignore_labels: bool = False
) -> list[tuple[ImageDataset | FeatureDataset, Findings]]:
    named = [as_unicode(title) for title in ([group] if isinstance(group, str) else group or [])]
    findings = [Findings(named, ignore_labels) for _ in given]
    sets = [(_read(data, found), found) for data, found in zip(given, findings, strict=True)]
    if not all(isinstance(data, ImageDataset | FeatureDataset) for data in given):
        check_named_columns(named, findings)
    if ignore_labels or not any(found.subjects for found in findings):
        return sets
    return [
        (replace(items, groups=groups), found)
        for (items, found), groups in zip(sets, groups_of(sets), strict=True)
    ]


def _read(data: Data, findings: Findings) -> ImageDataset | FeatureDataset:
    if isinstance(data, ImageDataset | FeatureDataset):
        return data
    if not isinstance(data, str | os.PathLike):
        listing, cells = list_objects(data)
        images = assemble("images", listing)
        rows = {path: row for row, path in enumerate(listing.paths)}
        kept = [rows[path] for path in images.paths]
        return with_columns(images, "DATA", columns_of(cells, kept), kept, findings)
    path = _existing(data)
    if path.suffix.lower() == ".npz" and path.is_file():
        features = read_features(path)
        columns = further_arrays(path, features)
        return with_columns(features, path.name, columns, range(len(features)), findings)
    return assemble(as_unicode(_short_name(path)), list_path(path, findings))


def _existing(data: str | os.PathLike[str]) -> Path:
    text = os.fspath(data)
    try:
        path = Path(on_disk(as_unicode(text))).expanduser()
        if text and path.exists():
            return Path(os.path.abspath(path))  # noqa: PTH100  # Unlike resolve, it keeps a link's own name.
    except (OSError, RuntimeError) as error:
        raise FewsightError(f"Cannot open {text}: {error}. Check the path and its permissions.") from None
    raise FewsightError(f"'{text}' does not exist. Name a folder, archive or label table of images.")


def _short_name(path: Path) -> str:
    name = path.name if path.is_dir() else path.stem.removesuffix(".tar")
    mention = split_in(name)
    return f"{path.parent.name}/{name}" if mention and not mention[1] else name


def concatenate(sets: Sequence[ImageDataset]) -> ImageDataset:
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
    joined = ImageDataset(
        name=" + ".join(dict.fromkeys(images.name for images in sets)),
        paths=paths,
        labels=unify_labels([label for images in sets for label in images.labels]),
        groups=[group for images in sets for group in images.groups],
        splits=[split for images in sets for split in images.splits],
        content_hashes=np.concatenate([images.content_hashes for images in sets]),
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
    return on_one_scale(joined, sets[0])
