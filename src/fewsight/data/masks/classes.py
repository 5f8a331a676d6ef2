"""Which values of a set of masks are classes, and which mark pixels that were not painted."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.data.annotations.voc_masks import usual_colour
from fewsight.data.limits import MOST_MASK_CLASSES
from fewsight.data.masks import blur
from fewsight.data.masks.files import BLANK, StoredMask, code_of, colours_of, in_colour
from fewsight.data.masks.legend_files import ClassList, ListedClass
from fewsight.targets.masks import VOID, Legend, MaskValue, value_in_words

_USUAL_VOID = 255
_LARGEST_INDEX_BESIDE_VOID = 199
_MOST_THIN_VALUES = 8
"""With more values that fill no region, they are the steps of smooth edges, and no scribbles."""
_FEWEST_TO_DOUBT_A_VALUE = 4
_MANY_COLOURS = 8
_BACKGROUND = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
_FIX = (
    "Paint it as one of the classes, or list the classes in a file classes.txt beside the masks, with lines "
    "like '{}: name'."
)


class Survey(NamedTuple):
    """What one mask holds, without its pixels."""

    name: str
    pixels: dict[int, int]
    flat_pixels: dict[int, int]
    """By each value's code."""
    stored: StoredMask
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, mask: StoredMask) -> "Survey":
        def tally(codes: np.ndarray) -> dict[int, int]:
            return dict(zip(*(each.tolist() for each in np.unique(codes, return_counts=True)), strict=True))

        flat = mask.codes[blur.is_flat(mask.codes)]
        return cls(name, tally(mask.codes), tally(flat), mask._replace(codes=np.empty(0)), mask.codes.shape)

    def in_colour(self) -> "Survey":
        """Return it with the colours that its indices show."""

        def recoded(counts: dict[int, int]) -> dict[int, int]:
            joined: Counter[int] = Counter()
            for colour, count in zip(
                in_colour(np.array(list(counts), int), self.stored.palette), counts.values(), strict=True
            ):
                joined[int(colour)] += count
            return joined

        return (
            self
            if self.stored.is_colour
            else self._replace(pixels=recoded(self.pixels), flat_pixels=recoded(self.flat_pixels))
        )


@dataclass(frozen=True)
class MaskClasses:
    """The legend of a set of masks, and the way from their stored values to its classes."""

    legend: Legend
    is_colour: bool
    places: dict[int, int]
    """The place in the legend, or ``VOID``, by each known code."""
    listed_in: ClassList | None = None

    def value(self, code: int) -> MaskValue:
        """Return a code as the user knows it."""
        return _value(code, self.is_colour)

    def is_exact(self, codes: Iterable[int]) -> bool:
        """Tell whether a mask with these values needs no sharpening."""
        return all(code in self.places for code in codes)

    def indices(self, mask: StoredMask, name: str) -> tuple[np.ndarray, bool]:
        """Return [H, W] int16 places in the legend, and whether blurred pixels had to be given one."""
        codes = in_colour(mask.codes, mask.palette) if self.is_colour and not mask.is_colour else mask.codes
        strays = [code for code in np.unique(codes).tolist() if code not in self.places]
        if strays:
            known = [code for code in self.places if code != BLANK]
            stray: int | None = strays[0]
            if blur.are_far_apart(known, self.is_colour) and not (mask.palette and not self.is_colour):
                stray = blur.stray_value(codes, known, self.is_colour, mask.is_lossy)
            if stray is not None:
                raise self._unknown(name, stray)
            codes = blur.sharpened(codes, known, self.is_colour)
        ordered = np.array(sorted(self.places))
        places = np.array([self.places[code] for code in ordered.tolist()], np.int16)
        return places[np.searchsorted(ordered, codes)], bool(strays)

    def _unknown(self, name: str, code: int) -> FewsightError:
        value = value_in_words(self.value(code))
        what = f"the colour {value}" if self.is_colour else f"the value {value}"
        if self.listed_in is None:
            return FewsightError(
                f"The mask {name} has {what}, which is not among the classes of the other masks: "
                f"{self.legend.in_words()}. {_FIX.format(value)}"
            )
        return FewsightError(
            f"The mask {name} has {what}, for which {self.listed_in.source} has no class. Paint it as one of "
            f"{self.legend.in_words()}{', or add it there' * bool(self.listed_in.path)}."
        )


def _value(code: int, is_colour: bool) -> MaskValue:
    return tuple(colours_of(np.array(code)).tolist()) if is_colour else code


def classes_of(
    surveys: Sequence[Survey], lists: Iterable[ClassList], void: Sequence[str] = ()
) -> MaskClasses:
    """Settle the classes of masks, by the first of the ``lists`` that fits or else by their values.

    Args:
        void: What the user gave as ``--void``: values, colours or names.
    """
    palette = _shared_palette(surveys)
    is_colour = palette is None or any(each.stored.is_colour for each in surveys)
    if is_colour:
        surveys = [each.in_colour() for each in surveys]
        palette = {}
    pixels = _total(each.pixels for each in surveys)
    painted = [code for code, _ in pixels.most_common() if code != BLANK]
    fitting = ((each, _named_codes(each.classes, painted, is_colour, palette or {})) for each in lists)
    listed_in, named = next((pair for pair in fitting if pair[1]), (None, {}))
    if listed_in is None:
        named = {
            code: ListedClass(value_in_words(_value(code, is_colour)))
            for code in _codes_in_use(surveys, is_colour)
        }
    # In masks of 0 and 255 alone, 255 is what was painted.
    may_be_void = not is_colour and _USUAL_VOID in pixels and not set(painted) <= {0, _USUAL_VOID}
    if may_be_void and listed_in is not None and _are_indices(named):
        named.setdefault(_USUAL_VOID, ListedClass("void"))

    unpainted = {code for code, each in named.items() if each.is_void} | _asked_codes(void, named, is_colour)
    if listed_in is None and not void and not is_colour:
        unpainted |= _usual_void(surveys, list(named))
    classes = {
        code: each.name
        for code, each in sorted(named.items(), key=lambda pair: 0 if listed_in else pair[0])
        if code not in unpainted
    }
    is_on_a_layer = any(each.stored.is_transparent for each in surveys)
    blank_class = _class_of_transparent(classes, pixels, is_colour) if is_on_a_layer else None
    if blank_class is not None:
        classes = {blank_class: value_in_words(_value(blank_class, is_colour))} | classes
    if BLANK in pixels and not is_on_a_layer:
        notify("The masks' negative pixels are taken as not painted.", kind="negative pixels taken as void")
    if len(set(classes.values())) > MOST_MASK_CLASSES:
        raise FewsightError(
            f"The masks have {len(classes):,} different values, and a model takes at most "
            f"{MOST_MASK_CLASSES} classes. If each object has its own value, save masks with one value for "
            "each class."
        )

    names = list(dict.fromkeys(classes.values()))
    first_codes = {name: code for code, name in reversed(classes.items())}
    legend = Legend(
        names=tuple(names),
        values=tuple(_value(first_codes[name], is_colour) for name in names),
        void=tuple(_value(code, is_colour) for code in sorted(unpainted)),
        is_named=listed_in is not None and any(name != str(code) for code, name in classes.items()),
        palette=() if is_colour else _flat_palette(surveys),
    )
    places = dict.fromkeys([BLANK, *unpainted], VOID) | {
        code: names.index(name) for code, name in classes.items()
    }
    if blank_class is not None:
        places[BLANK] = places[blank_class]
    return MaskClasses(legend, is_colour, places, listed_in)


def _total(tallies: Iterable[dict[int, int]]) -> Counter[int]:
    total: Counter[int] = Counter()
    for each in tallies:
        total.update(each)
    return total


def _shared_palette(surveys: Sequence[Survey]) -> dict[int, int] | None:
    """Return the colour of each index in use, or ``None`` if each file numbers its colours in its own way."""
    colours: dict[int, int] = {}
    for each in surveys:
        own = each.stored.palette
        for index in each.pixels if own else ():
            if index < len(own) and colours.setdefault(index, own[index]) != own[index]:
                return None
    return colours


def _flat_palette(surveys: Sequence[Survey]) -> tuple[int, ...]:
    longest = max((each.stored.palette for each in surveys), key=len)
    used = _shared_palette(surveys) or {}
    colours = [used.get(index, colour) for index, colour in enumerate(longest)]
    return tuple(colours_of(np.array(colours, int)).ravel().tolist())


def _named_codes(
    classes: Sequence[ListedClass], painted: Sequence[int], is_colour: bool, palette: dict[int, int]
) -> dict[int, ListedClass]:
    """Return a list's classes by their codes, or nothing if it is not about these masks."""
    if not painted:
        return {}
    colours = {code_of(each.colour): each for each in classes if each.colour}
    numbers = {each.number: each for each in classes if each.number is not None}
    if not numbers:
        numbers = _by_place([each for each in classes if each.name != "__ignore__"], painted, is_colour)
    if is_colour:
        # Pascal VOC gives every index a colour.
        named = colours or {code_of(usual_colour(number)): each for number, each in numbers.items()}
        named = named if colours else named | {code_of(usual_colour(_USUAL_VOID)): ListedClass("void")}
        if not colours and not set(painted[:2]) <= set(named):
            return {}
    elif classes[0].number is None and colours:
        shown = {code: palette.get(code, code_of((min(code, 255),) * 3)) for code in painted}
        by_colour = {code: colours[colour] for code, colour in shown.items() if colour in colours}
        named = by_colour if set(painted[:2]) <= set(by_colour) else numbers
    else:
        named = numbers
    if 0 in painted and 0 not in named:
        named = {0: ListedClass("background")} | named
    is_known = [code in named or (code == _USUAL_VOID and not is_colour) for code in painted[:2]]
    return (
        named if any(is_known) and (all(is_known) or bool(colours) or classes[0].number is not None) else {}
    )


def _by_place(
    classes: Sequence[ListedClass], painted: Sequence[int], is_colour: bool
) -> dict[int, ListedClass]:
    """Number a list from 0, or from 1 where it leaves the background out."""
    has_background = any(_BACKGROUND.fullmatch(each.name) for each in classes)
    if has_background:
        classes = [
            each._replace(name="background") if _BACKGROUND.fullmatch(each.name) else each for each in classes
        ]
    if not is_colour and sorted(painted[:2]) == [0, 255] and len(classes) <= 2 and 1 not in painted:
        return dict(zip((0, 255)[-len(classes) :], classes, strict=True))
    highest = max((code for code in painted if code != _USUAL_VOID), default=0)
    return dict(enumerate(classes, int(not has_background and (is_colour or highest == len(classes)))))


def _are_indices(codes: Iterable[int]) -> bool:
    """Tell whether these count classes from 0 or 1, and are no greys that were chosen to be seen."""
    others = sorted(set(codes) - {_USUAL_VOID, BLANK})
    return (
        bool(others)
        and 0 < others[-1] <= _LARGEST_INDEX_BESIDE_VOID
        and not blur.are_far_apart(others, False)
    )


def _codes_in_use(surveys: Sequence[Survey], is_colour: bool) -> list[int]:
    """Return the values that are classes or void, where no list says. Others will stop the command."""
    pixels = _total(each.pixels for each in surveys)
    flat_pixels = _total(each.flat_pixels for each in surveys)
    codes = [code for code in pixels if code != BLANK]
    is_lossy = any(each.stored.is_lossy for each in surveys)
    if is_lossy and not is_colour and max(codes, default=0) in range(1, blur.LEAST_SEPARATION):
        raise FewsightError(
            f"The masks, such as {surveys[0].name}, hold class numbers and were saved as JPEG, which mixes "
            "those up. Save them again as PNG."
        )
    thin = [code for code in codes if flat_pixels[code] < 0.1 * pixels[code]]
    is_blurred = len(thin) > _MOST_THIN_VALUES and len(thin) > len(codes) / 2
    if is_lossy or (is_blurred and (is_colour or blur.LEAST_SEPARATION * 4 <= max(codes) <= 255)):
        found = blur.classes_beneath(pixels, flat_pixels, is_colour)
        in_use = [blur.classes_beneath(each.pixels, each.flat_pixels, is_colour) for each in surveys]
        masks_with = Counter(
            code for code in found for own in in_use if not blur.are_far_apart([code, *own], is_colour)
        )
    else:
        found = codes
        masks_with = Counter(code for each in surveys for code in each.pixels)
    recurring = [code for code in found if masks_with[code] > 1]
    if len(surveys) < _FEWEST_TO_DOUBT_A_VALUE or not 1 < len(recurring) < _MANY_COLOURS:
        return found
    # A rare class may be in one mask only. Its index then continues the others.
    may_be_rare = (
        [] if is_colour else [code for code in found if code < 2 * len(recurring) or code == _USUAL_VOID]
    )
    return sorted({*recurring, *may_be_rare})


def _usual_void(surveys: Sequence[Survey], codes: Sequence[int]) -> set[int]:
    """Return 255 among class numbers, and any value that the files declare to be no data."""
    declared = {each.stored.no_data for each in surveys if each.stored.no_data is not None} & {*codes}
    void = declared if len(codes) - len(declared) > 1 else set()
    if _USUAL_VOID not in codes or not _are_indices(codes):
        return void
    with_each = [[each.name for each in surveys if code in each.pixels] for code in (1, _USUAL_VOID)]
    if sorted(codes) == [0, 1, _USUAL_VOID] and set(with_each[0]).isdisjoint(with_each[1]) and not declared:
        raise FewsightError(
            f"The mask {with_each[0][0]} is painted with 1, and {with_each[1][0]} with 255. If those are one "
            "class, save all masks alike. If 255 marks pixels that were not painted, give --void 255."
        )
    return void | {_USUAL_VOID}


def _asked_codes(void: Sequence[str], named: dict[int, ListedClass], is_colour: bool) -> set[int]:
    """Return the codes that ``--void`` names. A value that no mask has is taken as it is."""
    codes = set()
    for asked in void:
        text = asked.strip().casefold()
        numbers = [int(each) for each in re.findall(r"\d+", text)]
        if found := {code for code, each in named.items() if each.name.casefold() == text}:
            codes |= found
        elif re.fullmatch(r"#[0-9a-f]{6}", text) and is_colour:
            codes.add(int(text[1:], 16))
        elif re.fullmatch(r"[\d, ]+", text) and len(numbers) == 1 and not is_colour:
            codes.add(numbers[0])
        elif re.fullmatch(r"[\d, ]+", text) and len(numbers) in (1, 3) and max(numbers) < 256 and is_colour:
            codes.add(code_of(tuple(numbers * (3 // len(numbers)))))
        elif text != "none":
            legend = Legend(
                tuple(each.name for each in named.values()), tuple(_value(code, is_colour) for code in named)
            )
            raise FewsightError(f"--void '{asked}' is no value of the masks. They have {legend.in_words()}.")
    return codes


def _class_of_transparent(classes: dict[int, str], pixels: Counter[int], is_colour: bool) -> int | None:
    """Return the code of the background, where one class was painted on a transparent layer."""
    if sum(code in pixels for code in classes) > 1:
        notify(
            "The masks' transparent pixels are taken as not painted.", kind="transparent pixels taken as void"
        )
        return None
    code = code_of((255, 255, 255) if is_colour else 255) if 0 in classes and 0 in pixels else 0
    notify(
        "One class is painted on a transparent layer, so the transparent pixels are taken as the background, "
        f"with the value {value_in_words(_value(code, is_colour))}.",
        kind="transparent pixels taken as background",
    )
    return code


def notify_of_classes(classes: MaskClasses, blurred: Sequence[str]) -> None:
    """Say what the values were taken to mean."""
    legend = classes.legend
    source = "" if classes.listed_in is None else f", by {classes.listed_in.source}"
    void = "If one marks pixels that were not painted, name it with --void."
    if legend.void:
        void = f"Pixels of {', '.join(map(value_in_words, legend.void))} are neither learned from nor scored."
    notify(
        f"The masks have {counted(len(legend.names), 'class', 'classes')}{source}: {legend.in_words()}. "
        f"{void}",
        kind="classes were read from the masks",
    )
    if blurred:
        notify(
            f"In {counted(len(blurred), 'mask')} with blurred edges, each pixel is given the nearest class",
            kind="blurred masks sharpened",
            examples=blurred,
        )
