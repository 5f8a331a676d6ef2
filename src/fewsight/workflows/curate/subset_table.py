"""Writes a subset so that it can be read again as DATA."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fewsight.core.csv_text import write_columns
from fewsight.core.errors import FewsightError
from fewsight.core.files import cache_root
from fewsight.core.messages import notify
from fewsight.curation.features import PoolFeatures
from fewsight.data.decoding.gdal_metadata import band_metadata
from fewsight.data.decoding.headers import read_header
from fewsight.data.decoding.picture import Depth, saved_values
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.file_names import as_unicode, on_disk
from fewsight.data.io.large_arrays import rows_of
from fewsight.data.io.text_column import taken
from fewsight.data.layouts.exact_table import leads_into_a_shard
from fewsight.data.rasters.writing import image_suffix, write_image
from fewsight.data.reading import reading_of
from fewsight.data.samples.naming import find_planes
from fewsight.data.saved_labels.moving import Fingerprints
from fewsight.data.saved_labels.table import FINGERPRINT
from fewsight.data.stored_features import write_features
from fewsight.data.structure import Structure


def check_subset_path(path: Path, source: str | Path | None) -> None:
    """Refuse, before any slow work, a place that cannot take a subset."""
    if path.suffix.lower() not in (".csv", ".parquet", ".npz") or path.is_dir():
        raise FewsightError(
            f"A subset is written as .csv, .parquet or .npz, and {path} is none. Try --out subset.csv."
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
        write_features(
            path, pool.subset(rows), rows_of(features.matrix, rows), features.stamp, features.image_table
        )
        return
    columns: dict[str, Sequence[str | None]] = {"path": _places(path, pool, rows, is_round=with_empty_labels)}
    for name, column in (("label", pool.labels), ("group", pool.groups)):
        cells = [None if column[row] is None else str(column[row]) for row in rows]
        if any(cells) or with_empty_labels:
            columns[name] = cells
    if with_empty_labels:
        columns["note"] = [""] * len(rows)
    is_known = isinstance(pool, ImageDataset) or pool.stored_signatures is not None
    if is_known and leads_into_a_shard(path.parent, columns["path"][0] or ""):
        # A shard that is written again may hold other pictures under the same numbers.
        columns[FINGERPRINT] = [*map(Fingerprints(pool).cell, rows)]
    write_columns(path, columns)


def _places(table: Path, pool: ImageDataset | FeatureDataset, rows: np.ndarray, is_round: bool) -> list[str]:
    """Return the images' paths. Those that have no lasting file of their own are saved beside the table."""
    if isinstance(pool, FeatureDataset):
        if pool.root is None:
            notify(
                f"{pool.name} does not say where its images are, so put {table.name} where its paths start.",
                kind="features without the place of their images",
            )
        return [os.path.join(pool.root or "", path) for path in taken(pool.paths, rows)]  # noqa: PTH118
    files = [_written_name(pool, row, is_round) for row in rows]
    cache = str(cache_root() / "archives")
    if all(file and not file.startswith(cache) for file in files):
        return [as_unicode(file) for file in files if file]
    folder = table.with_name(f"{table.stem}-images")
    names = []
    for row in rows:
        values = saved_values(pool.read(row), Depth(pool.depths[row]))
        names.append(
            f"{folder.name}/{row}-{pool.content_hashes[row]:016x}{image_suffix(values, pool.are_channels)}"
        )
        metadata = band_metadata(pool.bands)
        metadata = replace(metadata, names=reading_of(pool).band_names or metadata.names)
        write_image(table.parent / names[-1], values, metadata=metadata, are_channels=pool.are_channels)
    notify(
        f"The images of {pool.name} are not files of their own, so the subset's are saved in {folder}.",
        kind="images saved beside the subset",
        count=len(rows),
    )
    return names


def _written_name(pool: ImageDataset, row: int, is_round: bool) -> str | None:
    """Return a path that gives the same image again when a table has it, if there is one."""
    if shards := pool.shards(row):
        return shards[0].whole_name(shards[1])
    files = pool.files(row)
    if files is None:
        return None
    source, place = files
    name, channels = source.anchored(place)
    # A round lies in DATA, which is read with its own options. Any one file then stands for its sample.
    if is_round or not (channels or source.z):
        return name
    paths = [as_unicode(Path(file).as_posix()) for _, own in channels for file in own]
    planes = find_planes(paths, Structure(), lambda path: read_header(on_disk(path)))
    samples = {plane.sample for plane in planes.of.values()}
    return samples.pop() if len(samples) == 1 and len(planes.of) == len(paths) and not source.z else None
