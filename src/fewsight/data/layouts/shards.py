"""Listing shards: their images, the labels in their fields, and the splits in their names."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify, repeat_notice
from fewsight.core.parquet import is_parquet
from fewsight.core.results import Skipped
from fewsight.data.findings import Findings
from fewsight.data.io.file_names import as_unicode, on_disk
from fewsight.data.io.listing import Listing
from fewsight.data.io.text_column import TextColumn, taken
from fewsight.data.layouts.folder_names import read_folder_names
from fewsight.data.layouts.shard_files import (
    PATH_INTO_A_SHARD,
    SHARD_NAME,
    notify_of_missing_parts,
    splits_by_name,
)
from fewsight.data.shards.shard import Shard, open_shards
from fewsight.data.shards.source import Shards
from fewsight.data.tables.columns import Column
from fewsight.data.tables.keyed_columns import listing_with_columns
from fewsight.data.tables.long_tables import shared_texts, titles_worth_reading

_NUMBERED = re.compile(r"(?!n\d{8}$).*\d")
"""The stem of one of a series. ImageNet's classes end in a number too."""
_LARGEST_ROW_GROUP = 2**26
_SHARDS = "the set of shards"


def list_shards(root: Path, names: Sequence[str], findings: Findings) -> Listing:
    """List the images in these files, whose ``names`` start from ``root``."""
    shards = open_shards([root / name for name in names])
    shown = [*map(as_unicode, names)]
    counts = [len(shard) for shard in shards]
    places = np.empty((sum(counts), 2), np.int32)
    places[:, 0] = np.repeat(np.arange(len(shards), dtype=np.int32), counts)
    places[:, 1] = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    listing = Listing(
        _source(root, shards, places, findings),
        TextColumn([shard.names for shard in shards], [f"{name}/" for name in shown]),
        skipped=[
            Skipped(path=f"{name}/{inner}" if inner else name, reason=reason)
            for name, shard in zip(shown, shards, strict=True)
            for inner, reason in shard.left_out
        ],
    )
    kinds = {"Parquet" if is_parquet(shard.path) else "WebDataset" for shard in shards if len(shard)}
    findings.layout = counted(sum(map(bool, counts)), f"{' or '.join(sorted(kinds))} shard")
    _notify_of_damage(shown, shards)
    notify_of_missing_parts(shown)
    if not len(places):
        return listing
    if unread := sorted({kind for shard in shards for kind in shard.unread}):
        notify("In the shards, these are not read", kind="parts of samples not read", examples=unread)
    columns = _columns(shards, len(places), findings)
    # Crawled shards carry numbers that are no labels, such as keys and CLIP scores.
    listing = listing_with_columns(listing, _SHARDS, columns, findings, findings.structure.task is not None)
    return _with_names_read(listing, shown, shards, findings)


def _source(root: Path, shards: Sequence[Shard], places: np.ndarray, findings: Findings) -> Shards:
    source = Shards(root, shards, places, findings.structure.z)
    # Even a small sample of the images would otherwise read many such groups.
    if any(
        len(each) and each.table and max(each.table.bytes_by_group) > _LARGEST_ROW_GROUP for each in shards
    ):
        source.allow_any_order()
    return source


def _notify_of_damage(names: Sequence[str], shards: Sequence[Shard]) -> None:
    """Name damaged shards apart from single files, as each may stand for thousands of images."""
    damaged = [
        f"{name} is {reason}"
        for name, shard in zip(names, shards, strict=True)
        for inner, reason in shard.left_out
        if not inner and reason.startswith("a shard")
    ]
    if damaged:
        notify(
            f"Images are missing from {counted(len(damaged), 'shard')}",
            kind="damaged shards",
            examples=damaged,
        )


def _columns(shards: Sequence[Shard], rows: int, findings: Findings) -> list[Column]:
    titles = list(dict.fromkeys(title for shard in shards for title in shard.titles))
    shared: dict[str, str | None] = {"": None}
    return [
        Column(title, shared_texts((cell for shard in shards for cell in shard.cells(title)), shared))
        for title in titles_worth_reading("DATA", titles, rows, findings.structure)
    ]


def _with_names_read(
    listing: Listing, names: Sequence[str], shards: Sequence[Shard], findings: Findings
) -> Listing:
    """Add the splits, and for tars without labels the classes, that the names of shards and folders give."""
    folders: list[str] = []
    shard_splits: list[str | None] = []
    starts = [_folder_of(name, is_alone=len(names) == 1) for name in names]
    # A tar that stands for a folder is named as folders are, and may be the class bullet_train.
    splits_of = splits_by_name(
        [name for name, start in zip(names, starts, strict=True) if name.startswith(start)]
    )
    for name, start, shard in zip(names, starts, shards, strict=True):
        shard_splits += [splits_of.get(name)] * len(shard)
        if is_parquet(shard.path):
            folders += [start] * len(shard)
        else:
            folders += (
                sys.intern(start + inner[: inner.rfind("/") + 1]) for inner in shard.names.to_pylist()
            )
    named = read_folder_names(folders)
    # A name that all shards share, such as test, divides nothing.
    splits = shard_splits if len(set(shard_splits)) > 1 else named.splits
    if listing.splits is None:
        listing = replace(listing, splits=splits)
    has_parquet = any(len(shard) and is_parquet(shard.path) for shard in shards)
    if listing.labels is not None or has_parquet or len(set(named.labels) - {None}) < 2:
        return listing
    findings.label_source = "the names of the tars and their folders"
    notify(
        f"The samples have no labels, so {findings.label_source} are the classes.", kind="classes from names"
    )
    for notice in named.label_notices:
        repeat_notice(notice)
    named.record(listing.paths, findings)
    return replace(listing, labels=named.labels)


def _folder_of(name: str, is_alone: bool) -> str:
    """Return the folder that a shard stands for: the one that it lies in, or one of its own name."""
    named = SHARD_NAME.fullmatch(PurePosixPath(name).name)
    assert named is not None
    folder = name[: name.rfind("/") + 1]
    if is_alone or is_parquet(Path(name)) or _NUMBERED.fullmatch(named["stem"]):
        return folder
    return f"{folder}{named['stem']}/"


def list_one_image(shard: Path, path: Path, findings: Findings) -> Listing:
    """List the image that ``path`` names inside ``shard``."""
    name = as_unicode(path.relative_to(shard.parent).as_posix())
    source, exists = find_in_shards(shard.parent, [name], findings)
    if not exists.all():
        raise FewsightError(
            f"There is no image {name}. Name the whole shard, or a path from the output of a command on it."
        )
    return Listing(source, [name])


def find_in_shards(root: Path, paths: Sequence[str], findings: Findings) -> tuple[Shards, np.ndarray]:
    """Return the images that a table's ``paths`` name inside shards, and [n] bool for those that exist."""
    numbers: dict[str, int] = {}

    def number_of(path: str) -> int:
        found = PATH_INTO_A_SHARD.fullmatch(path)
        if found is None:
            raise FewsightError(
                f"Some rows name images inside shards, and '{path}' does not. Use two tables."
            )
        return numbers.setdefault(found["shard"], len(numbers))

    places = np.full((len(paths), 2), -1, np.int32)
    places[:, 0] = np.fromiter(map(number_of, paths), np.int32, len(paths))
    shards = open_shards([root / on_disk(name) for name in numbers])
    _notify_of_damage(list(numbers), shards)
    rows_by_shard = np.split(np.argsort(places[:, 0], kind="stable"), np.bincount(places[:, 0]).cumsum()[:-1])
    for name, shard, rows in zip(numbers, shards, rows_by_shard, strict=True):
        known = {f"{name}/{inner}": place for place, inner in enumerate(shard.names.to_pylist())}
        places[rows, 1] = [known.get(path, -1) for path in taken(paths, rows)]
    exists = places[:, 1] >= 0
    return _source(root, shards, places[exists], findings), exists
