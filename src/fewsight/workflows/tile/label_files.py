"""Chooses the files that label the scenes, from ``--masks`` or from what lies beside them, and reads them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError, MachineFault, unknown_name
from fewsight.core.extras import has_extra, install_command
from fewsight.core.messages import counted, examples, notify
from fewsight.core.run_folder import MANIFEST, RunFolder
from fewsight.data.layouts.walk import walk
from fewsight.data.names import words_of
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.vectors import is_vector_file, read_layers
from fewsight.workflows.tile.labels import BACKGROUND, LabelsElsewhere, SceneLabels
from fewsight.workflows.tile.raster_labels import raster_labels
from fewsight.workflows.tile.scenes import FoundScenes, holds_features, is_raster_name
from fewsight.workflows.tile.vector_labels import vector_labels

_NO_MASKS = "none"
_OUTSIDE = (BACKGROUND, "unlabelled")
_NO_LABELS_WORD = re.compile(
    r"aoi|bbox|bounds|boundary|extent|index|grid|outline|cloud|clouds|qa|qi|quality|udm|fmask|nodata|"
    r"cldprb|snwprb|classi|detfoo|qualit|defect|satura|tecqua"
)
"""Products ship such outlines and quality masks beside their scenes."""


@dataclass(frozen=True)
class LabelOptions:
    """What the user says of the labels, and what the output folder was cut with."""

    given: tuple[Path, ...] | None
    """The files of ``--masks``. Without it, labels are looked for."""
    column: str | None
    outside: str | None
    out: Path
    earlier: dict[str, Any] | None
    """The request of the folder, if it exists."""

    @classmethod
    def of(
        cls, masks: str | Path | None, column: str | None, outside: str | None, out: str | Path
    ) -> "LabelOptions":
        """Check the options, and list the files that they name."""
        outside = "unlabelled" if outside == "unlabeled" else outside
        if outside not in (None, *_OUTSIDE):
            raise unknown_name("choice of --outside", str(outside), _OUTSIDE)
        folder = Path(out).expanduser()
        earlier = RunFolder.open(folder).request if (folder / MANIFEST).is_file() else None
        return cls(None if masks is None else _files_of(masks), column, outside, folder, earlier)

    @property
    def was_cut_without(self) -> bool:
        """Whether the folder has tiles without labels, and so goes on as it began."""
        return self.earlier is not None and "labels" not in self.earlier

    @property
    def earlier_scenes(self) -> list[str]:
        """The names of the scenes that the folder was cut from."""
        return list((self.earlier or {}).get("rasters", ()))

    def request(self, labels: SceneLabels | None) -> dict[str, Any]:
        """Return the labels' part of the request. Refuse a folder that was cut with other labels."""
        files: dict[str, list[str]] = defaultdict(list)
        for name, digest in sorted(labels.digests if labels else ()):
            files[name].append(digest)
        now = {"files": dict(files), "outside": self.outside}
        before = (self.earlier or {}).get("labels", {}).get("files", {})
        changed = sorted(name for name in {*before, *files} if before.get(name) != files.get(name))
        if self.earlier is not None and changed:
            raise FewsightError(
                f"The tiles in {self.out} were not cut with the labels that {examples(changed)} now give, "
                "and the two are not mixed. Give --out a new folder, or the first labels to resume."
            )
        return {"labels": now} if labels else {}


def _files_of(masks: str | Path) -> tuple[Path, ...]:
    path = Path(masks).expanduser().absolute()
    if not path.exists():
        if str(masks) == _NO_MASKS:
            return ()
        raise FewsightError(f"'{masks}' does not exist. Give --masks a vector file, a raster or a folder.")
    if not path.is_dir() or path.suffix.lower() == ".gdb":
        return (path,)
    files = [path / name for name in walk(path)[0]]
    files = [file for file in files if is_vector_file(file) or is_raster_name(file.name)]
    if not files:
        raise FewsightError(f"{path} holds no vector files or rasters. Give --masks another folder.")
    return tuple(files)


def read_labels(found: FoundScenes, options: LabelOptions) -> SceneLabels | None:
    """Read the labels of the scenes, and say where they come from."""
    labels = _found_labels(found, options) if options.given is None else _given_labels(found, options)
    if labels is None:
        if options.column or options.outside:
            raise FewsightError(
                f"{'--column' if options.column else '--outside'} is for polygons, points or masks, and none "
                "are read. Name them with --masks, or leave it out."
            )
        return None
    if bare := [scene.name for scene in found.scenes if scene.name not in labels.painters]:
        notify(f"No labels lie on {counted(len(bare), 'scene')}", kind="scenes without labels", examples=bare)
    if rough := [each.name for each in found.scenes if each.place and each.place.transform is None]:
        notify(
            "Labels may lie some pixels off on scenes that have only control points. Warp those first",
            kind="labels placed by control points",
            examples=rough,
        )
    return labels


def _given_labels(found: FoundScenes, options: LabelOptions) -> SceneLabels | None:
    if not options.given:
        return None
    files = [file for file in options.given if file.resolve() not in found.imagery]
    # GDAL reads more formats than a folder is searched for.
    vectors = [file for file in files if not is_raster_name(file.name) and holds_features(file)]
    labels = _read(vectors, [file for file in files if file not in vectors], found.scenes, options)
    if labels is None:
        names = examples([file.name for file in options.given])
        raise FewsightError(f"There are no polygons, points or masks in {names}. Give --masks other files.")
    return labels


def _found_labels(found: FoundScenes, options: LabelOptions) -> SceneLabels | None:
    files = [*found.vectors, *found.masks]
    # A word that a scene's name has too, as in AOI_2_Vegas, says nothing of the labels.
    shared = {word for scene in found.scenes for word in words_of(scene.name)}
    others = [file for file in files if any(map(_NO_LABELS_WORD.fullmatch, {*words_of(file.stem)} - shared))]
    _notify_of_unused(others, "their names suggest outlines or quality masks. --masks takes one as labels")
    files = [file for file in files if file not in others]
    if not files:
        return None
    if options.was_cut_without:
        _notify_of_unused(files, f"{options.out} was cut without them. To use them, give --out a new folder")
        return None
    if not has_extra("geo"):
        _notify_of_unused(files, f"that needs the extra 'geo' ({install_command('geo')})")
        return None
    vectors = [file for file in files if file in found.vectors]
    try:
        labels = _read(vectors, [file for file in files if file not in vectors], found.scenes, options)
    except MachineFault:
        raise
    except FewsightError as error:
        # A new scene is often cut in the folder where the labels of others lie.
        if isinstance(error, LabelsElsewhere) and found.neighbours.issuperset(files):
            _notify_of_unused(files, "they lie on no scene")
            return None
        raise FewsightError(f"{error} To cut without labels, give --masks {_NO_MASKS}.") from None
    if labels:
        notify(
            f"Labels are read from what lies beside the scenes (--masks names others, or {_NO_MASKS})",
            kind="labels found beside the scenes",
            examples=[name for name, _ in labels.digests],
        )
    return labels


def _read(
    vectors: Sequence[Path], masks: Sequence[Path], scenes: Sequence[Scene], options: LabelOptions
) -> SceneLabels | None:
    """Read the vector files, which name their classes, or else the masks, which often only repeat them."""
    layers = {file: read_layers(file) for file in vectors}
    _notify_of_unused([file for file in vectors if not layers[file]], "they hold no polygons or points")
    if any(layers.values()):
        try:
            every = [layer for own in layers.values() for layer in own]
            labels = vector_labels(every, scenes, options.column, options.outside)
        except LabelsElsewhere:
            if not masks:
                raise
            _notify_of_unused(vectors, "they lie on no scene")
        else:
            _notify_of_unused(masks, "the vector files come first. --masks takes a mask in their place")
            return labels
    if masks and options.column:
        raise FewsightError("--column names an attribute of polygons, and masks have none. Leave it out.")
    return raster_labels(masks, scenes, options.outside) if masks else None


def _notify_of_unused(files: Sequence[Path], reason: str) -> None:
    if files:
        notify(
            f"Some files give no labels, as {reason}",
            kind="files not read as labels",
            examples=[file.name for file in files],
        )
