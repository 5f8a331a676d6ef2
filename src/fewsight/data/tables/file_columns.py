"""Tables that give a row's files in several columns: a folder and a name, channels, or views."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.video import file_of, is_video
from fewsight.data.tables.columns import channel_titled, column_key, columns_by_role, is_view_title
from fewsight.data.tables.label_table import LabelTable, RowNames

_ROWS_SAMPLED = 50
_FOLDER_TITLES = ("relativepath", "pathname", "path", "filepath", "folder", "subfolder", "directory", "dir")
_CHANNEL_TITLES = ("channel", "channelname", "band", "bandname", "wavelength")


def with_file_columns(table: LabelTable, is_found: Callable[[str], bool]) -> LabelTable:
    """Return the table with the files of each row, where one column does not give them."""
    titles = table.header.cells
    candidates = columns_by_role(titles)["path"]
    of_files = [column for column in candidates if names_files(table.column(column))]
    if not of_files:
        return table
    channels = {column: name for column in sorted(of_files) if (name := channel_titled(titles[column]))}
    if len(channels) > 1 and of_files[0] in channels:
        columns = list(channels)
    else:
        channels = {}
        columns = [of_files[0], *(column for column in sorted(of_files[1:]) if is_view_title(titles[column]))]
    folders = [_folder_column(table, column, is_found) for column in columns]
    if columns == [table.path_column] and folders == [None]:
        return _with_channel_column(table)

    paths = [_joined(table, folder, column) for folder, column in zip(folders, columns, strict=True)]
    files = [list(row) for row in zip(*paths, strict=True)]
    used = (*columns, *(folder for folder in folders if folder is not None))
    table = replace(table, path_column=columns[0], files=files, file_columns=used)
    if channels:
        names = list(channels.values())
        return replace(table, channels=[(str(row.number), names) for row in table.rows])
    if len(columns) == 1:
        return _with_channel_column(table)
    return replace(table, row_names=_row_names(table, [each for each in candidates if each not in of_files]))


def names_files(cells: Sequence[str | None]) -> bool:
    """Tell whether the first cells of a column are the names of images or videos."""
    some = [cell for cell in cells[:1000] if cell][:_ROWS_SAMPLED]
    return 2 * sum(has_image_suffix(cell) or is_video(file_of(cell)) for cell in some) > len(some)


def _joined(table: LabelTable, folder: int | None, column: int) -> list[str]:
    names = table.column(column)
    starts = [None] * len(names) if folder is None else table.column(folder)
    return [
        f"{start}/{name}" if start and name else name or "" for start, name in zip(starts, names, strict=True)
    ]


def _folder_column(table: LabelTable, column: int, is_found: Callable[[str], bool]) -> int | None:
    """Return the column that holds the folders of this one's files, if they are found with it."""
    keys = [column_key(title) for title in table.header.cells]
    wanted = dict.fromkeys([keys[column].replace("filename", "pathname"), *_FOLDER_TITLES])
    for folder in (keys.index(key) for key in wanted if key in keys and key != keys[column]):
        if not names_files(table.column(folder)):
            paths = [path for path in _joined(table, folder, column) if path]
            some = paths[:: len(paths) // _ROWS_SAMPLED + 1]
            if 2 * sum(map(is_found, some)) > len(some):
                return folder
    return None


def _row_names(table: LabelTable, id_columns: Sequence[int]) -> RowNames:
    """Name the specimen of each row by an id that the table has, or else by its first photograph."""
    titles = table.header.cells
    for column in (*columns_by_role(titles).get("group", []), *id_columns):
        cells = table.column(column)
        if all(cells) and len(set(cells)) == len(cells):
            return RowNames(titles[column], cells)
    firsts = [next(filter(None, files), "") for files in table.files_of_rows()]
    return RowNames("row", [re.sub(r"\.\w+$", "", file) or None for file in firsts])


def _with_channel_column(table: LabelTable) -> LabelTable:
    """Read a table that has a row for each file, with its channel in one column and its sample in another."""
    titles = table.header.cells
    column = next((at for at, title in enumerate(titles) if column_key(title) in _CHANNEL_TITLES), None)
    channels = [] if column is None else table.column(column)
    if column is None or len(set(channels)) < 2 or not all(channels):
        return table
    labels = columns_by_role(titles).get("label", [])
    for other in (at for at in range(len(titles)) if at not in (column, table.path_column, *labels)):
        samples = table.column(other)
        is_whole = Counter(Counter(samples).values()).most_common(1)[0][0] == len(set(channels))
        if is_whole and all(samples) and len(set(zip(samples, channels, strict=True))) == len(samples):
            listed = [
                (str(sample), [str(channel)]) for sample, channel in zip(samples, channels, strict=True)
            ]
            return replace(table, channels=listed, file_columns=(*table.file_columns, column))
    return table
