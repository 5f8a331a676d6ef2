"""Pascal VOC: an XML file for each image, with class masks and lists of splits and classes beside them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias
from xml.etree.ElementTree import Element

from fewsight.data.annotations.entries import AnnotationExport, ImageEntry, image_named_after, label_name
from fewsight.data.annotations.export_folder import ExportFolder, faults_in
from fewsight.data.annotations.shapes import IGNORED, DrawnShape, box, canvas_of, outline
from fewsight.data.annotations.voc_masks import CLASS_LISTS, LABEL_MAP, read_legend, read_mask
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.names import held_out_rank, split_in

_CLASS_MASK = re.compile(r"((?:.*/)?)SegmentationClass(?:PNG)?/(.+)\.png", re.IGNORECASE)
_IMAGE_SET = re.compile(r"((?:.*/)?)ImageSets/(Main|Segmentation)/([^/]+)\.txt", re.IGNORECASE)
_IN_ANNOTATIONS = re.compile(r"((?:.*/)?)Annotations/.*", re.IGNORECASE)
_MADE_FROM_ANNOTATIONS = re.compile(
    r"((?:.*/)?)(?:Segmentation(?:Class|Object)\w*|(?:Annotations)?Visualization)/.*"
)
_CLASS_LINE = re.compile(r"(.+?)\s+(-1|0|1)")

ImageKey: TypeAlias = tuple[str, str]
"""The folder of an export, and an image's name in it."""


def class_lists(files: Iterable[str]) -> dict[str, str]:
    """Return the file that names the masks' classes, by the folder that it is in, with a closing slash."""
    named = (file for file in files if posixpath.basename(file) in CLASS_LISTS)
    return {file[: file.rfind("/") + 1]: file for file in sorted(named)}


def masks_and_previews(images: Sequence[str], others: Sequence[str]) -> set[str]:
    """Find the image files that an export made from its annotations, and that show the answers."""
    made = [found for image in images if (found := _MADE_FROM_ANNOTATIONS.fullmatch(image))]
    if not made:
        return set()
    homes = {
        *class_lists(others),
        *(image.rpartition("JPEGImages/")[0] for image in images if "JPEGImages/" in image),
    }
    return {found[0] for found in made if found[1] in homes}


def class_masks_among(masks: Iterable[str]) -> list[str]:
    """Return an export's masks of classes, without those of objects and the previews."""
    return [file for file in masks if _CLASS_MASK.fullmatch(file)]


def class_masks(others: Sequence[str]) -> list[str]:
    """Find the class masks whose classes are named."""
    lists = class_lists(others)
    return [file for file in others if lists and (found := _CLASS_MASK.fullmatch(file)) and found[1] in lists]


def read_voc_file(file: str, root: Element) -> ImageEntry:
    """Read one image's XML. A class whose objects are all difficult is unknown, as in VOC's own scoring."""
    tags = []
    shapes = []
    unknown = []
    for number, element in enumerate(root.findall("object"), 1):
        if _text(element, "deleted") == "1":
            continue
        with faults_in(f"object {number} of {file}"):
            label = label_name(element.findtext("name"))
            if _text(element, "difficult") == "1":
                unknown.append(label)
                label = IGNORED
            if shape := _shape(label, element):
                shapes.append(shape)
            else:
                tags.append(label)
    with faults_in(f"the size in {file}"):
        canvas = canvas_of(_text(root, "size/width"), _text(root, "size/height"))
    return ImageEntry(
        file,
        # The name inside goes stale when both files are renamed.
        [image_named_after(file), *filter(None, [_text(root, "filename")])],
        tags=tags,
        shapes=shapes,
        unknown=unknown,
        # CVAT signs its files so, and writes one for every image. Other tools write one when it is saved.
        is_checked=_text(root, "source/annotation") != "Unknown",
        canvas=canvas,
    )


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _shape(label: str, element: Element) -> DrawnShape | None:
    corners = [each.text for each in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", each.tag)]
    if corners:
        return outline(label, "polygon", corners)
    if (bounds := element.find("bndbox")) is None:
        return None
    sides = {side.tag: side.text for side in bounds}
    attributes = {_text(each, "name"): _text(each, "value") for each in element.iterfind("attributes/*")}
    return box(label, [sides[key] for key in ("xmin", "ymin", "xmax", "ymax")], attributes.get("rotation"))


def voc_export(
    folder: ExportFolder, described: Sequence[ImageEntry], masks: Sequence[str]
) -> AnnotationExport:
    """Join the entries of XML files with the class masks and the lists in ``ImageSets``."""
    entries: dict[ImageKey, ImageEntry] = {}
    for entry in described:
        inside = _IN_ANNOTATIONS.fullmatch(entry.file)
        home = inside[1] if inside else entry.file[: entry.file.rfind("/") + 1]
        entries[home, entry.names[0]] = entry
    _add_masks(folder, masks, entries)
    helpers = _add_image_sets(folder, entries)
    files = [*(entry.file for entry in described), *masks]
    homes = {home for home, _ in entries}
    helpers += [file for home, file in class_lists(folder.others).items() if home in homes]
    made = (found for file in folder.others if masks and (found := _MADE_FROM_ANNOTATIONS.fullmatch(file)))
    others = {found[0] for found in made if found[1] in homes} - {*masks}
    passed_over = dict.fromkeys(sorted(others), "a mask or a preview, not an image")
    return AnnotationExport("Pascal VOC", files, list(entries.values()), helpers, passed_over)


def _add_masks(folder: ExportFolder, masks: Sequence[str], entries: dict[ImageKey, ImageEntry]) -> None:
    """Add each mask to its image's entry."""
    lists = class_lists(folder.others)
    places = [found for mask in masks if (found := _CLASS_MASK.fullmatch(mask))]
    legends = {home: read_legend(folder, lists[home]) for home in {found[1] for found in places}}
    for found in places:
        mask, home, name = found[0], found[1], found[2]
        painted, size = read_mask(folder, mask, legends[home])
        # CVAT, which writes the label map, may write a blank mask for an image that nobody opened.
        alone = ImageEntry(mask, [name], is_checked=not legends[home].file.endswith(LABEL_MAP))
        entry = entries.get((home, name), alone)
        labels = {shape.label for shape in painted}
        # A box would paint the background around the object that the mask outlines.
        boxes = [shape for shape in entry.shapes if shape.label not in labels]
        entries[home, name] = replace(entry, shapes=[*boxes, *painted], canvas=size)


def _add_image_sets(folder: ExportFolder, entries: dict[ImageKey, ImageEntry]) -> list[str]:
    """Add the splits of ``train.txt`` and the like, and the labels of ``cat_train.txt``. Return the files."""
    homes = {home for home, _ in entries}
    lists: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for file in folder.others:
        if (found := _IMAGE_SET.fullmatch(file)) and found[1] in homes:
            lists[found[1], found[2].lower()][found[3]] = file
    # Main comes last and so decides, as the lists for segmentation cover only some of the images.
    for (home, task), files in sorted(lists.items(), reverse=True):
        for stem in sorted(files, key=_precedence):
            subset = next((other for other in files if stem.endswith(f"_{other}")), None)
            lines = folder.lines(files[stem])
            if subset and task == "main" and all(_CLASS_LINE.fullmatch(line) for _, line in lines):
                _add_class(label_name(stem.removesuffix(f"_{subset}")), home, files[stem], lines, entries)
            elif split_in(stem):
                for number, line in lines:
                    key = (home, posixpath.splitext(line)[0] if has_image_suffix(line) else line)
                    entry = entries.get(key) or ImageEntry(files[stem], [line], f"line {number}")
                    entries[key] = replace(entry, subset=stem)
    return [file for files in lists.values() for file in files.values()]


def _precedence(stem: str) -> int:
    """Order lists so that the later wins: ``trainval`` holds the images of ``val`` too."""
    mention = split_in(stem)
    return held_out_rank(mention[0] if mention else None)


def _add_class(
    label: str, home: str, file: str, lines: Sequence[tuple[int, str]], entries: dict[ImageKey, ImageEntry]
) -> None:
    """Add one class's list, in which 1 is present, 0 difficult and -1 absent."""
    for number, line in lines:
        name, verdict = line.rsplit(maxsplit=1)
        entry = entries.get((home, name)) or ImageEntry(file, [name], f"line {number}")
        if verdict == "1" and label != "background" and label not in entry.present:
            entries[home, name] = replace(entry, tags=[*entry.tags, label])
        elif verdict == "0":
            entries[home, name] = replace(entry, unknown=[*entry.unknown, label])
