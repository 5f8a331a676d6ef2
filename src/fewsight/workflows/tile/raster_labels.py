"""Labels from mask rasters: their classes, and their places under each scene's pixels."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress
from fewsight.core.outputs import file_hash
from fewsight.data.rasters.class_attribute import MOST_CLASSES, means_void
from fewsight.data.rasters.class_raster import COLOUR, NO_CODE, ClassRaster, ToMask, open_class_raster
from fewsight.data.rasters.georeference import in_pixels_of, to_pixels, to_positions
from fewsight.data.rasters.opening import sidecars_of
from fewsight.data.rasters.placing import raster_in_words
from fewsight.data.rasters.scenes import Scene
from fewsight.workflows.tile.labels import (
    BACKGROUND,
    UNSAID,
    USUAL_VOID,
    LabelsElsewhere,
    Paint,
    Painter,
    SceneLabels,
    add_to,
    blank_canvas,
)
from fewsight.workflows.tile.pairing import Pairing

_LARGEST_INDEX = 63
"""Beside values up to this, 255 marks void. Beside larger ones, it is the last of some shades of grey."""


def raster_labels(files: Sequence[Path], scenes: Sequence[Scene], outside: str | None) -> SceneLabels:
    """Place the masks under the scenes. ``outside`` says what the ground is where they have no data."""
    pairing = Pairing(scenes)
    under: dict[str, list[tuple[Path, ToMask]]] = defaultdict(list)
    codes: set[int] = set()
    legend: dict[int, str] = {}
    guessed: list[str] = []
    digests, strays = [], []
    with progress("Reading masks", len(files)) as advance:
        for file in files:
            with open_class_raster(file) as mask:
                meant = pairing.scenes_for(file, has_place=mask.place is not None)
                own: set[int] = set()
                for scene in meant:
                    to_mask = _to_mask(mask, scene)
                    if to_mask and (found := mask.codes_under(to_mask, scene.height, scene.width)):
                        under[scene.name].append((file, to_mask))
                        own |= found
                if own:
                    names = {code: name for code, name in mask.legend().items() if code in own}
                    _add_names(legend, names, file)
                    codes |= own
                    guessed += [file.name] * (mask.place is None and not pairing.namesakes(file))
                    digests.append((file.name, _digest(file, names)))
                else:
                    strays.append(_why_unused(mask, meant))
            advance(1)
    if not under:
        raise LabelsElsewhere(f"No mask lies on a scene: {strays[0]}. Check that they belong together.")
    if strays:
        notify("Some masks are not used", kind="masks on no scene", examples=strays)
    if guessed:
        notify(
            "Only its size says that a mask is its scene's, as it has neither georeferencing nor the scene's "
            "name. Check that they match",
            kind="masks matched by size",
            examples=guessed,
        )
    value_of, names = _classes(codes, legend)
    background = _add_background(names) if outside == BACKGROUND else None
    painters = {name: Painter(partial(_opened, masks, value_of, background)) for name, masks in under.items()}
    return SceneLabels(names, painters, digests)


def _to_mask(mask: ClassRaster, scene: Scene) -> ToMask | None:
    """Return where the scene's pixels are in the mask, or ``None`` if nothing says so."""
    own, scenes = mask.place, scene.place
    if own and scenes and scenes.has_extent:
        if own.system and scenes.system:
            return partial(in_pixels_of, own, scenes)
        notify(
            "A mask or its scene states no coordinate system, so they are taken to share one.",
            kind="coordinate system assumed",
        )
        return lambda points: to_pixels(own, to_positions(scenes, points))
    scale = np.array(mask.source.shape[::-1]) / (scene.width, scene.height)
    # A smaller copy keeps the scene's proportions, to within a pixel of rounding on each side.
    if abs(scale[0] - scale[1]) > max(1, scale.max()) * (1 / scene.width + 1 / scene.height):
        return None
    if (scale != 1).any():
        notify(
            "A mask of another size than its scene, and without georeferencing, is taken to cover all of it.",
            kind="masks stretched",
        )
    return lambda points: points * scale


def _why_unused(mask: ClassRaster, meant: Sequence[Scene]) -> str:
    if not meant:
        return f"{mask.path.name} cannot be placed by georeferencing, and is named after no scene"
    scene = meant[0]
    return (
        f"{mask.path.name} spans {raster_in_words(mask.place, *mask.source.shape)} and has no data on "
        f"{scene.name}, which spans {raster_in_words(scene.place, scene.height, scene.width)}"
    )


def _add_names(legend: dict[int, str], names: Mapping[int, str], file: Path) -> None:
    for code, name in names.items():
        if legend.setdefault(code, name) != name:
            raise FewsightError(
                f"The value {code} is '{name}' in {file.name}, and '{legend[code]}' in another mask. Give "
                "all masks the same values."
            )


def _digest(file: Path, names: Mapping[int, str]) -> str:
    hashes = [file_hash(each) for each in (file, *sidecars_of(file))]
    return hashlib.sha256(json.dumps([hashes, sorted(names.items())]).encode()).hexdigest()


def _classes(codes: Collection[int], legend: Mapping[int, str]) -> tuple[dict[int, int], dict[int, str]]:
    """Return the value of each code that is a class, and the name of each value."""
    kept = sorted(code for code in codes if not means_void(legend.get(code, "")))
    others = [code for code in kept if code != USUAL_VOID]
    if USUAL_VOID in kept and USUAL_VOID not in legend and 0 < max(others, default=0) <= _LARGEST_INDEX:
        notify(
            f"The masks' value {USUAL_VOID} is taken as unlabelled. If it is a class, name it in a "
            "classes.txt beside them.",
            kind="255 taken as void",
        )
        kept = others
    if not 0 < len(kept) < MOST_CLASSES:
        raise FewsightError(
            f"The masks have {len(kept):,} classes, and need from 1 to {MOST_CLASSES - 1}. Give --masks "
            "others, or give --masks none."
        )
    fits = kept[0] >= 0 and kept[-1] <= USUAL_VOID
    if not fits:
        notify(
            "The masks' values or colours do not fit in 8 bits, so they are numbered anew in classes.txt.",
            kind="classes renumbered",
        )
    value_of = {code: code if fits else number for number, code in enumerate(kept)}
    return value_of, {value: legend.get(code) or _name(code) for code, value in value_of.items()}


def _name(code: int) -> str:
    return f"colour {code - COLOUR:06x}" if code >= COLOUR else str(code)


def _add_background(names: dict[int, str]) -> int:
    """Return the value of the background: the class of that name, else a 0 without one, else a new one."""
    named = [value for value, name in names.items() if name.lower() == BACKGROUND]
    value = named[0] if named else next(each for each in count() if names.get(each, "0") == "0")
    names[value] = names[value] if named else BACKGROUND
    return value


@contextmanager
def _opened(
    masks: Sequence[tuple[Path, ToMask]], value_of: Mapping[int, int], background: int | None
) -> Iterator[Paint]:
    codes = np.array([NO_CODE, *sorted(value_of)])
    values = np.array([UNSAID, *(value_of[code] for code in sorted(value_of))], np.int16)

    def paint(top: int, left: int, height: int, width: int) -> np.ndarray:
        canvas = blank_canvas(height, width)
        has_data = np.zeros(canvas.shape, bool)
        for mask, to_mask in rasters:
            read = mask.warped(to_mask, top, left, height, width)
            places = codes.searchsorted(read).clip(max=len(codes) - 1)
            is_class = (codes[places] == read) & (places > 0)
            add_to(canvas, is_class, values[places[is_class]])
            has_data |= read != NO_CODE
        if background is not None:
            canvas[~has_data] = background
        return canvas

    with ExitStack() as cleanup:
        rasters = [(cleanup.enter_context(open_class_raster(file)), to_mask) for file, to_mask in masks]
        yield paint
