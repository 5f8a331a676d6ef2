"""Which scenes a file of labels is meant for, as far as names and folders tell."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from fewsight.data.names import words_of
from fewsight.data.rasters.scenes import Scene

_ROLE_WORD = re.compile(
    r"(mask|msk|label|lbl|seg|segmentation|gt|ground|truth|groundtruth|ann|annotation|polygon|point|vector|"
    r"geojson|shape|shapefile|training|landcover|lulc|classes|image|img|sat|rgb|raw|input|geotiff|tif)s?"
)


@lru_cache(maxsize=2**16)
def name_without_role(name: str) -> tuple[str, ...]:
    """Return the words of a name, but for those that only say whether it is the image or its labels."""
    return tuple(word for word in words_of(name) if not _ROLE_WORD.fullmatch(word))


class Pairing:
    """The scenes, to be looked up by the names of files of labels."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self.scenes = scenes
        self._by_name: dict[tuple[str, ...], list[Scene]] = defaultdict(list)
        for scene in scenes:
            self._by_name[name_without_role(scene.name if scene.bands else Path(scene.source).stem)].append(
                scene
            )

    def namesakes(self, file: Path) -> list[Scene]:
        """Return the scenes that a file is named after, as ``north_mask`` is after ``north``."""
        name = name_without_role(file.stem)
        return _nearest(file, self._by_name.get(name, [])) if name else []

    def scenes_for(self, file: Path, has_place: bool) -> list[Scene]:
        """Return a file's namesakes, since scenes of two dates share their ground and not their labels.

        Any other file is for every scene that it can be placed on. Pixels alone fit any scene, so they are
        only for a scene that has no rival.
        """
        if namesakes := self.namesakes(file):
            return namesakes
        placed = [scene for scene in self.scenes if has_place and scene.place and scene.place.has_extent]
        if placed:
            return placed
        nearest = _nearest(file, self.scenes)
        is_numbered_apart = len(nearest) == 1 and _numbers_differ(file, Path(nearest[0].source))
        return nearest if len(nearest) == 1 and not is_numbered_apart else []


def _nearest(file: Path, scenes: Sequence[Scene]) -> list[Scene]:
    """Return those of the scenes whose folders are named most like the file's."""
    own = set(map(name_without_role, file.parent.parts))
    gaps = [len(own ^ set(map(name_without_role, Path(scene.source).parent.parts))) for scene in scenes]
    least = min(gaps, default=0)
    return [scene for scene, gap in zip(scenes, gaps, strict=True) if gap == least]


def _numbers_differ(one: Path, other: Path) -> bool:
    """Tell whether two files are of a series, as ``mask_2`` and ``image_1`` are, and not of one item."""
    first, second = ({*map(int, re.findall(r"\d+", each.stem))} for each in (one, other))
    return bool(first and second) and not (first <= second or second <= first)
