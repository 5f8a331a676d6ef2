"""A listing, decoded, as one set of images; what is left out or assumed on the way is said aloud."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.core.wording import counted, examples
from fewsight.data.band_names import common_names
from fewsight.data.conversion import Conversion, Reading
from fewsight.data.decoding.files import NOT_AN_IMAGE
from fewsight.data.decoding.gdal_metadata import SIDECAR_SUFFIXES
from fewsight.data.decoding.transparency import BACKGROUNDS
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.listing import Listing
from fewsight.data.io.store import Shelf
from fewsight.data.io.survey import Survey, survey
from fewsight.data.names import unify_labels
from fewsight.data.reading import TWO_READINGS, best_background, scale_in_words
from fewsight.data.traits import HIDDEN_ON, Trait, having
from fewsight.data.value_ranges import ValueRange, gain_towards, kinds_of

_LARGEST_SHARE_OF_STRAYS = 0.05


def assemble(name: str, listing: Listing) -> ImageDataset:
    if not listing.paths:
        raise _no_images(name, listing.skipped)
    found = survey(listing.source)
    bands, usable = _common_bands(found.facts["bands"])
    skipped = [
        *listing.skipped,
        *(_skip(listing.paths[row], found, row, bands) for row in np.flatnonzero(~usable).tolist()),
    ]
    skipped = _without_sidecars(skipped, listing.paths)
    if not usable.any():
        raise _no_images(name, _sorted(skipped))
    kinds, ranges, strays = _value_ranges(name, listing.paths, found, usable)
    skipped = _sorted([*skipped, *strays])
    usable = kinds >= 0
    rows = np.flatnonzero(usable)

    def kept(column: Sequence[str | None] | None) -> list[str | None]:
        return [None] * len(rows) if column is None else list(compress(column, usable))

    facts = found.facts[rows]
    paths = list(compress(listing.paths, usable))
    namings = [*map(tuple, found.namings)]
    reading = Reading(
        background=best_background(facts),
        band_names=common_names(name, [namings[code] for code in facts["naming"].tolist()], paths),
        ranges=ranges,
    )
    conversion = Conversion(
        background=reading.background,
        band_names=reading.band_names,
        gains=tuple(values.gain for values in ranges),
    )
    shelf = Shelf(found, kinds, reading, conversion, listing.lease)
    images = ImageDataset(
        name=name,
        paths=paths,
        labels=unify_labels(kept(listing.labels)),
        groups=kept(listing.groups),
        splits=kept(listing.splits),
        content_hashes=facts["digest"].copy(),
        skipped=skipped,
        bands=shelf.bands,
        dtype=shelf.dtype,
        sizes=np.stack([facts["height"], facts["width"]], axis=1).astype(np.int64),
        depths=facts["depth"].copy(),
        shelves=(shelf,),
        places=np.stack([np.zeros_like(rows), rows], axis=1),
    )
    if skipped:
        notify(
            f"{counted(len(skipped), 'file')} in {name} left out",
            kind="files left out",
            examples=[f"{skip.path} ({skip.reason})" for skip in skipped],
        )
    _notify_of_assumptions(images, facts["remark"], found.remarks)
    _notify_of_background(images, facts, reading.background)
    return images


def _sorted(skipped: Sequence[Skipped]) -> list[Skipped]:
    return sorted(skipped, key=lambda skip: (skip.reason == NOT_AN_IMAGE, skip.path))


def _without_sidecars(skipped: list[Skipped], paths: Sequence[str]) -> list[Skipped]:
    """GDAL's files beside an image are read with it, so they are not left out."""
    if not any(skip.path.endswith(SIDECAR_SUFFIXES) for skip in skipped):
        return skipped
    sidecars = {path + suffix for path in paths for suffix in SIDECAR_SUFFIXES}
    return [skip for skip in skipped if skip.path not in sidecars]


def _value_ranges(
    name: str, paths: Sequence[str], found: Survey, usable: np.ndarray
) -> tuple[np.ndarray, tuple[ValueRange, ...], list[Skipped]]:
    """Bring all images to the scale of the commonest kind.

    Returns:
        Each row's place among the ranges, or -1; the ranges; and the few strays whose scale cannot be told.
    """
    rows = np.flatnonzero(usable)
    ids = kinds_of(found.facts[rows])
    groups = sorted((rows[ids == kind] for kind in np.unique(ids)), key=len, reverse=True)
    usual = ValueRange.of(found.facts[groups[0]])
    kinds = np.full(len(usable), -1, np.int8)
    kinds[groups[0]] = 0
    ranges = [usual]
    strays: list[Skipped] = []
    for group in groups[1:]:
        values = ValueRange.of(found.facts[group])
        gain = gain_towards(values, usual, is_one_set=True)
        mix = (
            f"{name} mixes bit depths or scales: {values} in {counted(len(group), 'image')} (such as "
            f"{paths[group[0]]}), and {usual} in {usual.count:,} (such as {paths[groups[0][0]]})."
        )
        if gain is not None:
            kinds[group] = len(ranges)
            ranges.append(values.model_copy(update={"gain": gain}))
            notify(
                f"{mix} They are put on one scale, on which {scale_in_words(values, gain, usual)}.",
                kind="images brought to the scale of the rest",
                count=len(group),
            )
        elif len(group) <= _LARGEST_SHARE_OF_STRAYS * len(rows):
            reason = f"it is on another scale than most images here, which have {usual}"
            strays += [Skipped(path=paths[row], reason=reason) for row in group.tolist()]
        else:
            raise FewsightError(f"{mix} {TWO_READINGS} Save them all in the same type and units.")
    return kinds, tuple(ranges), strays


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


def _notify_of_assumptions(images: ImageDataset, codes: np.ndarray, remarks: Sequence[Sequence[str]]) -> None:
    affected: dict[str, list[str]] = {}
    for index in np.flatnonzero(codes).tolist():
        for note in remarks[codes[index]]:
            affected.setdefault(note, []).append(images.paths[index])
    for note, paths in affected.items():
        notify(
            f"In {counted(len(paths), 'image')} of {images.name} ({examples(paths, 2)}), {note}.",
            kind="images that were converted or read on an assumption",
            count=len(paths),
        )


def _notify_of_background(images: ImageDataset, facts: np.ndarray, background: int | None) -> None:
    if background is None:
        return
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
