"""The well of a plate that an instrument's file name gives."""

import re
from string import ascii_uppercase

from fewsight.data.subjects import SubjectColumn

WELLS = SubjectColumn(table="", title="The well", kind="well", is_sure=False)

_BY_ROW_AND_COLUMN = re.compile(r"(?<![^/_ -])r(0[1-9]|1\d|2[0-6])c(\d\d)(?=f\d|$)")
_BEFORE_A_FIELD = re.compile(
    r"(?<![^/_ -])[A-P](?: - )?\d\d(?=_s\d+[_.]|_T\d{4}F\d{3}|_?f\d\d|\(fld )|^[A-P]\d\d?(?=_-?\d+_\*_)"
)
_FOLDER_WITHIN_A_PLATE = re.compile(r"(?<![^/])(?:TimePoint_\d+|[^/]*\*[^/]*)/")


def with_lettered_wells(text: str) -> str:
    """Write Opera's ``r02c03`` as everyone else does: ``B03``."""
    return _BY_ROW_AND_COLUMN.sub(lambda found: f"{ascii_uppercase[int(found[1]) - 1]}{found[2]}_", text)


def without_planes_folders(path: str) -> str:
    """Drop the folders that only part the times, depths or channels of the same fields."""
    return _FOLDER_WITHIN_A_PLATE.sub("", path) if "*" in path or "TimePoint_" in path else path


def well_of(path: str) -> str | None:
    """Return a sample's path up to its well, if its name has one that is followed by a field."""
    folder, found = _find_well(path)
    return found and folder + found.string[: found.end()]


def plate_of(path: str) -> str | None:
    """Return what a sample's name has before its well, where instruments write the plate's name."""
    found = _find_well(path)[1]
    return (found and found.string[: found.start()].strip("_ -")) or None


def _find_well(path: str) -> tuple[str, re.Match[str] | None]:
    if not path.lower().endswith((".tif", ".tiff", ".png")):
        return "", None
    folder, slash, name = without_planes_folders(path).rpartition("/")
    return folder + slash, _BEFORE_A_FIELD.search(with_lettered_wells(name))
