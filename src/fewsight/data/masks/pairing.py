"""Which image each mask belongs to, by their names and folders."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.data.layouts.masks import image_keys, mask_keys, stem_of, words_of_folders
from fewsight.data.names import split_in

_FIX = (
    "Name the folder of the masks to use with --masks, where each has its image's name and subfolders. Or "
    "add a table with the columns path and mask."
)


class Pairs(NamedTuple):
    """The masks that found an image, and those that did not."""

    mask_of: dict[int, int]
    """The place of its mask, by the place of each image that has one."""
    strays: list[int]


def is_any_named(images: Sequence[str], masks: Sequence[str]) -> bool:
    """Tell whether some mask is named after one of the images."""
    keys = {key for image in images for key in image_keys(image)}
    return any(key in keys for mask in masks for key in mask_keys(mask))


def none_is_named(images: Sequence[str], masks: Sequence[str]) -> str:
    """Say that no mask is named after an image, and what to do."""
    return (
        f"No mask is named after an image: the mask {masks[0]} would belong to one called "
        f"{stem_of(masks[0])}, and the images are named like {images[0]}. {_FIX}"
    )


def pair_masks(images: Sequence[str], masks: Sequence[str]) -> Pairs:
    """Pair masks with images, all given by paths with forward slashes. Stop where that is unclear."""
    by_key: dict[str, list[int]] = defaultdict(list)
    for place, image in enumerate(images):
        for key in image_keys(image):
            by_key[key].append(place)
    folders = [words_of_folders(image) for image in images]
    splits = list(map(_splits_in, folders))
    in_folder: dict[str, list[int]] = defaultdict(list)
    for place, image in enumerate(images):
        in_folder[image.rpartition("/")[0]].append(place)

    def owners(mask: str) -> list[int]:
        """Return the images of that name whose folders are most like the mask's."""
        words = words_of_folders(mask)
        split = _splits_in(words)
        for key in mask_keys(mask):
            # Every split may have its own 001.png.
            named = [at for at in by_key.get(key, ()) if not (split and splits[at]) or split & splits[at]]
            if len(named) > 1:
                beside = set(in_folder.get(mask.rpartition("/")[0], ()))
                likeness = [(at in beside, len(words & folders[at])) for at in named]
                best = max(likeness)
                return [at for at, own in zip(named, likeness, strict=True) if own == best]
            if named:
                return named
        return []

    pairs = Pairs({}, [])
    for place, mask in enumerate(masks):
        found = owners(mask)
        if len(found) > 1:
            raise FewsightError(
                f"The mask {mask} could belong to {images[found[0]]} or to {images[found[1]]}. {_FIX}"
            )
        if not found:
            pairs.strays.append(place)
        elif pairs.mask_of.setdefault(found[0], place) != place:
            raise FewsightError(
                f"{images[found[0]]} has two masks, {masks[pairs.mask_of[found[0]]]} and {mask}. If each "
                f"shows one class or object, paint them into one. {_FIX}"
            )
    if masks and not pairs.mask_of:
        raise FewsightError(none_is_named(images, masks))
    return pairs


def _splits_in(words: frozenset[str]) -> set[str]:
    return {mention[0] for word in words if (mention := split_in(word))}
