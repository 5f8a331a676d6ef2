"""Features in place of images: the file that ``embed`` writes and other commands accept as DATA."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.outputs import output_path
from fewsight.core.parquet import is_parquet
from fewsight.core.results import Record
from fewsight.data.band_names import positions
from fewsight.data.dataset import Dataset, Levels
from fewsight.data.decoding.facts import SIGNATURE_BYTES
from fewsight.data.file_properties import PROPERTIES
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.large_arrays import row_pieces, rows_of, stacked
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


class EncoderStamp(Record):
    """What made a set of features."""

    name: str
    fingerprint: str
    aliases: tuple[str, ...] = ()
    """Other fingerprints of the same features, such as that of a pretrained model's copy in a folder."""
    fit: str | None = None
    size: tuple[int, int] | None = None
    background: int | None = None
    """What transparent images were laid on, if there were any."""
    band_names: tuple[str, ...] = ()

    def difference_from(self, other: "EncoderStamp") -> str | None:
        """Say why these features cannot stand in for those of ``other``, if they cannot."""
        if {self.fingerprint, *self.aliases}.isdisjoint({other.fingerprint, *other.aliases}):
            if self.fit and other.fit and self.fit != other.fit:
                return f"'{self.name}' with --fit {self.fit}, and not --fit {other.fit}"
            if self.size and other.size and self.size != other.size:
                return f"'{self.name}' at {max(self.size)} px, and not {max(other.size)} px"
            if self.name == other.name:
                return f"'{self.name}' with other weights, settings or pixel statistics"
            return f"the encoder '{self.name}'"
        if None not in (self.background, other.background) and self.background != other.background:
            return "transparent images on another background"
        in_order = list(range(len(self.band_names)))
        if self.band_names and other.band_names and positions(other.band_names, self.band_names) != in_order:
            return f"images with the bands {', '.join(self.band_names)}"
        return None


class _StoredLevels(Record):
    columns: list[str]
    batch: str | None
    levels: Levels


@dataclass(frozen=True, eq=False)
class FeatureDataset(Dataset):
    """A data set whose rows are feature vectors."""

    features: np.ndarray
    """[n, D] float32, all finite. A large matrix is mapped from its file."""
    root: str | None = None
    """The folder that the paths start from, if it is known."""
    encoder: EncoderStamp | None = None
    """``None`` for a file that does not record it, such as a user's own."""
    stored_hashes: np.ndarray | None = None
    """The content hashes of the images that these rows stand for, if they were recorded."""
    stored_copy_keys: np.ndarray | None = None
    """What ``copy_keys`` gave for those images, if that was recorded."""
    stored_properties: np.ndarray | None = None
    """What ``file_properties`` gave for them, if that was recorded."""
    stored_signatures: np.ndarray | None = None
    """The same for ``signatures``."""
    seen: np.ndarray | None = None
    """[n] of ``Seen``: how the encoder was trained on them, if that was recorded."""

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        return replace(
            super().subset(rows),
            features=rows_of(self.features, rows),
            stored_hashes=self.content_hashes[rows],
            stored_copy_keys=None if self.stored_copy_keys is None else self.stored_copy_keys[rows],
            stored_properties=None if self.stored_properties is None else self.stored_properties[rows],
            stored_signatures=None if self.stored_signatures is None else self.stored_signatures[rows],
            seen=None if self.seen is None else self.seen[rows],
        )

    @cached_property
    def content_hashes(self) -> np.ndarray:
        return _row_hashes(self.features) if self.stored_hashes is None else self.stored_hashes

    def copy_keys(self) -> np.ndarray:
        return self.content_hashes if self.stored_copy_keys is None else self.stored_copy_keys

    def signatures(self) -> np.ndarray:
        return super().signatures() if self.stored_signatures is None else self.stored_signatures

    def file_properties(self) -> np.ndarray:
        return super().file_properties() if self.stored_properties is None else self.stored_properties

    def content_fingerprint(self) -> str:
        # The content hashes may be those of the images, which every encoder's features share.
        content = hashlib.blake2b(super().content_fingerprint().encode(), digest_size=12)
        for piece in row_pieces(self.features):
            content.update(np.ascontiguousarray(piece).data)
        return content.hexdigest()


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


def features_in_memory(features: np.ndarray, names: Sequence[str] | None = None) -> FeatureDataset:
    """Return a matrix [n, D] from Python as a data set without labels."""
    nothing = [None] * len(features)
    return FeatureDataset(
        name="matrix",
        paths=names or [str(row) for row in range(len(features))],
        labels=nothing,
        groups=nothing,
        splits=nothing,
        skipped=[],
        features=_checked_features("DATA", features),
    )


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
    features = _checked_features(path, arrays.pop("features"))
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


def _checked_features(path: Path | str, features: np.ndarray) -> np.ndarray:
    if features.ndim != 2 or not features.size or features.dtype.kind not in "buif":
        raise FewsightError(
            f"In {path}, 'features' is {features.dtype} of shape {list(features.shape)}. "
            "It must be numbers of shape [images, dimensions]."
        )
    if features.dtype != np.float32 or not features.flags.c_contiguous:
        with np.errstate(over="ignore"):
            features = stacked(
                (np.ascontiguousarray(each, np.float32) for each in row_pieces(features)), len(features)
            )
    is_finite = np.concatenate([np.isfinite(piece).all(axis=1) for piece in row_pieces(features)])
    bad = np.flatnonzero(~is_finite).tolist()
    if bad:
        raise FewsightError(
            f"In {path}, 'features' has NaN or infinite values in {counted(len(bad), 'row')} "
            f"({examples(bad)}, counted from 0). Fix or remove them."
        )
    return features


def _row_hashes(features: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0, so that equal rows are equal bytes.
    pieces = (piece + np.float32(0) for piece in row_pieces(features))
    hashes = (b"".join(hashlib.sha256(row).digest()[:8] for row in piece) for piece in pieces)
    return np.frombuffer(b"".join(hashes), "<u8").astype(np.uint64)
