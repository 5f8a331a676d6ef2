"""The mask of each image of a command's sets: from ``--masks``, a table, the layout or Python."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.file_names import as_unicode, existing_file, on_disk
from fewsight.data.layouts.walk import walk
from fewsight.data.masks.found import FoundMasks, masks_folder
from fewsight.data.masks.pairing import Pairs, pair_masks
from fewsight.data.tables.file_index import FileIndex, with_slashes
from fewsight.targets.masks import Masks

_FOLDERS_ABOVE = 2
"""How far above ``--masks`` a list of the classes may lie."""


class MaskSource(NamedTuple):
    """Where one image's mask is."""

    name: str
    content: Any
    """A path, an array or a PIL image."""
    root: Path | None = None
    """The highest folder in which a list of the classes is looked for."""


def mask_sources(sets: Sequence[ImageDataset], findings: Sequence[Findings]) -> list[dict[int, MaskSource]]:
    """Return for each set the masks of its images, by their rows."""
    named = findings[0].asked.masks
    sources: list[dict[int, MaskSource]] = [{} for _ in sets]
    wanting = []
    for place, (images, found) in enumerate(zip(sets, findings, strict=True)):
        if images.target_kind == Masks.kind:
            sources[place] = {
                row: MaskSource(f"of {images.paths[row]}", label)
                for row, label in enumerate(images.labels)
                if label is not None
            }
        elif named and (place == 0 or not (found.masks.cells or found.masks.files)):
            wanting.append(place)
        elif found.masks.cells:
            sources[place] = _from_table(images, found.masks)
        elif found.masks.files:
            pairs = _paired(images.paths, found.masks.files)
            root = found.masks.root
            names = {row: found.masks.files[at] for row, at in pairs.mask_of.items()}
            sources[place] = {
                row: MaskSource(name, root / on_disk(name), root) for row, name in names.items()
            }
    if named and wanting:
        rows = [(place, row) for place in wanting for row in range(len(sets[place]))]
        paths = [f"{sets[place].name}/{sets[place].paths[row]}" for place, row in rows]
        for at, source in _from_folder(paths, masks_folder(named), findings[0].masks).items():
            sources[rows[at][0]][rows[at][1]] = source
    return sources


def _paired(images: Sequence[str], masks: Sequence[str]) -> Pairs:
    pairs = pair_masks(images, masks)
    if pairs.strays:
        notify(
            f"No image was found for {counted(len(pairs.strays), 'mask')}",
            kind="masks without an image",
            examples=[masks[at] for at in pairs.strays],
        )
    return pairs


def _from_folder(images: Sequence[str], folder: Path, found: FoundMasks) -> dict[int, MaskSource]:
    if folder == found.root:
        files = found.files
    else:
        files = [as_unicode(file) for file in walk(folder)[0] if has_image_suffix(file)]
    if not files:
        raise FewsightError(f"Found no masks in {folder}. Give --masks a folder that holds only the masks.")
    names = [f"{as_unicode(folder.name)}/{file}" for file in files]
    root = [folder, *folder.parents][: _FOLDERS_ABOVE + 1][-1]
    return {
        row: MaskSource(names[at], folder / on_disk(files[at]), root)
        for row, at in _paired(images, names).mask_of.items()
    }


def _from_table(images: ImageDataset, found: FoundMasks) -> dict[int, MaskSource]:
    index = cache(lambda root: FileIndex(map(as_unicode, walk(root)[0])))
    sources = {}
    for row, path in enumerate(images.paths):
        if not (cell := found.cells.get(path)):
            continue
        files = images.files(row)
        root = Path.cwd() if files is None else files[0].root
        written = with_slashes(cell)
        # A table in a subfolder may give its paths from there.
        starts = [*reversed([root / folder for folder in Path(on_disk(path)).parents]), root]
        file = next((str(start / own) for start in starts if (own := existing_file(start, written))), None)
        if file is None and files is not None and len(matches := index(root).find(written, (), True)) == 1:
            file = str(root / matches[0])
        if file is None or file == images.file(row):
            raise FewsightError(
                f"The mask of {path} is given as '{cell}', which is no other file under {root}. Correct the "
                "cell, or leave it empty for an image that has no mask."
            )
        sources[row] = MaskSource(written, Path(on_disk(file)), root)
    return sources
