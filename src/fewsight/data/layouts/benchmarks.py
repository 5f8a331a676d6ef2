"""Published data sets that are recognised by their files: Tiny-ImageNet, CIFAR, PCam, VTAB-1k and WILDS.

A new one is a function that lists a folder, or returns ``None`` if it is not its own. Enter it in
``_LAYOUTS``, at the end.
"""

import csv
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Skipped
from fewsight.data import limits
from fewsight.data.decoding.files import NOT_AN_IMAGE, has_image_suffix, looks_like_image
from fewsight.data.io.listing import Files, Listing, Stacks
from fewsight.data.layouts.walk import children, walk
from fewsight.data.names import as_text, split_named, unique_names

_DEEPEST_WRAPPING = 4

_TINY_IMAGENET_LABELS = "val_annotations.txt"

_CIFAR_VERSIONS = (
    ("batches.meta", [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"], "label"),
    ("meta", ["train", "test"], "fine_label"),
)
"""For CIFAR-10 and CIFAR-100: the file of class names, the batches, and the key of the labels."""

_PCAM_PREFIX = "camelyonpatch_level_2_split_"
_PCAM_SPLITS = {"train": "train", "valid": "val", "test": "test"}


def list_benchmark(folder: Path) -> Listing | None:
    """List a folder that holds a known data set, perhaps inside wrapping folders. Else return ``None``."""
    for _ in range(_DEEPEST_WRAPPING):
        for list_layout in _LAYOUTS:
            if listing := list_layout(folder):
                return listing
        folders, files = children(folder)
        if len(folders) != 1 or any(map(has_image_suffix, files)):
            _refuse_vtab_suite(folder, folders)
            break
        folder /= folders[0]
    return None


@contextmanager
def reading_index(path: Path) -> Iterator[None]:
    """Turn whatever a damaged index makes its reader raise into an error that names the file."""
    try:
        yield
    except FewsightError:
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise FewsightError(f"Cannot read {path}: {cause}. Download or unpack the data set again.") from error


def lines_of(path: Path) -> list[str]:
    """Read the lines of an index file that are not blank."""
    if path.stat().st_size > limits.TABLE_BYTES:
        raise ValueError(f"it is larger than {limits.TABLE_BYTES // 2**20} MiB")
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def _records_of(path: Path) -> Iterator[dict[str, str]]:
    header, *lines = lines_of(path)
    titles = next(csv.reader([header]))
    return (dict(zip(titles, cells, strict=True)) for cells in csv.reader(lines))


def _list_tiny_imagenet(root: Path) -> Listing | None:
    """List Tiny-ImageNet, or its ``val`` folder alone. Its classes are named by WordNet id."""
    val = next((val for val in ("val/", "") if (root / val / _TINY_IMAGENET_LABELS).is_file()), None)
    # People often sort val into class folders and leave the list behind; those are ordinary folders.
    if val is None or not any((root / val / "images").glob("*.*")):
        return None
    with reading_index(root / val / _TINY_IMAGENET_LABELS):
        rows = map(str.split, lines_of(root / val / _TINY_IMAGENET_LABELS))
        val_labels = {f"{val}images/{row[0]}": row[1] for row in rows}
    files, skipped = walk(root)
    names = []
    for name in sorted({*files, *val_labels}):
        if name in val_labels or looks_like_image(f"{root}/{name}"):
            names.append(name)
        elif not name.endswith(".txt"):
            skipped.append(Skipped(path=name, reason=NOT_AN_IMAGE))

    tops = (name.partition("/")[0] for name in names)
    splits = [top if top in ("train", "val", "test") else None for top in tops]
    labels = [
        name.split("/")[1] if split == "train" and name.count("/") > 1 else val_labels.get(name)
        for name, split in zip(names, splits, strict=True)
    ]
    unlisted = [name for name in names if name.startswith(f"{val}images/") and name not in val_labels]
    if unlisted:
        notify(
            f"{_TINY_IMAGENET_LABELS} gives no label to {counted(len(unlisted), 'image')}",
            kind="images that no table lists",
            examples=unlisted,
        )
    return Listing(Files(root, names), names, labels=labels, splits=splits, skipped=skipped)


def _list_cifar(root: Path) -> Listing | None:
    """List the Python batches of CIFAR-10 or CIFAR-100, without running anything that they hold."""
    for meta, batches, key in _CIFAR_VERSIONS:
        present = [name for name in batches if (root / name).is_file()]
        if present and (key == "label" or (root / meta).is_file() or present == batches):
            if absent := [name for name in (*batches, meta) if not (root / name).is_file()]:
                notify(
                    f"This copy of CIFAR lacks {examples(absent, 6)}.",
                    kind="parts of a data set missing",
                    count=len(absent),
                )
            return _cifar_listing(root, root / meta, present, key)
    return None


def _cifar_listing(root: Path, meta: Path, batches: list[str], key: str) -> Listing:
    with reading_index(meta):
        classes = dict(enumerate(map(as_text, _unpickle(meta)[f"{key}_names"]))) if meta.is_file() else None
    arrays = []
    paths = []
    labels = []
    splits = []
    for name in batches:
        with reading_index(root / name):
            batch = _unpickle(root / name)
            codes = [int(code) for code in batch[f"{key}s"]]
            if batch["data"].dtype != np.uint8:
                raise ValueError("its pixels are not 8-bit")
            arrays.append(batch["data"].reshape(len(codes), 3, 32, 32).transpose(0, 2, 3, 1))
            labels += [classes[code] if classes else str(code) for code in codes]
        paths += [f"{name}/{row}" for row in range(len(codes))]
        splits += ["test" if name.startswith("test") else "train"] * len(codes)
    return Listing(Stacks(root, batches, arrays), paths, labels=labels, splits=splits)


def _unpickle(path: Path) -> dict[str | None, Any]:
    with path.open("rb") as file:
        batch = _DataOnlyUnpickler(file, encoding="latin1").load()
    return {as_text(key): item.values if isinstance(item, _Array) else item for key, item in batch.items()}


class _Dtype:
    """Stands in for NumPy's dtype while unpickling."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for NumPy's constructors, which can be made to treat bytes as pointers to objects."""

    def __init__(self, *_: object) -> None:
        self.values = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: str | bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    content = _latin1(content) if isinstance(content, str) else content
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


def _latin1(text: str, *_: object) -> bytes:
    return text.encode("latin1")


class _DataOnlyUnpickler(pickle.Unpickler):
    """Unpickles arrays and plain values, and refuses every other class."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = {"_reconstruct": _Array, "ndarray": _Array, "dtype": _Dtype, "_frombuffer": _from_buffer}
        if module.partition(".")[0] == "numpy" and name in arrays:
            return arrays[name]
        if (module, name) == ("_codecs", "encode"):
            return _latin1
        raise FewsightError(
            f"A CIFAR batch asks to run {module}.{name}, which real batches never do. "
            "Download the data set again from its authors."
        )


def _list_pcam(root: Path) -> Listing | None:
    """List PatchCamelyon's HDF5 files. The slide that a patch was cut from is its group."""
    for packed in root.glob(f"{_PCAM_PREFIX}*.h5.gz"):
        if not packed.with_suffix("").exists():
            raise FewsightError(f"{packed} is still compressed. Unpack it with gunzip.")
    parts = [part for part in _PCAM_SPLITS if (root / f"{_PCAM_PREFIX}{part}_x.h5").is_file()]
    if not parts:
        return None
    arrays = []
    paths: list[str] = []
    labels: list[str | None] = []
    groups: list[str | None] = []
    splits: list[str] = []
    for part in parts:
        arrays.append(_pcam_patches(root / f"{_PCAM_PREFIX}{part}_x.h5"))
        count = len(arrays[-1])
        paths += [f"{part}/{row}" for row in range(count)]
        labels += _pcam_column(root / f"{_PCAM_PREFIX}{part}_y.h5", count, "labels")
        groups += _pcam_column(root / f"{_PCAM_PREFIX}{part}_meta.csv", count, "groups")
        splits += [_PCAM_SPLITS[part]] * count
    return Listing(
        Stacks(root, [f"{_PCAM_PREFIX}{part}_x.h5" for part in parts], arrays), paths, labels, groups, splits
    )


def _hdf5_dataset(path: Path, key: str) -> Any:
    import h5py

    return h5py.File(path, "r")[key]


def _pcam_patches(path: Path) -> Any:
    with reading_index(path):
        patches = _hdf5_dataset(path, "x")
        if patches.ndim != 4:
            raise ValueError(f"'x' has shape {list(patches.shape)}, not [patches, height, width, bands]")
        return patches


def _pcam_column(path: Path, count: int, what: str) -> list[str | None]:
    if not path.exists():
        notify(f"{path.name} is missing, so its patches have no {what}.", kind="parts of a data set missing")
        return [None] * count
    with reading_index(path):
        if path.suffix == ".csv":
            values: list[str | None] = [record["wsi"] for record in _records_of(path)]
        else:
            values = [str(int(code)) for code in np.ravel(_hdf5_dataset(path, "y"))]
        if len(values) != count:
            raise ValueError(f"it describes {len(values):,} patches, and there are {count:,}")
        return values


def is_vtab_task(folder: Path) -> bool:
    """Tell whether a folder is one task of VTAB-1k."""
    return any(folder.glob("train800*.txt"))


def _list_vtab(root: Path) -> Listing | None:
    """List one VTAB-1k task, from list files in which a line is a path and a class number."""
    if not is_vtab_task(root):
        return None
    # train800val200 holds the same images as the two others together.
    if (root / "train800.txt").exists() and (root / "val200.txt").exists():
        lists = {"train800.txt": "train", "val200.txt": "val"}
    else:
        lists = {"train800val200.txt" if (root / "train800val200.txt").exists() else "train800.txt": "train"}
    if (root / "test.txt").exists():
        lists["test.txt"] = "test"
    else:
        notify(f"The VTAB task {root.name} has no test.txt.", kind="parts of a data set missing")
    names = []
    labels = []
    splits = []
    for file, split in lists.items():
        with reading_index(root / file):
            for line in lines_of(root / file):
                *path, code = line.rsplit(maxsplit=1)
                if not path or not code.isdecimal():
                    raise ValueError(f"the line '{line[:80]}' is not a path and a class number")
                names.append(path[0].replace("\\", "/"))
                labels.append(str(int(code)))
                splits.append(split)
    return Listing(Files(root, names), unique_names(names), labels=labels, splits=splits)


def _refuse_vtab_suite(root: Path, folders: Sequence[str]) -> None:
    """Refuse the whole suite, which as one folder would have its tasks for classes."""
    if tasks := [name for name in folders if is_vtab_task(root / name)]:
        raise FewsightError(
            f"{root} holds VTAB tasks ({examples(tasks)}). Only evaluate takes them all. Name one: "
            f"{root / tasks[0]}"
        )


class _WildsItem(NamedTuple):
    path: str
    label: str
    group: str | None
    split: str | None
    """``None`` for a row that the benchmark does not use."""


def _iwildcam(_: int, row: dict[str, str]) -> _WildsItem:
    return _WildsItem(f"train/{row['filename']}", row["y"], row.get("location_remapped"), row["split"])


def _camelyon17(_: int, row: dict[str, str]) -> _WildsItem:
    slide = f"patient_{row['patient']}_node_{row['node']}"
    path = f"patches/{slide}/patch_{slide}_x_{row['x_coord']}_y_{row['y_coord']}.png"
    split = {"1": "val", "2": "test"}.get(row["center"]) or {"0": "train", "1": "id_val"}[row["split"]]
    return _WildsItem(path, row["tumor"], row["patient"], split)


def _rxrx1(_: int, row: dict[str, str]) -> _WildsItem:
    path = f"images/{row['experiment']}/Plate{row['plate']}/{row['well']}_s{row['site']}.png"
    split = "id_test" if (row["dataset"], row["site"]) == ("train", "2") else row["dataset"]
    return _WildsItem(path, row["sirna_id"], row["experiment"], split)


def _fmow(number: int, row: dict[str, str]) -> _WildsItem:
    year = int(row["timestamp"][:4])
    if year < 2013:
        splits = {"train": "train", "val": "id_val", "test": "id_test"}
    else:
        splits = {"val": "val"} if year < 2016 else {"test": "test"}
    return _WildsItem(f"images/rgb_img_{number}.png", row["category"], None, splits.get(row["split"]))


_WILDS_SETS: tuple[tuple[str, set[str], str, Callable[[int, dict[str, str]], _WildsItem]], ...] = (
    ("metadata.csv", {"filename", "y", "split"}, "train", _iwildcam),
    ("metadata.csv", {"patient", "node", "x_coord", "y_coord", "tumor", "center"}, "patches", _camelyon17),
    ("metadata.csv", {"experiment", "plate", "well", "site", "sirna_id"}, "images", _rxrx1),
    ("rgb_metadata.csv", {"category", "timestamp", "split"}, "images", _fmow),
)
"""For each set: its table, the columns that give it away, its folder of images, and its reader of rows."""


def _list_wilds(root: Path) -> Listing | None:
    """List one of four WILDS sets, known by its table's columns. Its val and test are out of distribution."""
    for table, columns, images, describe in _WILDS_SETS:
        if (root / table).is_file() and (root / images).is_dir() and columns <= _titles(root / table):
            if describe is _iwildcam and not _is_iwildcam(root, table):
                continue
            return _wilds_listing(root, root / table, describe)
    return None


def _titles(table: Path) -> set[str]:
    with reading_index(table), table.open(encoding="utf-8-sig", errors="replace") as file:
        return {title.strip('"') for title in file.readline(10_000).strip().split(",")}


def _is_iwildcam(root: Path, table: str) -> bool:
    """Tell iWildCam from a user's table, which may well have its main columns too."""
    return root.name.startswith("iwildcam") or "location_remapped" in _titles(root / table)


def _wilds_listing(root: Path, table: Path, describe: Callable[[int, dict[str, str]], _WildsItem]) -> Listing:
    with reading_index(table):
        described = [describe(number, row) for number, row in enumerate(_records_of(table))]
    items = [item for item in described if item.split]
    unused = len(described) - len(items)
    if unused:
        notify(
            f"{counted(unused, 'row')} of {table.name} left out: they are in no split of the benchmark.",
            kind="rows outside the benchmark",
            count=unused,
        )
    splits = {split: split_named(split, table.name) for split in {item.split for item in items} if split}
    names = [item.path for item in items]
    return Listing(
        Files(root, names),
        unique_names(names),
        [item.label for item in items],
        [item.group for item in items],
        [splits[item.split] for item in items if item.split],
    )


_LAYOUTS = (_list_tiny_imagenet, _list_cifar, _list_pcam, _list_vtab, _list_wilds)
