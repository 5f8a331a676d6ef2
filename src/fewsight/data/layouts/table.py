"""A label table as DATA: the images are the files that it names."""

import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.layouts.walk import children, walk
from fewsight.data.listing import Files, Listing
from fewsight.data.tables.file_index import FileIndex, is_absolute, with_slashes
from fewsight.data.tables.label_table import Entry, read_table
from fewsight.data.tables.matching import match_entries
from fewsight.data.wording import counted, examples

_ROWS_SAMPLED = 200


def list_table(path: Path) -> Listing:
    table = read_table(path)
    sample = table.rows[:: len(table.rows) // _ROWS_SAMPLED + 1]
    root, search = _root(path, [with_slashes(table.cell(row, "path") or "") for row in sample])
    index = cache(lambda: FileIndex(walk(root)[0]))
    moved: list[str] = []

    def find(entry: Entry) -> list[str]:
        written = with_slashes(entry.path)
        if _is_file(root, written):
            return [os.path.expanduser(written).removeprefix(f"{root.as_posix()}/")]  # noqa: PTH111
        files = index().find(written, (entry.split, path.stem, entry.label), search)
        images = [file for file in files if has_image_suffix(file)] or files
        if images and images[0].count("/") != written.count("/"):
            moved.append(f"'{entry.path}' as {images[0]}")
        return images

    matched, skipped = match_entries(table, find)
    if not matched:
        raise FewsightError(
            f"None of the files in {path.name} is under {root}: "
            f"{examples([skip.path for skip in skipped])}. "
            "Write paths relative to the table, or put it beside the images."
        )
    if root != path.parent:
        notify(f"The paths in {path.name} are taken as relative to {root}.")
    if moved:
        notify(f"{counted(len(moved), 'path')} in {path.name} matched by name, such as {moved[0]}.")
    if not table.is_to_label:
        _notify_of_unlisted(root, matched.keys(), path.name)
    _, _, labels, groups, splits = zip(*matched.values(), strict=True)
    names = list(matched)
    return Listing(Files(root, names, str(path)), names, labels, groups, splits, skipped)


def _is_file(root: Path, written: str) -> bool:
    return os.path.isfile(os.path.join(root, os.path.expanduser(written)))  # noqa: PTH111, PTH113, PTH118


def _root(table: Path, sample: list[str]) -> tuple[Path, bool]:
    """The folder that the paths start from, and whether files must be searched for beneath it."""
    relative = [written for written in sample if not is_absolute(written)]
    # A bare name says too little to be looked for outside the table's folder.
    outside = [table.parent.parent, Path.cwd()] if any("/" in written for written in relative) else []
    for root in (table.parent, *outside):
        if 2 * sum(_is_file(root, written) for written in relative) > len(relative):
            return root, False
    return table.parent, 2 * sum(_is_file(table.parent, written) for written in sample) <= len(sample)


def _notify_of_unlisted(root: Path, listed: Collection[str], name: str) -> None:
    unlisted = []
    for folder in sorted({file[: file.rfind("/") + 1] for file in listed}):
        names = filter(has_image_suffix, children(root / folder)[1])
        unlisted += [folder + own for own in names if folder + own not in listed]
    if unlisted := [
        file.removeprefix(f"{Path(unlisted[0]).parent.parent}/") if is_absolute(file) else file
        for file in unlisted
    ]:
        notify(f"{name} leaves out {counted(len(unlisted), 'image')} in its folders: {examples(unlisted)}.")
