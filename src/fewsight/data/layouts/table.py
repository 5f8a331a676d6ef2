"""A label table as DATA: the images are the files that it names."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.findings import Findings, with_groups
from fewsight.data.io.file_names import as_unicode, existing_file, on_disk
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.walk import children, walk
from fewsight.data.tables.file_index import FileIndex, is_absolute, with_slashes
from fewsight.data.tables.label_table import LabelTable, read_tables
from fewsight.data.tables.matching import TableEntry, match_entries, merge_tables

_ROWS_SAMPLED = 200


def list_table(path: Path, encoding: str | None = None) -> Listing:
    """List a table that is used alone, so that its groups can be settled at once."""
    findings = Findings(encoding=encoding)
    return with_groups(read_table(path, findings), findings)


def read_table(path: Path, findings: Findings) -> Listing:
    """List the files that a table names, with its labels and splits. Its subjects go to ``findings``."""
    sheets = read_tables(path, findings.encoding)
    # A sheet of notes may have a column called name. The longest sheet of file names is surely about images.
    main = max(sheets, key=lambda sheet: (any(map(has_image_suffix, _sample(sheet))), len(sheet.rows)))
    root, search = _root(path, _sample(main))
    index = cache(lambda: FileIndex(map(as_unicode, walk(root)[0])))
    prefix = f"{as_unicode(root.as_posix())}/"
    moved: list[str] = []

    def files_named(written: str, hints: Sequence[str | None] = ()) -> list[str]:
        file = _file(root, written)
        if file:
            return [file.removeprefix(prefix)]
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


def _sample(table: LabelTable) -> list[str]:
    paths = table.paths()
    return paths[:: len(paths) // _ROWS_SAMPLED + 1]


def _file(root: Path, written: str) -> str | None:
    """Find a written path. A backslash parts folders on Windows, and elsewhere can be part of a name."""
    file = existing_file(root, with_slashes(written))
    return file or (existing_file(root, written) if "\\" in written else None)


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
