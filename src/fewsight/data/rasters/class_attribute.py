"""Which attribute of a vector file holds the class."""

import re
from collections.abc import Iterable, Mapping, Sequence

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import examples
from fewsight.data.names import is_serial, missing_labels, unify_labels, words_of
from fewsight.data.tables.columns import column_key
from fewsight.data.tables.numeric_cells import as_number

Cells = Sequence[str | None]

MOST_CLASSES = 255
"""A mask has 8 bits, and one value is void."""
_FEW_CLASSES = 30
_FILLED_SHARE = 0.8
_CLASS_TITLE = re.compile(
    r"(true|ref|reference)?"
    r"(class|classes|classification|label|labels|category|landcover|landuse|lulc|lc|cover|crop|species|habitat)"
    r"(name|nam|id|code|value|val|type|label|class)?|(ground)?truth|reference|klasse|classe|clase"
)
_CODE_WORDS = {"code", "type", "value", "dn", "gridcode", "cat", "kind", "class", "label", "crop", "cover"}
"""Whole numbers under such a title may be classes. Under any other, they are counts or flags."""
_ID_WORDS = {"id", "fid", "gid", "uid", "uuid", "guid", "objectid", "globalid", "index", "date", "time"}
_VOID_NAMES = ("void", "ignore", "nodata", "unlabeled", "unlabelled")


def class_attribute(name: str, attributes: Mapping[str, Cells], column: str | None, hint: str) -> str | None:
    """Return the title of the attribute that holds the class, or ``None`` if none could.

    Args:
        name: The file's, for messages.
        column: The title that the user gave.
        hint: How to settle it, where it is unclear.
    """
    if column is not None:
        return _named(name, attributes, column)
    usable = {title: cells for title, cells in attributes.items() if _could_be_classes(cells)}
    titled = [title for title in usable if _CLASS_TITLE.fullmatch(column_key(title))]
    # A class's name and its code say the same, and the name says it better.
    titled.sort(key=lambda title: _are_numbers(usable[title]))
    if titled and all(_part_alike(usable[titled[0]], usable[other]) for other in titled[1:]):
        return titled[0]
    if doubts := titled or [title for title, cells in usable.items() if _looks_like_classes(title, cells)]:
        shown = [f"'{title}' ({examples(_distinct(usable[title]))})" for title in doubts]
        raise FewsightError(
            f"It is unclear which attribute of {name} holds the class: it may be "
            f"{examples(shown, 4, ' or ')}. {hint}"
        )
    return None


def _named(name: str, attributes: Mapping[str, Cells], column: str) -> str:
    matches = [title for title in attributes if column_key(title) == column_key(column)]
    if not attributes:
        raise FewsightError(f"{name} has no attributes, so it has no '{column}'. Leave --column out.")
    if not matches:
        raise unknown_name(f"attribute of {name}", column, attributes)
    title = column if column in matches else matches[0]
    values = _distinct(attributes[title])
    if len(values) > MOST_CLASSES or _are_fractions(values):
        raise FewsightError(
            f"The attribute '{title}' of {name} holds ids or measurements ({examples(values)}), which are no "
            "classes. Name another with --column."
        )
    return title


def class_names(cells: Cells) -> list[str | None]:
    """Give each class one spelling, and turn the ways of saying that there is none into ``None``."""
    values = _distinct(cells)
    missing = missing_labels(values) | set(filter(means_void, values))
    return unify_labels([None if cell in missing else cell for cell in cells])


def means_void(name: str) -> bool:
    """Tell whether a name says that there is no class."""
    return column_key(name) in _VOID_NAMES


def _distinct(cells: Cells) -> list[str]:
    return list(dict.fromkeys(filter(None, cells)))


def _are_numbers(cells: Cells) -> bool:
    return all(as_number(value) is not None for value in _distinct(cells))


def _are_fractions(values: Iterable[str]) -> bool:
    numbers = list(map(as_number, values))
    return None not in numbers and any(number and number % 1 for number in numbers)


def _could_be_classes(cells: Cells) -> bool:
    values = _distinct(cells)
    are_ids = len(values) > _FEW_CLASSES and 2 * len(values) > sum(map(bool, cells))
    return 0 < len(values) <= MOST_CLASSES and not are_ids and not _are_fractions(values)


def _looks_like_classes(title: str, cells: Cells) -> bool:
    values, words = _distinct(cells), set(words_of(title))
    if len(values) < 2 or sum(map(bool, cells)) < _FILLED_SHARE * len(cells):
        return False
    if words & _CODE_WORDS:
        return True
    return not (words & _ID_WORDS or _are_numbers(cells) or is_serial(values))


def _part_alike(one: Cells, other: Cells) -> bool:
    return len(set(zip(one, other, strict=True))) == len(set(one)) == len(set(other))
