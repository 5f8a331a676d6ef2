"""Any folder to a listing."""

from pathlib import Path

from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.data.decoding.files import NOT_AN_IMAGE, has_image_suffix, looks_like_image
from fewsight.data.layouts.cifar import list_cifar
from fewsight.data.layouts.folder_names import read_folder_names
from fewsight.data.layouts.pcam import list_pcam
from fewsight.data.layouts.tables_in_folder import apply_tables
from fewsight.data.layouts.tiny_imagenet import list_tiny_imagenet
from fewsight.data.layouts.vtab import list_vtab, refuse_vtab_suite
from fewsight.data.layouts.walk import children, walk
from fewsight.data.layouts.wilds import list_wilds
from fewsight.data.listing import Files, Listing

_KNOWN_LAYOUTS = (list_tiny_imagenet, list_cifar, list_pcam, list_vtab, list_wilds)
"""Each gives ``None`` for a folder that is not its own."""
_DEEPEST_WRAPPING = 4


def list_folder(root: Path) -> Listing:
    return _known_layout(root) or _plain_folder(root)


def _known_layout(folder: Path) -> Listing | None:
    for _ in range(_DEEPEST_WRAPPING):
        if listing := next(filter(None, (read(folder) for read in _KNOWN_LAYOUTS)), None):
            return listing
        folders, files = children(folder)
        if len(folders) != 1 or any(map(has_image_suffix, files)):
            refuse_vtab_suite(folder, folders)
            break
        folder /= folders[0]
    return None


def _plain_folder(root: Path) -> Listing:
    files, skipped = walk(root)
    images = []
    for name in files:
        if looks_like_image(f"{root}/{name}"):
            images.append(name)
        else:
            skipped.append(Skipped(path=name, reason=NOT_AN_IMAGE))
    named = read_folder_names(images)
    listing = Listing(Files(root, images), images, named.labels, None, named.splits, skipped)
    listing = apply_tables(root, listing) or listing
    if listing.labels == named.labels:
        for notice in named.label_notices:
            notify(notice)
    return listing
