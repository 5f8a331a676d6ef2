"""PatchCamelyon's HDF5 files. The slide that a patch was cut from is its group."""

from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.io.listing import Listing, Stacks
from fewsight.data.layouts.list_files import reading_index, records_of

_PREFIX = "camelyonpatch_level_2_split_"
_SPLITS = {"train": "train", "valid": "val", "test": "test"}


def list_pcam(root: Path) -> Listing | None:
    for packed in root.glob(f"{_PREFIX}*.h5.gz"):
        if not packed.with_suffix("").exists():
            raise FewsightError(f"{packed} is still compressed. Unpack it with gunzip.")
    parts = [part for part in _SPLITS if (root / f"{_PREFIX}{part}_x.h5").is_file()]
    if not parts:
        return None
    arrays = []
    paths: list[str] = []
    labels: list[str | None] = []
    groups: list[str | None] = []
    splits: list[str] = []
    for part in parts:
        arrays.append(_patches(root / f"{_PREFIX}{part}_x.h5"))
        count = len(arrays[-1])
        paths += [f"{part}/{row}" for row in range(count)]
        labels += _column(root / f"{_PREFIX}{part}_y.h5", count, "labels")
        groups += _column(root / f"{_PREFIX}{part}_meta.csv", count, "groups")
        splits += [_SPLITS[part]] * count
    return Listing(
        Stacks(root, [f"{_PREFIX}{part}_x.h5" for part in parts], arrays), paths, labels, groups, splits
    )


def _dataset(path: Path, key: str) -> Any:
    import h5py

    return h5py.File(path, "r")[key]


def _patches(path: Path) -> Any:
    with reading_index(path):
        if (patches := _dataset(path, "x")).ndim != 4:
            raise ValueError(f"'x' has shape {list(patches.shape)}, not [patches, height, width, bands]")
        return patches


def _column(path: Path, count: int, what: str) -> list[str | None]:
    if not path.exists():
        notify(f"{path.name} is missing, so its patches have no {what}.", kind="parts of a data set missing")
        return [None] * count
    with reading_index(path):
        if path.suffix == ".csv":
            values: list[str | None] = [record["wsi"] for record in records_of(path)]
        else:
            values = [str(int(code)) for code in np.ravel(_dataset(path, "y"))]
        if len(values) != count:
            raise ValueError(f"it describes {len(values):,} patches, and there are {count:,}")
        return values
