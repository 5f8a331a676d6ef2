"""The names that a class raster, or a file beside it, gives its values."""

import json
import re
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from fewsight.core.errors import FewsightError
from fewsight.core.text import decode_text
from fewsight.data.decoding.gdal_metadata import metadata_sidecar
from fewsight.data.rasters.scenes import CLASSES

_LINE = re.compile(r"\s*(-?\d+)\s*[:=,;\s]\s*(\S.*)")
# GDAL's codes for what a column of an attribute table holds, and for the type of text.
_NAME_USAGE, _VALUE_USAGE, _TEXT_TYPE = "2", "5", "2"


def legend_files(path: Path) -> list[Path]:
    """Return the files that may name a raster's values, the most specific first."""
    files = (metadata_sidecar(path), path.with_suffix(".qml"), path.with_name(CLASSES))
    return [file for file in files if file and file.is_file()]


def read_legend(path: Path, description: str) -> dict[int, str]:
    """Return the names of a raster's values, from its TIFF ``description`` or the first file that has any."""
    with suppress(ValueError, AttributeError):  # As `predict --map` writes it.
        return {int(value): str(name) for value, name in json.loads(description).items()}
    for file in legend_files(path):
        try:
            names = _of_lines(file) if file.name == CLASSES else _of_xml(ElementTree.parse(file).getroot())
        except (ParseError, ValueError, IndexError) as error:
            raise FewsightError(f"Cannot read the classes in {file} ({error}). Mend or move it.") from None
        if names := {value: " ".join(name.split()) for value, name in names.items() if name.strip()}:
            return names
    return {}


def _of_lines(file: Path) -> dict[int, str]:
    """Read lines of ``VALUE: NAME``. Bare names do not say whether they count from 0 or from 1."""
    lines = decode_text(file.read_bytes()).text.removeprefix("\ufeff").splitlines()
    return {int(found[1]): found[2] for line in lines if (found := _LINE.fullmatch(line))}


def _of_xml(root: Element) -> dict[int, str]:
    """Read GDAL's category names or attribute table, or the palette of a QGIS style."""
    names = dict(enumerate(each.text or "" for each in root.iterfind(".//CategoryNames/Category")))
    for entry in root.iter("paletteEntry"):
        names[int(float(entry.get("value", "")))] = entry.get("label", "")
    fields = list(root.iter("FieldDefn"))
    usages = [field.findtext("Usage") for field in fields]
    texts = [place for place, field in enumerate(fields) if field.findtext("Type") == _TEXT_TYPE]
    titles = [(field.findtext("Name") or "").lower() for field in fields]
    values = [
        place for place, title in enumerate(titles) if title == "value" or usages[place] == _VALUE_USAGE
    ]
    for number, row in enumerate(root.iter("Row") if texts else ()):
        cells = [cell.text or "" for cell in row]
        name = cells[usages.index(_NAME_USAGE) if _NAME_USAGE in usages else texts[0]]
        names[int(float(cells[values[0]])) if values else number] = name
    return names
