"""Making a data set of a listing, and saying what is left out or assumed on the way."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Skipped
from fewsight.data.conversion import ConvertedImages, ListedImages
from fewsight.data.decoding.facts import HIDDEN_ON, Trait, having
from fewsight.data.decoding.files import NOT_AN_IMAGE
from fewsight.data.decoding.gdal_metadata import SIDECAR_SUFFIXES
from fewsight.data.decoding.picture import BACKGROUNDS
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.listing import Listing
from fewsight.data.io.text_column import TextColumn
from fewsight.data.names import unify_labels
from fewsight.data.saved_labels.moving import Fingerprints

_FEW_FILES = 10


def assemble(name: str, listing: Listing) -> ImageDataset:
    """Return the images of a listing that can be used."""
    return usable_images(listed_images(name, listing))


def listed_images(name: str, listing: Listing) -> ImageDataset:
    """Return a row for every image of a listing, without opening any. Some may prove to be unreadable."""
    count = len(listing.paths)
    if not count:
        raise _no_images(name, listing.skipped)
    nothing = [None] * count
    return ImageDataset(
        name=name,
        paths=listing.paths if isinstance(listing.paths, TextColumn) else list(listing.paths),
        labels=nothing if listing.labels is None else listing.labels,
        groups=nothing if listing.groups is None else list(listing.groups),
        splits=nothing if listing.splits is None else list(listing.splits),
        skipped=listing.skipped,
        parts=(ConvertedImages(ListedImages(name, listing)),),
        places=np.stack([np.zeros(count, np.int64), np.arange(count)], axis=1),
    )


def usable_images(listed: ImageDataset, names_skipped: bool = True) -> ImageDataset:
    """Decode the result of :func:`listed_images`, and leave out and name the images that cannot be used."""
    (part,) = listed.parts
    skipped = _without_sidecars([*listed.skipped, *part.listed.skipped()], listed.paths)
    skipped = rarest_first(skipped)
    rows = np.flatnonzero(part.is_usable[listed.places[:, 1]])
    if not len(rows):
        raise _no_images(listed.name, skipped)
    images = listed if len(rows) == len(listed) else listed.subset(rows)
    images = replace(images, labels=unify_labels(images.labels), skipped=skipped)
    _refuse_other_pictures(images, part.listed.listing.fingerprints)
    if names_skipped:
        notify_of_skipped(images)
    _notify_of_assumptions(images, part)
    _notify_of_background(images, part)
    return images


def _refuse_other_pictures(images: ImageDataset, fingerprints: Sequence[str | None] | None) -> None:
    if fingerprints is None:
        return
    if changed := Fingerprints(images).changed(fingerprints[row] for row in images.places[:, 1]):
        raise FewsightError(
            f"{counted(len(changed), 'row')} of {images.name} no longer name the picture that was chosen, as "
            f"the shards have been rewritten: {examples([images.paths[row] for row in changed[:10]])}. "
            "Restore the shards, or make the table again."
        )


def notify_of_skipped(images: ImageDataset) -> None:
    """Name the files that were left out, if there are any."""
    if images.skipped:
        notify(
            f"{counted(len(images.skipped), 'file')} in {images.name} left out",
            kind="files left out",
            examples=_described(images.skipped),
        )


def rarest_first(skipped: Sequence[Skipped]) -> list[Skipped]:
    """Order files so that a thousand thumbnails do not hide the one sample that lacks a channel."""
    counts = Counter(skip.reason for skip in skipped)
    return sorted(
        skipped,
        key=lambda skip: (skip.reason == NOT_AN_IMAGE, max(counts[skip.reason], _FEW_FILES), skip.path),
    )


def _without_sidecars(skipped: list[Skipped], paths: Sequence[str]) -> list[Skipped]:
    """Drop GDAL's files beside an image from ``skipped``, as they are read with it."""
    if not any(skip.path.endswith(SIDECAR_SUFFIXES) for skip in skipped):
        return skipped
    sidecars = {path + suffix for path in paths for suffix in SIDECAR_SUFFIXES}
    return [skip for skip in skipped if skip.path not in sidecars]


def _described(skipped: Sequence[Skipped]) -> list[str]:
    return [f"{skip.path} ({skip.reason})" for skip in skipped]


def _no_images(name: str, skipped: Sequence[Skipped]) -> FewsightError:
    left_out = f" Left out: {examples(_described(skipped), separator='; ')}." if skipped else ""
    return FewsightError(
        f"Found no readable images in {name}.{left_out} Name a folder, archive or label table of images."
    )


def _notify_of_assumptions(images: ImageDataset, part: ConvertedImages) -> None:
    is_usable = part.is_usable
    affected: dict[str, list[str]] = {}
    for row, notes in part.decoded.notes.items():
        if is_usable[row]:
            for note in notes:
                affected.setdefault(note, []).append(part.listed.listing.paths[row])
    for note, paths in affected.items():
        notify(
            f"In {counted(len(paths), 'image')} of {images.name} ({examples(paths, 2)}), {note}.",
            kind="images that were converted or read on an assumption",
            count=len(paths),
        )


def _notify_of_background(images: ImageDataset, part: ConvertedImages) -> None:
    background = part.reading.background
    if background is None:
        return
    facts = part.decoded.facts[images.places[:, 1]]
    transparent = list(compress(images.paths, having(facts, Trait.TRANSPARENT)))
    reason = "" if BACKGROUNDS[background] == "white" else ", on which their shapes show best"
    notify(
        f"Transparent pixels in {counted(len(transparent), 'image')} of {images.name} are laid on "
        f"{BACKGROUNDS[background]}{reason}",
        kind="transparent images laid on a background",
        examples=transparent,
    )
    hidden = list(compress(images.paths, having(facts, HIDDEN_ON[background])))
    if hidden:
        notify(
            f"No plain background suits all of {images.name}. Some outlines are faint on this one",
            kind="shapes that are faint on the background",
            examples=hidden,
        )
