"""Four WILDS sets, known by their tables' columns. ``val`` and ``test`` are out of distribution."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fewsight.core.messages import counted, notify
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.list_files import reading_index, records_of
from fewsight.data.names import split_named, unique_names


class _Item(NamedTuple):
    path: str
    label: str
    group: str | None
    split: str | None
    """``None`` for a row that the benchmark does not use."""


def _iwildcam(_: int, row: dict[str, str]) -> _Item:
    return _Item(f"train/{row['filename']}", row["y"], row.get("location_remapped"), row["split"])


def _camelyon17(_: int, row: dict[str, str]) -> _Item:
    slide = f"patient_{row['patient']}_node_{row['node']}"
    path = f"patches/{slide}/patch_{slide}_x_{row['x_coord']}_y_{row['y_coord']}.png"
    split = {"1": "val", "2": "test"}.get(row["center"]) or {"0": "train", "1": "id_val"}[row["split"]]
    return _Item(path, row["tumor"], row["patient"], split)


def _rxrx1(_: int, row: dict[str, str]) -> _Item:
    path = f"images/{row['experiment']}/Plate{row['plate']}/{row['well']}_s{row['site']}.png"
    split = "id_test" if (row["dataset"], row["site"]) == ("train", "2") else row["dataset"]
    return _Item(path, row["sirna_id"], row["experiment"], split)


def _fmow(number: int, row: dict[str, str]) -> _Item:
    year = int(row["timestamp"][:4])
    if year < 2013:
        splits = {"train": "train", "val": "id_val", "test": "id_test"}
    else:
        splits = {"val": "val"} if year < 2016 else {"test": "test"}
    return _Item(f"images/rgb_img_{number}.png", row["category"], None, splits.get(row["split"]))


_SETS: tuple[tuple[str, set[str], str, Callable[[int, dict[str, str]], _Item]], ...] = (
    ("metadata.csv", {"filename", "y", "split"}, "train", _iwildcam),
    ("metadata.csv", {"patient", "node", "x_coord", "y_coord", "tumor", "center"}, "patches", _camelyon17),
    ("metadata.csv", {"experiment", "plate", "well", "site", "sirna_id"}, "images", _rxrx1),
    ("rgb_metadata.csv", {"category", "timestamp", "split"}, "images", _fmow),
)


def list_wilds(root: Path) -> Listing | None:
    for table, columns, images, describe in _SETS:
        if (root / table).is_file() and (root / images).is_dir() and columns <= _titles(root / table):
            if describe is _iwildcam and not _is_iwildcam(root, table):
                continue
            return _listing(root, root / table, describe)
    return None


def _titles(table: Path) -> set[str]:
    with reading_index(table), table.open(encoding="utf-8-sig", errors="replace") as file:
        return {title.strip('"') for title in file.readline(10_000).strip().split(",")}


def _is_iwildcam(root: Path, table: str) -> bool:
    """Its main columns have names that anyone's table might have."""
    return root.name.startswith("iwildcam") or "location_remapped" in _titles(root / table)


def _listing(root: Path, table: Path, describe: Callable[[int, dict[str, str]], _Item]) -> Listing:
    with reading_index(table):
        described = [describe(number, row) for number, row in enumerate(records_of(table))]
    items = [item for item in described if item.split]
    if unused := len(described) - len(items):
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
