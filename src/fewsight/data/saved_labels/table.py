"""The table itself: a row for each image, which a spreadsheet may have saved in any way."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from fewsight.core.csv_text import csv_text, unguard
from fewsight.core.errors import FewsightError
from fewsight.data.tables.columns import column_key, find_header
from fewsight.data.tables.file_index import with_slashes
from fewsight.data.tables.sheets import read_sheets, trimmed

PATH = "path"
LABEL = "label"
ASKED = "asked"
REVISION = "revision"
_TITLES = (PATH, LABEL, ASKED, REVISION)
REVIEWED = "reviewed"
"""A further column, which is filled where the user has seen the label beside a model's answer."""
FINGERPRINT = "fingerprint"
"""A further column, by which the picture is known under any path."""
_KNOWN = (*_TITLES, REVIEWED, FINGERPRINT)

CHOSEN = "chosen"
"""The model or the user picked the image, so it is no fair test."""
CHECK = "check"
"""The image was drawn at random, and shown without a suggestion."""
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
"""With these in it, a table would not pass for text."""

Cells: TypeAlias = dict[str, str]
"""The filled cells of a row by their titles, without its path and revision. Users may add columns."""


class TableContent(NamedTuple):
    """What a table says."""

    rows: dict[str, Cells]
    """By the :func:`row_name` of each image."""
    revision: str | None
    """The state of the history from which it was written."""


def row_name(path: str) -> str:
    """Return an image's path from the table's folder, as it will read back from a cell."""
    if not (path.isascii() and path.isprintable()):
        storable = path.encode("utf-8", "backslashreplace").decode()
        path = unicodedata.normalize("NFC", _CONTROL.sub(lambda found: f"%{ord(found[0]):02X}", storable))
    return with_slashes(trimmed(path))


def table_bytes(content: TableContent) -> bytes:
    """Write a table as CSV."""
    own_titles = dict.fromkeys(title for cells in content.rows.values() for title in cells)
    others = [title for title in own_titles if title not in _TITLES]
    rows = (
        [path, cells.get(LABEL), cells.get(ASKED), content.revision, *map(cells.get, others)]
        for path, cells in content.rows.items()
    )
    text = csv_text([*_TITLES, *others], rows)
    # Without a byte order mark, Excel would garble every accent when it saves the table again.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def read_table(path: Path, encoding: str | None) -> TableContent:
    """Read a table. Stop where it has lost its header, or gives an image two labels."""
    (lines, *_) = read_sheets(path, encoding, [], _TITLES).values()
    header = find_header(lines, _TITLES)
    if not lines:
        return TableContent({}, None)
    if header is None or not {PATH, LABEL} <= set(map(column_key, header.cells)):
        raise FewsightError(
            f"{path} has lost its header. Put back the columns path and label, or delete the table to have "
            "it restored from its history."
        )
    titles = _titles(header.cells, max(len(line.cells) for line in lines))
    rows: dict[str, Cells] = {}
    revisions: Counter[str] = Counter()
    for number, texts in lines:
        if number <= header.number or texts == header.cells:
            continue
        cells = {title: unguard(text) for title, text in zip(titles, texts, strict=False) if text}
        if ASKED in cells:
            cells[ASKED] = cells[ASKED].casefold()
        if REVISION in cells:
            revisions[cells.pop(REVISION).casefold()] += 1
        if PATH not in cells:
            if LABEL in cells:
                raise FewsightError(f"Row {number} of {path} has a label and no path. Fill it in.")
            continue
        name = row_name(cells.pop(PATH))
        _refuse_second_label(rows.get(name, {}), cells, f"Row {number} of {path} gives {name}")
        rows[name] = rows.get(name, {}) | cells
    return TableContent(rows, next((name for name, _ in revisions.most_common(1)), None))


def _titles(header: Sequence[str], width: int) -> list[str]:
    """Give every column a title of its own, so that none is lost when the table is written again."""
    titles: list[str] = []
    for number, written in enumerate([*header, *[""] * (width - len(header))], start=1):
        title = column_key(written) if column_key(written) in _KNOWN else unguard(written)
        titles.append(title if title and title not in titles else f"{title or 'column'} {number}")
    return titles


def _refuse_second_label(first: Mapping[str, str], second: Mapping[str, str], place: str) -> None:
    if LABEL in first and LABEL in second and first[LABEL] != second[LABEL]:
        raise FewsightError(
            f"{place} the label '{second[LABEL]}', and an earlier row gives it '{first[LABEL]}'. Delete one "
            "of the two."
        )
