"""A listing, decoded, as one set of images; what is left out or assumed on the way is said aloud."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.data.decoding.files import NOT_AN_IMAGE
from fewsight.data.decoding.picture import Depth
from fewsight.data.image_set import ImageSet
from fewsight.data.listing import Listing
from fewsight.data.names import unify_labels
from fewsight.data.store import Shelf
from fewsight.data.survey import Survey, survey
from fewsight.data.wording import counted, examples


def assemble(name: str, listing: Listing) -> ImageSet:
    if not listing.paths:
        raise _no_images(name, listing.skipped)
    found = survey(listing.source)
    bands, usable = _common_bands(found.facts["bands"])
    skipped = [
        *listing.skipped,
        *(_skip(listing.paths[row], found, row, bands) for row in np.flatnonzero(~usable).tolist()),
    ]
    skipped.sort(key=lambda skip: (skip.reason == NOT_AN_IMAGE, skip.path))
    rows = np.flatnonzero(usable)
    if not len(rows):
        raise _no_images(name, skipped)

    def kept(column: Sequence[str | None] | None) -> list[str | None]:
        return [None] * len(rows) if column is None else list(compress(column, usable))

    facts = found.facts[rows]
    dtype = np.dtype(np.uint8 if (facts["depth"] == Depth.EIGHT).all() else np.float32)
    images = ImageSet(
        name=name,
        paths=list(compress(listing.paths, usable)),
        labels=unify_labels(kept(listing.labels)),
        groups=kept(listing.groups),
        splits=kept(listing.splits),
        digests=facts["digest"].copy(),
        skipped=skipped,
        bands=bands,
        dtype=dtype,
        sizes=np.stack([facts["height"], facts["width"]], axis=1).astype(np.int64),
        depths=facts["depth"].copy(),
        shelves=(Shelf(found, bands, dtype, listing.lease),),
        places=np.stack([np.zeros_like(rows), rows], axis=1),
    )
    if skipped:
        notify(f"{counted(len(skipped), 'file')} in {name} left out: {_some(skipped)}.")
    _notify_of_assumptions(images, facts["remark"], found.remarks)
    notify_of_mixed_depths(images)
    return images


def _common_bands(counts: np.ndarray) -> tuple[int, np.ndarray]:
    """The band count of most images, and which images have it. Grey and colour go together."""
    families = np.where(counts == 1, 3, counts)
    tally = Counter(families[counts > 0].tolist())
    family = max(tally, key=lambda bands: (tally[bands], bands), default=-1)
    usable = families == family
    return int(counts[usable].max(initial=0)), usable


def _skip(path: str, found: Survey, row: int, bands: int) -> Skipped:
    if own := int(found.facts["bands"][row]):
        return Skipped(path=path, reason=f"it has {counted(own, 'band')}, and most images here have {bands}")
    return Skipped(path=path, reason=found.remarks[found.facts["remark"][row]][0])


def _some(skipped: Sequence[Skipped]) -> str:
    return examples([f"{skip.path} ({skip.reason})" for skip in skipped], separator="; ")


def _no_images(name: str, skipped: Sequence[Skipped]) -> FewsightError:
    left_out = f" Left out: {_some(skipped)}." if skipped else ""
    return FewsightError(
        f"Found no readable images in {name}.{left_out} Name a folder, archive or label table of images."
    )


def _notify_of_assumptions(images: ImageSet, codes: np.ndarray, remarks: Sequence[Sequence[str]]) -> None:
    affected: dict[str, list[str]] = {}
    for index in np.flatnonzero(codes).tolist():
        for note in remarks[codes[index]]:
            affected.setdefault(note, []).append(images.paths[index])
    for note, paths in affected.items():
        notify(f"In {counted(len(paths), 'image')} of {images.name} ({examples(paths, 2)}), {note}.")


def notify_of_mixed_depths(images: ImageSet) -> None:
    depths, first, counts = np.unique(images.depths, return_index=True, return_counts=True)
    if len(depths) > 1:
        kinds = zip(depths, first, counts, strict=True)
        mix = ", ".join(
            f"{count:,} {Depth(depth)} (such as {images.paths[at]})" for depth, at, count in kinds
        )
        notify(
            f"{images.name} mixes bit depths: {mix}. They share one scale, on which 255 in 8 bits, 65535 in "
            "16 bits and the float 1 are equal. If that is wrong, save them all alike."
        )
