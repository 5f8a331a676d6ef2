"""Files that say which value or colour of a mask is which class."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.text import decode_text
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.layouts.walk import children
from fewsight.data.limits import MOST_MASK_CLASSES, SETTINGS_BYTES
from fewsight.targets.masks import Legend

_FILE_NAME = re.compile(
    r".*(class|label|colou?r|legend|palette|categor|annotations?.info).*\.(txt|json|csv|tsv)", re.IGNORECASE
)
_SEPARATOR = re.compile(r"[:,;=|\t]")
_NUMBERS = re.compile(r"[(\[]?\s*\d+(\.0+)?(\s+\d+)*\s*[)\]]?")
_HEX_COLOUR = re.compile(r"#([0-9a-f]{6})", re.IGNORECASE)
_NUMBERS_FIRST = re.compile(r"((?:\d+\s+){1,4})(\S.*)")
_NUMBERS_LAST = re.compile(r"(.*?\S)((?:\s+\d+){3}|\s+#\w{6})")
_VOID_NAME = re.compile(r"_*(void|ignored?|unlabell?ed|unpainted|unknown|no.?data)_*", re.IGNORECASE)
_NAME_KEYS = ("name", "title", "label", "class", "class_name")
_INDEX_KEYS = ("value", "index", "id")
_COLOUR_KEYS = ("color", "colour", "rgb")

# The classes of CamVid as SegNet published it, whose folders hold no list of them.
_CAMVID_FRAME = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_f?\d{5,6}\.png")
_CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist unlabelled"


class ListedClass(NamedTuple):
    """A class as a file lists it. With neither an index nor a colour, only its place in the list says."""

    name: str
    number: int | None = None
    colour: tuple[int, ...] | None = None

    @property
    def is_void(self) -> bool:
        """Whether its name says that its pixels are not labelled."""
        return bool(_VOID_NAME.fullmatch(self.name))


class ClassList(NamedTuple):
    """The classes in one file."""

    source: str
    classes: list[ListedClass]
    path: Path | None = None

    @classmethod
    def of(cls, legend: Legend) -> "ClassList":
        """Return the classes of a stored model."""
        named = [*zip(legend.names, legend.values, strict=True), *(("void", value) for value in legend.void)]
        classes = [
            ListedClass(name, value) if isinstance(value, int) else ListedClass(name, colour=value)
            for name, value in named
        ]
        return cls("the model", classes)


def class_lists_near(masks: Path, root: Path, encoding: str | None) -> Iterator[ClassList]:
    """Yield the lists that may describe the folder ``masks``: from it up to ``root``, the nearest first."""
    for folder in [masks, *(each for each in masks.parents if each.is_relative_to(root))]:
        for name in filter(_FILE_NAME.fullmatch, children(folder)[1]):
            if classes := read_class_list(folder / name, encoding):
                yield ClassList(name, classes, folder / name)


def published_lists(masks: Sequence[str]) -> list[ClassList]:
    """Return the list of a public set whose folders hold none, if the masks have that set's names."""
    if not all(_CAMVID_FRAME.fullmatch(mask.rpartition("/")[2]) for mask in masks):
        return []
    classes = [ListedClass(name, number) for number, name in enumerate(_CAMVID_CLASSES.split())]
    return [ClassList("CamVid's published list", classes)]


def read_class_list(path: Path, encoding: str | None = None) -> list[ListedClass]:
    """Return the classes in a file, or none if it is no list of classes."""
    with suppress(OSError, FewsightError, ValueError, TypeError, AttributeError, RecursionError):
        if path.stat().st_size > SETTINGS_BYTES:
            return []
        text = decode_text(path.read_bytes(), encoding).text
        is_json = text.lstrip().startswith(("{", "["))
        classes = _of_json(json.loads(text)) if is_json else _of_lines(text.splitlines())
        names_files = any(has_image_suffix(each.name) for each in classes)
        return classes if 0 < len(classes) <= MOST_MASK_CLASSES + 1 and not names_files else []
    return []


def _of_lines(lines: Sequence[str]) -> list[ListedClass]:
    lines = [line.strip() for line in lines]
    kept = [line for line in lines if re.search(r"\w", line) and (line[0] != "#" or _HEX_COLOUR.match(line))]
    classes = list(map(_of_line, _in_usual_order(kept)))
    with_values = [each for each in classes if each.number is not None or each.colour]
    # Among lines with values, one without is a title or a header. Among names, "2 euros" is a name.
    return with_values if 2 * len(with_values) >= len(classes) else [ListedClass(line) for line in kept]


def _in_usual_order(lines: Sequence[str]) -> Sequence[str]:
    """Put red, green and blue last in each row, if a header says where they are."""
    rows = [_SEPARATOR.split(line) for line in lines]
    for row in rows:
        titles = [field.strip(" \"'").casefold() for field in row]
        initials = [title[:1] if title in ("red", "green", "blue") else title for title in titles]
        if {"r", "g", "b"} <= {*initials}:
            colour = [initials.index(each) for each in "rgb"]
            others = [at for at, title in enumerate(titles) if title in (*_NAME_KEYS, *_INDEX_KEYS)]
            named = others if {*_NAME_KEYS} & {*titles} else sorted({*range(len(row))} - {*colour})
            return [
                ",".join(own[at] for at in [*named, *colour]) if len(own) == len(row) else ",".join(own)
                for own in rows
            ]
    return lines


def _of_line(line: str) -> ListedClass:
    fields = [field.strip(" \"'") for field in _SEPARATOR.split(line)]
    fields = list(filter(None, fields))
    if len(fields) == 1 and (
        parts := _NUMBERS_FIRST.fullmatch(fields[0]) or _NUMBERS_LAST.fullmatch(fields[0])
    ):
        fields = [part.strip() for part in parts.groups()]
    if len(fields) == 2 and all(map(str.isdecimal, fields)):
        return ListedClass(fields[1], int(fields[0]))
    names = [field for field in fields if not _NUMBERS.fullmatch(field) and not _HEX_COLOUR.fullmatch(field)]
    numbers = [
        int(float(each))
        for field in filter(_NUMBERS.fullmatch, fields)
        for each in re.findall(r"[\d.]+", field)
    ]
    colour = next(map(_colour, filter(_HEX_COLOUR.fullmatch, fields)), None)
    if not names:
        return ListedClass(line)
    if len(numbers) in (3, 4):
        colour = _colour(numbers[-3:])
    return ListedClass(names[0], numbers[0] if len(numbers) in (1, 4) else None, colour)


def _colour(written: Any) -> tuple[int, ...]:
    """Return ``#rrggbb`` or three numbers as a colour. Raise ``ValueError`` if it is none."""
    red, green, blue = bytes.fromhex(written.lstrip("#")) if isinstance(written, str) else bytes(written[:3])
    return red, green, blue


def _of_json(content: Any) -> list[ListedClass]:
    if isinstance(content, list):
        return [ListedClass(each) if isinstance(each, str) else _of_object(each) for each in content]
    by_key = {key.casefold(): value for key, value in content.items()}
    colours = next((value for key, value in by_key.items() if key in ("colors", "colours", "palette")), None)
    listed = [
        value
        for key, value in by_key.items()
        if re.fullmatch(r"(class.?)?names|classes|labels|categories|id2label", key)
    ]
    if listed:
        classes = _of_json(listed[0])
        if colours is None:
            return classes
        return [each._replace(colour=_colour(colour)) for each, colour in zip(classes, colours, strict=True)]
    return [_of_pair(key, value) for key, value in content.items()]


def _of_pair(key: str, value: Any) -> ListedClass:
    if key.isdecimal():
        return (_of_object(value) if isinstance(value, dict) else ListedClass(str(value)))._replace(
            number=int(key)
        )
    if isinstance(value, dict):
        return _of_object({"name": key, **value})
    return ListedClass(key, value) if isinstance(value, int) else ListedClass(key, colour=_colour(value))


def _of_object(described: dict[str, Any]) -> ListedClass:
    by_key = {key.casefold(): value for key, value in described.items()}
    name, number, colour = (
        next((by_key[key] for key in keys if key in by_key), None)
        for keys in (_NAME_KEYS, _INDEX_KEYS, _COLOUR_KEYS)
    )
    if name is None:
        raise ValueError("a class has no name")
    return ListedClass(
        str(name), None if number is None else int(number), None if colour is None else _colour(colour)
    )
