"""A label table as DATA: the images are the files that it names."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.video import file_of
from fewsight.data.findings import Findings, with_groups
from fewsight.data.io.file_names import as_unicode, existing_file, on_disk
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.exact_table import leads_into_a_shard, list_exactly
from fewsight.data.layouts.folder import images_in
from fewsight.data.layouts.walk import children, walk
from fewsight.data.samples.gathering import files_by_sample
from fewsight.data.samples.naming import WILDCARD
from fewsight.data.tables.columns import Column
from fewsight.data.tables.file_index import FileIndex, is_absolute, with_slashes
from fewsight.data.tables.label_table import LabelTable
from fewsight.data.tables.long_tables import LongTable, is_long, read_long_table
from fewsight.data.tables.matching import TableEntry, match_entries, merge_tables
from fewsight.data.tables.reading import read_tables_of_files

_ROWS_SAMPLED = 200


def list_table(path: Path, encoding: str | None = None) -> Listing:
    """List a table that is used alone, so that its groups can be settled at once."""
    findings = Findings(encoding=encoding)
    return with_groups(read_table(path, findings), findings)


def read_table(path: Path, findings: Findings) -> Listing:
    """List the files that a table names, with its labels and splits. Its subjects go to ``findings``."""
    if is_long(path):
        return list_exactly(path, read_long_table(path, findings.structure), findings)
    sheets = _sheets_of(path, findings)
    # A sheet of notes may have a column called name. The longest sheet of file names is surely about images.
    main = max(sheets, key=lambda sheet: (any(map(has_image_suffix, _sample(sheet))), len(sheet.rows)))
    if leads_into_a_shard(path.parent, next(filter(None, main.paths()), "")):
        return list_exactly(path, _as_columns(main), findings)
    root, search = (path.parent, False) if main.is_keyed else _root(path, _sample(main))
    index = cache(lambda: FileIndex(map(as_unicode, walk(root)[0])))
    prefix = f"{as_unicode(root.as_posix())}/"
    moved: list[str] = []
    indexes: dict[str, FileIndex] = {}

    def files_named(written: str, hints: Sequence[str | None] = ()) -> list[str]:
        file = _file(root, written)
        if file:
            return [file.removeprefix(prefix)]
        if WILDCARD in written and (files := _files_of_sample(root, written, indexes)):
            return [file.removeprefix(prefix) for file in files]
        files = index().find(with_slashes(written), hints, search)
        return [file for file in files if has_image_suffix(file)] or files

    def find(entry: TableEntry, sheet: str) -> list[str]:
        images = files_named(entry.path, (entry.split, sheet, path.stem, entry.label))
        written = with_slashes(entry.path)
        if (
            images
            and images[0].count("/") != written.removeprefix(prefix).count("/")
            and "\\" not in images[0]
        ):
            moved.append(f"'{entry.path}' as {images[0]}")
        return images

    if len(sheets) > 1:
        sheets = [sheet for sheet in sheets if any(map(files_named, _sample(sheet)))] or [main]
    matched = [match_entries(table, partial(find, sheet=table.sheet), findings) for table in sheets]
    names = list(dict.fromkeys(file for each in matched for file in each.entries))
    skipped = [skip for each in matched for skip in each.skipped]
    if not names:
        raise FewsightError(
            f"None of the files in {path.name} is under {root}: "
            f"{examples([skip.path for skip in skipped])}. "
            "Write paths relative to the table, or put it beside the images."
        )
    if root != path.parent:
        notify(f"The paths in {path.name} are taken as relative to {root}.", kind="the paths' start inferred")
    if moved:
        notify(
            f"{counted(len(moved), 'path')} in {path.name} matched by name",
            kind="paths matched by name",
            examples=moved,
        )
    if not main.is_to_label:
        _notify_of_unlisted(root, set(names), path.name)
    labels, splits = merge_tables(matched)
    source = Files(root, [on_disk(name) for name in names])
    return Listing(
        source,
        names,
        labels=[labels.get(name) for name in names],
        splits=[splits.get(name) for name in names],
        skipped=skipped,
    )


def _sheets_of(path: Path, findings: Findings) -> list[LabelTable]:
    """Read a table, and look at the images beside it only if its columns need that."""
    images = cache(lambda: images_in(path.parent))
    index = cache(lambda: FileIndex(images().paths))

    def is_found(written: str) -> bool:
        is_there = any(_file(root, written) for root in (path.parent, path.parent.parent))
        return is_there or bool(index().find(with_slashes(written), (), True))

    # The table may list only some files of the folder, whose planes are then looked for again.
    samples = cache(lambda: files_by_sample(images(), replace(findings)))
    return read_tables_of_files(path, findings, samples, is_found, as_unicode(path.parent.name))


def _as_columns(table: LabelTable) -> LongTable:
    titled = [number for number, title in enumerate(table.header.cells) if title]
    return LongTable(
        [with_slashes(path or "") for path in table.column(table.path_column)],
        [
            Column(table.header.cells[each], table.column(each))
            for each in titled
            if each != table.path_column
        ],
    )


def _sample(table: LabelTable) -> list[str]:
    paths = table.paths()
    return paths[:: len(paths) // _ROWS_SAMPLED + 1]


def _file(root: Path, written: str) -> str | None:
    """Find a written path. A backslash parts folders on Windows, and elsewhere can be part of a name."""
    if (video := file_of(written)) != written:
        found = _file(root, video)
        return found and found + written.removeprefix(video)
    file = existing_file(root, with_slashes(written))
    return file or (existing_file(root, written) if "\\" in written else None)


def _files_of_sample(root: Path, written: str, indexes: dict[str, FileIndex]) -> list[str]:
    """Return the files that a sample's name stands for. ``indexes`` keeps the folders that were listed."""
    path = with_slashes(written)
    folder = path[: path.rfind("/", 0, path.index(WILDCARD)) + 1]
    if folder not in indexes:
        whole = root / on_disk(folder)
        indexes[folder] = FileIndex(map(as_unicode, walk(whole)[0] if whole.is_dir() else []))
    return [folder + file for file in indexes[folder].find(path.removeprefix(folder), (), False)]


def _root(table: Path, sample: list[str]) -> tuple[Path, bool]:
    """Give the folder that the paths start from, and whether files must be searched for beneath it."""
    relative = [written for written in sample if not is_absolute(with_slashes(written))]
    # A bare name says too little to be looked for outside the table's folder.
    has_folders = any("/" in with_slashes(written) for written in relative)
    roots = [table.parent]
    if has_folders:
        roots += [table.parent.parent, Path.cwd()]
    for root in roots:
        if 2 * sum(bool(_file(root, written)) for written in relative) > len(relative):
            return root, False
    found = sum(bool(_file(table.parent, written)) for written in sample)
    return table.parent, 2 * found <= len(sample)


def _notify_of_unlisted(root: Path, listed: Collection[str], name: str) -> None:
    unlisted = []
    for folder in sorted({file[: file.rfind("/") + 1] for file in listed}):
        names = map(as_unicode, filter(has_image_suffix, children(root / on_disk(folder))[1]))
        unlisted += [folder + own for own in names if folder + own not in listed]
    if unlisted:
        start = f"{Path(unlisted[0]).parent.parent}/"
        notify(
            f"{name} leaves out {counted(len(unlisted), 'image')} in its folders",
            kind="images that no table lists",
            examples=[file.removeprefix(start) if is_absolute(file) else file for file in unlisted],
        )
