"""Writes a subset so that it can be read again as DATA."""

import os
from pathlib import Path

import numpy as np

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError
from fewsight.core.files import cache_root
from fewsight.core.messages import notify
from fewsight.curation.features import PoolFeatures
from fewsight.data.decoding.picture import Depth, saved_values
from fewsight.data.feature_dataset import FeatureDataset, write_features
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.file_names import as_unicode
from fewsight.data.rasters.writing import image_suffix, write_image


def check_subset_path(path: Path, source: str | Path | None) -> None:
    """Refuse, before any slow work, a place that cannot take a subset."""
    if path.suffix.lower() not in (".csv", ".npz") or path.is_dir():
        raise FewsightError(
            f"A subset is written as a .csv or .npz file, and {path} is neither. Try --out subset.csv."
        )
    if source is not None and path.resolve() == Path(source).expanduser().resolve():
        raise FewsightError(f"--out would overwrite DATA itself ({path}). Name another file.")


def write_subset(
    path: Path,
    pool: ImageDataset | FeatureDataset,
    rows: np.ndarray,
    features: PoolFeatures | None,
    with_empty_labels: bool,
) -> None:
    """Write the ``rows`` of the pool as a table of paths, or as an ``.npz`` of their features."""
    if path.suffix.lower() == ".npz":
        assert features is not None
        write_features(path, pool.subset(rows), features.matrix[rows], features.stamp, features.image_table)
        return
    columns = {"path": _places(path, pool, rows)}
    for name, column in (("label", pool.labels), ("group", pool.groups)):
        cells = ["" if column[row] is None else str(column[row]) for row in rows]
        if any(cells) or with_empty_labels:
            columns[name] = cells
    if with_empty_labels:
        columns["note"] = [""] * len(rows)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _places(table: Path, pool: ImageDataset | FeatureDataset, rows: np.ndarray) -> list[str]:
    """Return the images' paths. Those that have no lasting file of their own are saved beside the table."""
    if isinstance(pool, FeatureDataset):
        if pool.root is None:
            notify(
                f"{pool.name} does not say where its images are, so put {table.name} where its paths start.",
                kind="features without the place of their images",
            )
        return [os.path.join(pool.root or "", pool.paths[row]) for row in rows]  # noqa: PTH118
    files = [pool.file(row) for row in rows]
    cache = str(cache_root() / "archives")
    if all(file and not file.startswith(cache) for file in files):
        return [as_unicode(file) for file in files if file]
    folder = table.with_name(f"{table.stem}-images")
    names = []
    for row in rows:
        values = saved_values(pool.read(row), Depth(pool.depths[row]))
        names.append(f"{folder.name}/{row}-{pool.content_hashes[row]:016x}{image_suffix(values)}")
        write_image(table.parent / names[-1], values)
    notify(
        f"The images of {pool.name} are not files of their own, so the subset's are saved in {folder}.",
        kind="images saved beside the subset",
        count=len(rows),
    )
    return names
