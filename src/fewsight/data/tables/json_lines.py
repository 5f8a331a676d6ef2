"""JSON lines, such as Hugging Face's ``metadata.jsonl``, as the rows of a table."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

from fewsight.core.errors import FewsightError
from fewsight.data import limits
from fewsight.data.names import as_text
from fewsight.data.tables.columns import Row
from fewsight.data.tables.meaning import SEVERAL_VALUES
from fewsight.targets.label_sets import EMPTY, SEPARATOR, plain_name

METADATA = "metadata.jsonl"
OBJECTS = "objects"
"""The field that holds boxes, which are read as annotations."""

NumberedRecord: TypeAlias = tuple[int, dict[str, Any]]


def json_records(text: str, name: str) -> Iterator[NumberedRecord]:
    """Yield the object of each line that is not blank, with the line's number."""
    # str.splitlines would also part a line at characters that JSON allows in a string.
    for number, line in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            fault = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise FewsightError(
                f"Line {number} of {name} is cut off or is not valid JSON ({getattr(error, 'msg', fault)}). "
                "Write one whole object on each line."
            ) from None
        if not isinstance(record, dict):
            raise FewsightError(
                f'Line {number} of {name} is not an object. Write each as {{"file_name": "a.jpg", ...}}.'
            )
        yield number, record


def holds_boxes(records: Sequence[NumberedRecord]) -> bool:
    """Tell whether the field ``objects`` holds boxes, and not simply names."""
    values = (record.get(OBJECTS) for _, record in records)
    firsts = (value[0] if value and isinstance(value, list) else value for value in values)
    return any(isinstance(first, dict) and "bbox" in first for first in firsts)


def json_rows(text: str, name: str) -> list[Row]:
    """Return a header of all the keys, as row 0, and a row for each line."""
    records = list(islice(json_records(text, name), limits.TABLE_ROWS + 1))
    titles = dict.fromkeys(key for _, record in records for key in record)
    if holds_boxes(records):
        del titles[OBJECTS]
    # Lines that each have keys of their own would fill the memory with empty cells.
    if len(titles) * len(records) > max(limits.WORKBOOK_CELLS, len(text)):
        raise FewsightError(f"{name} has {len(titles):,} different keys. Give every line the same ones.")
    rows = (Row(number, [cell_text(record.get(title)) for title in titles]) for number, record in records)
    return [Row(0, list(titles)), *rows]


def cell_text(value: Any) -> str:
    """Write a value of JSON or Parquet as a text table would have it."""
    if isinstance(value, str):
        return value.strip()
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        return SEVERAL_VALUES
    # Numbers may be ids or a row of 0 and 1, which only the whole column can tell.
    if isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
        return json.dumps([int(item) if isinstance(item, bool) else item for item in value])
    if isinstance(value, list):
        return SEPARATOR.join(plain_name(text) for item in value if (text := as_text(item))) or EMPTY
    return as_text(value) or ""
