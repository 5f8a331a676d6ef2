"""The file of features that ``embed`` writes, and that other commands accept as DATA."""

import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.core.outputs import output_path
from fewsight.core.parquet import is_parquet
from fewsight.core.results import Record
from fewsight.data.dataset import Dataset, Levels
from fewsight.data.decoding.facts import SIGNATURE_BYTES
from fewsight.data.feature_dataset import EncoderStamp, FeatureDataset, checked_features
from fewsight.data.file_properties import PROPERTIES
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.large_arrays import row_pieces
from fewsight.data.io.npz_features import FORMAT, check_format, read_npz_features
from fewsight.data.io.text_column import TextColumn, repeated_rows
from fewsight.data.names import as_text, split_named, unify_groups, unify_labels, unique_names
from fewsight.data.structure import Structure
from fewsight.data.tables.columns import Column
from fewsight.targets.classes import Classes
from fewsight.targets.registry import TARGETS

_COLUMNS = ("paths", "labels", "groups", "splits")
_ENCODER = "fewsight_encoder"
_SEEN = "fewsight_seen"
_FILES = "fewsight_files"
_SIGNATURES = "fewsight_signatures"
_COLUMN_CODES = "fewsight_columns"
_LEVELS = "fewsight_levels"
_TASK = "fewsight_task"
_WIDTHS = {_FILES: len(PROPERTIES), _SIGNATURES: SIGNATURE_BYTES}
KNOWN_ARRAYS = (
    "features",
    "digests",
    "copies",
    "root",
    _ENCODER,
    _SEEN,
    _COLUMN_CODES,
    _LEVELS,
    _TASK,
    *_WIDTHS,
    *_COLUMNS,
)
SUFFIXES = (".npz", ".parquet")
_LONGEST_LIST_OF_PATHS = 2**20
_ENTRIES_LOOKED_AT = 20


class _StoredLevels(Record):
    columns: list[str]
    batch: str | None
    levels: Levels


def write_features(
    path: str | Path,
    dataset: Dataset,
    features: np.ndarray,
    encoder: EncoderStamp | None = None,
    image_table: ImageTable | None = None,
) -> None:
    """Write a features file. Text has ``""`` for none, and a column with nothing in it is left out.

    ``image_table`` is the encoder's, by which the file marks the images that it was trained on.
    """
    if len(features) != len(dataset):
        raise ValueError(f"{len(features)} rows of features for {len(dataset)} items")
    arrays: dict[str, Any] = {
        "features": np.asarray(features, np.float32),
        "digests": dataset.content_hashes,
        "copies": dataset.copy_keys(),
    }
    for name, values in ((_FILES, dataset.file_properties()), (_SIGNATURES, dataset.signatures())):
        if values.any():
            arrays[name] = values
    if image_table is not None:
        arrays[_SEEN] = image_table.how_seen(dataset)
    elif isinstance(dataset, FeatureDataset) and dataset.seen is not None:
        arrays[_SEEN] = dataset.seen
    columns = {name: getattr(dataset, name) for name in _COLUMNS}
    about: dict[str, Any] = {}
    if dataset.target_kind != Classes.kind:
        about[_TASK] = [dataset.target_kind, *map(str, dataset.order)]
    if not all(isinstance(label, str | None) for label in dataset.labels):
        notify(
            f"A features file holds no arrays as labels, so the labels of {dataset.name} are not saved in "
            "it.",
            kind="labels not saved",
        )
        del columns["labels"]
    texts = {name: column for name, column in columns.items() if any(column)}
    if dataset.columns or dataset.levels != Levels():
        # Only hashes of the cells, as a table may hold more about a patient than is meant to be passed on.
        codes = [
            [zlib.crc32(ascii(cell).encode()) if cell else 0 for cell in cells]
            for cells in dataset.columns.values()
        ]
        if codes:
            arrays[_COLUMN_CODES] = np.array(codes, np.uint32).T
        described = _StoredLevels(
            columns=list(dataset.columns), batch=dataset.batch_title, levels=dataset.levels
        )
        about[_LEVELS] = json.dumps(described.model_dump())
    root = _root_of(dataset)
    if root:
        about["root"] = root
    if encoder is None and isinstance(dataset, FeatureDataset):
        encoder = dataset.encoder
    if encoder is not None:
        about[_ENCODER] = json.dumps(encoder.model_dump())
    path = Path(path).expanduser()
    if is_parquet(path):
        from fewsight.data.io.parquet_features import write_parquet_features  # It imports Arrow.

        write_parquet_features(path, arrays, texts, {FORMAT: 1, **about})
        return
    arrays |= {name: np.array([cell or "" for cell in column], dtype=str) for name, column in texts.items()}
    with output_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays, **about)


def _root_of(dataset: Dataset) -> str | None:
    if isinstance(dataset, FeatureDataset):
        return dataset.root
    if isinstance(dataset, ImageDataset) and (shards := dataset.shards(0)):
        return str(shards[0].root)
    files = dataset.files(0) if isinstance(dataset, ImageDataset) else None
    if files and not files[0].is_one_file(files[1]):
        return str(files[0].root) if files[0].root.is_absolute() else None
    file = files and files[0].path(files[1])
    if file and file.endswith(dataset.paths[0]):
        return file.removesuffix(dataset.paths[0]) or os.path.dirname(file)  # noqa: PTH120
    return None


def feature_files(path: Path) -> list[Path]:
    """Return the file of features that a path names, or the Parquet parts in it, or else nothing."""
    if path.suffix.lower() == ".npz" and path.is_file():
        return [path]
    files = [path] if is_parquet(path) and path.is_file() else []
    with suppress(OSError), os.scandir(path) as entries:
        names = (entry.name for entry in entries if not entry.name.startswith((".", "_")))
        first = list(islice(names, _ENTRIES_LOOKED_AT))
        if all(is_parquet(Path(name)) for name in first):
            files = sorted(path / name for name in (*first, *names) if is_parquet(Path(name)))
    if not files:
        return []
    from fewsight.data.tables.parquet import DamagedParquet, ParquetTable  # It imports Arrow.

    with suppress(DamagedParquet):
        table = ParquetTable(files[0])
        return files if table.features_title and not table.image_titles else []
    return []


def names_features(spec: object) -> bool:
    """Tell whether DATA or an encoder's name is that of stored features, even of an ``.npz`` that is lost."""
    if not isinstance(spec, str | Path):
        return False
    return Path(spec).suffix.lower() == ".npz" or bool(feature_files(Path(spec).expanduser()))


def read_features(path: Path) -> FeatureDataset:
    """Read and check stored features."""
    return read_features_and_columns(path, Structure())[0]


def read_features_and_columns(path: Path, structure: Structure) -> tuple[FeatureDataset, list[Column]]:
    """Do as :func:`read_features`, and also return the further columns of Parquet."""
    if path.suffix.lower() == ".npz":
        return _checked(path, read_npz_features(path, KNOWN_ARRAYS), {}), []
    from fewsight.data.io.parquet_features import read_parquet_features  # It imports Arrow.

    arrays, texts, further = read_parquet_features(feature_files(path), KNOWN_ARRAYS, structure)
    check_format(path, arrays.pop(FORMAT, None))
    return _checked(path, arrays, texts), further


def _checked(path: Path, arrays: dict[str, np.ndarray], texts: dict[str, Sequence[Any]]) -> FeatureDataset:
    root = str(arrays.pop("root", "")) or None
    encoder = _stamp(path, arrays.pop(_ENCODER)) if _ENCODER in arrays else None
    features = checked_features(path, arrays.pop("features"))
    kind, *order = arrays.pop(_TASK, np.array([Classes.kind])).ravel().tolist() or [""]
    if kind not in TARGETS:
        raise FewsightError(f"In {path}, the task '{kind}' is not known. Upgrade fewsight, or embed again.")
    levels = (
        _levels(path, arrays.pop(_LEVELS), arrays.pop(_COLUMN_CODES, None), len(features))
        if _LEVELS in arrays
        else {}
    )
    for name, array in arrays.items():
        row_shapes = [(_WIDTHS[name],)] if name in _WIDTHS else [(), (1,)]
        if array.shape not in [(len(features), *shape) for shape in row_shapes]:
            raise FewsightError(
                f"In {path}, '{name}' has shape {list(array.shape)}, but 'features' has "
                f"{counted(len(features), 'row')}. Give one value for each row."
            )
    columns = dict.fromkeys(_COLUMNS, [None] * len(features)) | texts
    columns |= {name: _texts(arrays.pop(name)) for name in _COLUMNS if name in arrays}
    splits = {name: name and split_named(name, str(path)) for name in dict.fromkeys(columns["splits"])}
    content_hashes = arrays["digests"].ravel() if "digests" in arrays else None
    copy_keys = arrays["copies"].ravel() if "copies" in arrays else None
    for name, hashes in (("digests", content_hashes), ("copies", copy_keys)):
        if hashes is not None and hashes.dtype != np.uint64:
            raise FewsightError(f"In {path}, '{name}' is not of type uint64. Leave it out, or embed again.")
    return FeatureDataset(
        name=path.stem,
        paths=_row_names(columns["paths"]),
        labels=unify_labels(columns["labels"]) if kind == Classes.kind else columns["labels"],
        target_kind=kind,
        order=tuple(order),
        groups=unify_groups(columns["groups"]),
        splits=[splits[name] for name in columns["splits"]],
        skipped=[],
        features=features,
        root=root,
        encoder=encoder,
        stored_hashes=content_hashes,
        stored_copy_keys=copy_keys,
        stored_properties=arrays.get(_FILES),
        stored_signatures=arrays[_SIGNATURES].astype(np.uint8) if _SIGNATURES in arrays else None,
        seen=arrays[_SEEN].ravel() if _SEEN in arrays else None,
        **levels,
    )


def _texts(array: np.ndarray) -> list[str | None]:
    return [as_text(cell) for piece in row_pieces(array) for cell in piece.ravel().tolist()]


def _row_names(paths: Sequence[str | None]) -> Sequence[str]:
    """Return a distinct name for each row. Very many stay on disk."""
    names = (name or str(row) for row, name in enumerate(paths))
    if len(paths) <= _LONGEST_LIST_OF_PATHS:
        return unique_names(list(names))
    column = TextColumn.of(names)
    return TextColumn.of(unique_names(column)) if repeated_rows(column) else column


def _levels(path: Path, text: np.ndarray, codes: np.ndarray | None, rows: int) -> dict[str, Any]:
    """Return the fields of a data set that hold its further columns and how its levels were found."""
    with suppress(ValueError):
        stored = _StoredLevels.model_validate(json.loads(str(text)))
        codes = np.zeros((rows, 0)) if codes is None else codes
        if codes.shape == (rows, len(stored.columns)) and stored.batch in (None, *stored.columns):
            cells = (
                np.array([f"h{code}" if code else None for code in own], object) for own in codes.T.tolist()
            )
            columns = dict(zip(stored.columns, cells, strict=True))
            return {"columns": columns, "batch_title": stored.batch, "levels": stored.levels}
    raise FewsightError(f"In {path}, the record of the batches does not suit the features. Embed again.")


def _stamp(path: Path, text: np.ndarray) -> EncoderStamp:
    try:
        return EncoderStamp.model_validate(json.loads(str(text)))
    except ValueError:
        raise FewsightError(f"In {path}, the record of the encoder is damaged. Embed again.") from None
