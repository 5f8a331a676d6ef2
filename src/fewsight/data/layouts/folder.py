"""Any folder to a listing."""

from pathlib import Path

from fewsight.core.results import Skipped
from fewsight.data.decoding.files import NOT_AN_IMAGE, looks_like_image
from fewsight.data.layouts.folder_names import labels_and_splits
from fewsight.data.layouts.walk import walk
from fewsight.data.listing import Files, Listing


def list_folder(root: Path) -> Listing:
    files, skipped = walk(root)
    images = []
    for name in files:
        if looks_like_image(f"{root}/{name}"):
            images.append(name)
        else:
            skipped.append(Skipped(path=name, reason=NOT_AN_IMAGE))
    labels, splits = labels_and_splits(images)
    return Listing(Files(root, images), images, labels, None, splits, skipped)
