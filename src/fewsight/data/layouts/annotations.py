"""Recognising the files of labelling tools, which fewsight does not read, so that none is passed over."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fewsight.data.io.file_names import on_disk, with_retries

_SAMPLED = 20
_BYTES_READ = 2**18
_VECTOR_SUFFIXES = (".geojson", ".shp", ".gpkg", ".kml", ".kmz")
_IMAGE_NAME = r"\.(?i:jpe?g|png|tiff?|bmp|webp)"
_JSON_FORMATS = {
    "LabelMe": r'"(shapes|imagePath)"\s*:',
    "Label Studio": r'"(from_name|completed_by|annotation_id|total_annotations)"\s*:',
    "COCO": r'"(categories|category_id)"\s*:',
    "GeoJSON": r'"FeatureCollection"',
    "JSON": rf'(?s)\A(?=.*{_IMAGE_NAME})(?=.*"(labels?|class\w*|category|regions|annotations|objects)"\s*:)'
    rf'|{_IMAGE_NAME}"\s*:\s*["\d]',
}
_FORMATS = {
    ".json": _JSON_FORMATS,
    ".jsonl": _JSON_FORMATS,
    ".xml": {"Pascal VOC": r"<annotation[\s>]", "CVAT": r"<annotations[\s>]"},
    ".txt": {
        "YOLO": r"(?m)\A\d+( +[01](\.\d+)?([eE]-\d+)?){4,} *\r?$",
        "a list of labels": rf"(?m)\A[^\n]*{_IMAGE_NAME}[ \t,;]+[\w.-]+[ \t]*\r?$",
    },
}
"""By suffix, each format with what gives it away."""
_FORMATS_THAT_NAME_CLASSES = ("LabelMe", "Label Studio", "COCO", "Pascal VOC", "CVAT")


class Annotation(NamedTuple):
    """A file of a labelling tool, with the name of its format."""

    path: str
    format: str


def annotation_files(root: Path, files: Sequence[str], images: Sequence[str]) -> list[Annotation]:
    """Find the annotation files among ``files``, which are not images.

    Files that are each named after an image are of one format, so only a sample of them is opened.
    """
    stems = {PurePosixPath(image).stem for image in images} if files else set()
    families: dict[tuple[str, str], list[str]] = defaultdict(list)
    for file in files:
        path = PurePosixPath(file)
        is_sidecar = path.stem in stems or PurePosixPath(path.stem).stem in stems
        families[path.suffix.lower(), "" if is_sidecar else file].append(file)

    found = []
    for (suffix, _), members in families.items():
        if suffix in _VECTOR_SUFFIXES:
            found += [Annotation(file, "vector") for file in members]
        elif suffix in _FORMATS:
            texts = [_ends_of(root, file) for file in _sample(members)]
            for name, sign in _FORMATS[suffix].items():
                if any(re.search(sign, text) for text in texts):
                    found += [Annotation(file, name) for file in members]
                    break
    return found


def names_other_classes(root: Path, annotations: Sequence[Annotation], classes: Collection[str]) -> bool:
    """Tell whether annotation files, of a format that names its classes, name none of these."""
    naming = [each.path for each in annotations if each.format in _FORMATS_THAT_NAME_CLASSES]
    if not naming:
        return False
    text = " ".join(_ends_of(root, file) for file in _sample(naming))
    # VOC repeats the name of each image's folder, whatever that folder means.
    text = re.sub(r"<folder>[^<]*", "", text)
    values = {value.casefold() for value in re.findall(r'(?<=[">])[^"<>\n]{1,100}(?=["<])', text)}
    return not any(name.casefold() in values for name in classes)


def _sample(files: Sequence[str]) -> Sequence[str]:
    return files[:: len(files) // _SAMPLED + 1]


def _ends_of(root: Path, file: str) -> str:
    """Read a file's start and its end, where COCO has its categories."""
    path = root / on_disk(file)

    def read() -> bytes:
        if not path.is_file():
            return b""
        with path.open("rb") as stream:
            start = stream.read(_BYTES_READ)
            stream.seek(max(len(start), path.stat().st_size - _BYTES_READ))
            return start + stream.read(_BYTES_READ)

    try:
        return with_retries(read, path, must_exist=False).decode("utf-8-sig", "replace")
    except OSError:
        return ""  # It is listed among the files that were left out.
