"""Tiny-ImageNet, whose validation labels are in a list. Classes are named by WordNet id."""

from pathlib import Path

from fewsight.core.messages import counted, notify
from fewsight.core.results import Skipped
from fewsight.data.decoding.files import NOT_AN_IMAGE, looks_like_image
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.list_files import lines_of, reading_index
from fewsight.data.layouts.walk import walk

_ANNOTATIONS = "val_annotations.txt"


def list_tiny_imagenet(root: Path) -> Listing | None:
    """The whole set, or its ``val`` folder alone."""
    val = next((val for val in ("val/", "") if (root / val / _ANNOTATIONS).is_file()), None)
    # People often sort val into class folders and leave the list behind; those are ordinary folders.
    if val is None or not any((root / val / "images").glob("*.*")):
        return None
    with reading_index(root / val / _ANNOTATIONS):
        rows = map(str.split, lines_of(root / val / _ANNOTATIONS))
        val_labels = {f"{val}images/{row[0]}": row[1] for row in rows}
    files, skipped = walk(root)
    names = []
    for name in sorted({*files, *val_labels}):
        if name in val_labels or looks_like_image(f"{root}/{name}"):
            names.append(name)
        elif not name.endswith(".txt"):
            skipped.append(Skipped(path=name, reason=NOT_AN_IMAGE))

    tops = (name.partition("/")[0] for name in names)
    splits = [top if top in ("train", "val", "test") else None for top in tops]
    labels = [
        name.split("/")[1] if split == "train" and name.count("/") > 1 else val_labels.get(name)
        for name, split in zip(names, splits, strict=True)
    ]
    if unlisted := [name for name in names if name.startswith(f"{val}images/") and name not in val_labels]:
        notify(
            f"{_ANNOTATIONS} gives no label to {counted(len(unlisted), 'image')}",
            kind="images that no table lists",
            examples=unlisted,
        )
    return Listing(Files(root, names), names, labels, None, splits, skipped)
