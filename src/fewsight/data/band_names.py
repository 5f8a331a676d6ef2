"""Matching the bands of images by the names that their files give them."""

import re
from collections import Counter
from collections.abc import Sequence

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify

Names = tuple[str, ...]


def _key(name: str) -> str:
    """Return a spelling in which ``B02``, ``b2`` and ``B_2`` are one band."""
    return re.sub(r"(?<![\d.])0+(?=\d)", "", re.sub(r"[\s_]+", "", name.casefold()))


def _keys(names: Names) -> frozenset[str]:
    return frozenset(map(_key, names))


def usable_names(names: Names) -> Names:
    """Return the names if they tell several bands apart, and otherwise none."""
    return names if len(_keys(names)) == len(names) > 1 and all(names) else ()


def are_colours(names: Sequence[str]) -> bool:
    """Tell whether these are the names of red, green and blue, in that order."""
    return [*map(_key, names)] in (["red", "green", "blue"], ["r", "g", "b"])


def colour_positions(names: Names) -> list[int] | None:
    """Return where red, green and blue are, by those words or by Sentinel-2's names, if that can be told."""
    is_sentinel = positions(("B8A",), names) is not None
    return positions(("B4", "B3", "B2") if is_sentinel else ("red", "green", "blue"), names)


def positions(wanted: Names, names: Names) -> list[int] | None:
    """Return where each of ``wanted`` is in ``names``, or ``None`` if one is lacking."""
    place = {_key(name): index for index, name in enumerate(names)}
    return [place[_key(name)] for name in wanted] if _keys(wanted) <= place.keys() else None


def common_names(set_name: str, names_of_images: Sequence[Names], paths: Sequence[str]) -> Names:
    """Return the names, in the order of most images, by which the bands of a set are arranged."""
    orders = Counter(names for names in names_of_images if names)
    schemes: Counter[frozenset[str]] = Counter()
    for names, count in orders.items():
        schemes[_keys(names)] += count
    # Names that change from file to file, such as dates, describe an image and not a kind of band.
    if not schemes or len(schemes) > max(2, orders.total() / 2):
        return ()
    scheme = schemes.most_common(1)[0][0]
    common = next(names for names, _ in orders.most_common() if _keys(names) == scheme)

    def images_with(chosen: set[Names]) -> list[str]:
        return [path for path, names in zip(paths, names_of_images, strict=True) if names in chosen]

    renamed = {names for names in orders if _keys(names) != scheme}
    for names in sorted(renamed):
        if _keys(names) & scheme:
            raise FewsightError(
                f"In {set_name}, {images_with({names})[0]} has the bands {', '.join(names)}, and "
                f"{images_with({common})[0]} has {', '.join(common)}. Either they are different bands, and "
                "one kind has to be left out, or they are the same and need the same names."
            )
    reordered = {names for names in orders.keys() - renamed if [*map(_key, names)] != [*map(_key, common)]}
    if reordered:
        moved = images_with(reordered)
        notify(
            f"The bands of {counted(len(moved), 'image')} in {set_name} are put in the order of the rest "
            f"({', '.join(common)})",
            kind="bands matched by name",
            examples=moved,
        )
    if renamed:
        notify(
            f"Some images in {set_name} share no band name with the rest ({', '.join(common)}), so their "
            "bands are matched by position",
            kind="bands matched by position",
            examples=images_with(renamed),
        )
    return common
