"""The edited and sham copies that ``sensitivity`` scores, and the folds that keep their sources out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.seeds import numpy_generator
from fewsight.core.wording import counted, examples
from fewsight.data.bands import preview
from fewsight.data.folds import Fold, folds_of, groups_per_class, stratified_assignment, suits_leave_one_out
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.parallel import map_rows
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.reading import as_edited_copies
from fewsight.data.splits import seeded_order
from fewsight.evaluation.task import Task
from fewsight.workflows.sensitivity import edits
from fewsight.workflows.sensitivity.edits import object_mask

BUILT_IN = ("spots", "background")
_WORKING_SIDE = 448
_FOLDS = 10


class NotApplicable(FewsightError):
    """This edit cannot be made on these images; another still may."""


@dataclass(frozen=True)
class EditedCopies:
    name: str
    rows: np.ndarray
    """[k] the original of each copy."""
    clean: ImageDataset
    edited: ImageDataset
    sham: ImageDataset
    folds: list[Fold]
    donors: np.ndarray | None = None
    """[k, 2] the originals that lent their backdrops."""

    @property
    def sources(self) -> np.ndarray:
        """[k, sources] every original that went into a copy, its own first."""
        return self.rows[:, None] if self.donors is None else np.column_stack([self.rows, self.donors])


@dataclass(frozen=True)
class Editor:
    originals: ImageDataset
    task: Task
    scaling: PixelScaling
    bands: tuple[int, ...] | None
    wanted: np.ndarray
    """[n] bool: the originals that may be edited."""
    most: int

    def supplied(self, edited: ImageDataset) -> EditedCopies:
        sources = pair(self.originals.paths, edited)
        is_wanted = self.wanted[sources]
        if not is_wanted.any():
            raise FewsightError(
                f"No image in {edited.name} is an edit of a class that can be tested. Add some."
            )
        is_edited = edited.content_hashes != self.originals.content_hashes[sources]
        if not (is_wanted & is_edited).any():
            raise FewsightError(
                f"The images in {edited.name} are identical to their originals. Give the edited copies."
            )
        if unchanged := edited.subset(np.flatnonzero(is_wanted & ~is_edited)).paths:
            # Their margins cannot move, so they would pull every mean towards no response.
            notify(
                f"Left out for being identical to the original, and so not edited at all, were "
                f"{counted(len(unchanged), 'image')} of {edited.name}",
                kind="edited images identical to their originals left out",
                examples=unchanged,
            )
        kept = self._at_most(np.flatnonzero(is_wanted & is_edited), edited)
        rows, edited = sources[kept], edited.subset(kept).with_bands(self.originals.bands)

        def versions(index: int) -> Sequence[np.ndarray]:
            clean, changed = self.originals.read(rows[index]), edited.read(index)
            if changed.dtype != clean.dtype:
                raise FewsightError(
                    f"{edited.name} has another bit depth than the originals. Save both alike."
                )
            clean, changed = edits.shrunk(clean, _WORKING_SIDE), edits.shrunk(changed, _WORKING_SIDE)
            return clean, changed, edits.matched_noise(clean, changed, self._generator("sham", rows[index]))

        return self._copies("edited", rows, versions, self._folds())

    def spots(self) -> EditedCopies:
        rows = self._at_most(np.flatnonzero(self.wanted), self.originals)
        black = np.array(self.scaling.low) * (255 if self.originals.dtype == np.uint8 else 1)
        whole: list[int] = []

        def versions(index: int) -> Sequence[np.ndarray]:
            clean, mask = self._with_mask(rows[index])
            if mask is None:
                whole.append(index)
                mask = np.ones(clean.shape[:2], dtype=bool)
            generator = self._generator("spots", rows[index])
            spotted = edits.dark_spots(clean, mask, black, generator)
            return clean, spotted, edits.matched_noise(clean, spotted, generator)

        copies = self._copies("spots", rows, versions, self._folds())
        if whole:
            notify(
                f"In {counted(len(whole), 'image')}, no object stands out, so the spots may fall anywhere.",
                kind="images in which no object stands out",
                count=len(whole),
            )
        return copies

    def background(self) -> EditedCopies:
        """Each object on a backdrop from another class; as the sham, on another from its own.

        Both donors come from the object's own fold, or the probe would know their backdrops by heart.
        """
        labels, groups = self.task.labels, self.task.groups

        def has_object(row: int) -> bool:
            return self._with_mask(row)[1] is not None

        found = np.array(list(map_rows("Finding objects", has_object, range(len(labels)))))
        folds = int(np.clip(groups_per_class(labels, groups)[self.task.scorable].min() // 2, 2, _FOLDS))
        # Images without a backdrop are dealt apart, so that each fold gets its share of donors.
        assignment = stratified_assignment(labels + ~found * self.task.classes, groups, folds, self.task.seed)
        donors = {}
        for row in np.flatnonzero(self.wanted & found).tolist():
            usable = found & (assignment == assignment[row]) & (groups != groups[row])
            pools = [
                np.flatnonzero(usable & (labels != labels[row])),
                np.flatnonzero(usable & (labels == labels[row])),
            ]
            if all(map(len, pools)) and labels[row] in labels[assignment != assignment[row]]:
                by_content = [pool[np.argsort(self.originals.content_hashes[pool])] for pool in pools]
                donors[row] = [self._generator("donors", row).choice(pool) for pool in by_content]
        if len(donors) < 2:
            raise NotApplicable(
                "The background swap needs objects on plain backdrops, and at least 4 separate ones in a "
                f"class. An object was found in {found.sum()} of {counted(len(found), 'image')}. Give your "
                "own edits with --edited."
            )
        if left := [
            self.originals.paths[row] for row in np.flatnonzero(self.wanted).tolist() if row not in donors
        ]:
            notify(
                "Left out of the background swap, for want of a plain backdrop or of a partner to swap "
                f"with, were {counted(len(left), 'image')}",
                kind="images left out of the background swap",
                count=len(left),
                examples=left,
            )
        rows = self._at_most(np.array(list(donors)), self.originals)

        def versions(index: int) -> Sequence[np.ndarray]:
            (clean, mask), *others = map(self._with_mask, [rows[index], *donors[rows[index]]])
            return clean, *(edits.swap_backdrop(clean, np.asarray(mask), d, np.asarray(m)) for d, m in others)

        copies = self._copies("background", rows, versions, folds_of(assignment))
        return replace(copies, donors=np.array([donors[row] for row in rows]))

    def _folds(self) -> list[Fold]:
        labels, groups = self.task.labels, self.task.groups
        return folds_of(
            groups
            if suits_leave_one_out(groups)
            else stratified_assignment(labels, groups, _FOLDS, self.task.seed)
        )

    def _with_mask(self, row: int) -> tuple[np.ndarray, np.ndarray | None]:
        pixels = edits.shrunk(self.originals.read(row), _WORKING_SIDE)
        return pixels, object_mask(preview(pixels, self.scaling, self.bands))

    def _generator(self, purpose: str, row: int) -> np.random.Generator:
        return numpy_generator(self.task.seed, purpose, int(self.originals.content_hashes[row]))

    def _at_most(self, rows: np.ndarray, images: ImageDataset) -> np.ndarray:
        if len(rows) <= self.most:
            return rows
        notify(
            f"{self.most:,} of {len(rows):,} edits are scored, drawn at random. For more, "
            "--set most_edits=N.",
            kind="edits not scored for their number",
            count=len(rows) - self.most,
        )
        order = seeded_order(images.content_hashes[rows], self.task.seed, "edited rows")
        return np.sort(rows[order[: self.most]])

    def _copies(
        self, name: str, rows: np.ndarray, versions: Callable[[int], Sequence[np.ndarray]], folds: list[Fold]
    ) -> EditedCopies:
        made = zip(*map_rows(f"Editing: {name}", versions, range(len(rows))), strict=True)
        clean, edited, sham = (
            replace(as_edited_copies(load_images(list(each))), name=self.originals.name) for each in made
        )
        return EditedCopies(name, rows, clean, edited, sham, folds)


def pair(originals: Sequence[str], edited: ImageDataset) -> np.ndarray:
    """[k] the original of each edited image: the one with the same path, or else the longest same ending.

    Extensions are ignored, as editors often save in another format.
    """
    endings = defaultdict(list)
    for row, path in enumerate(originals):
        for ending in _endings(path):
            endings[ending].append(row)
    exact = {path: [row] for row, path in enumerate(originals)}
    matches = [
        exact.get(path) or next((endings[ending] for ending in _endings(path) if ending in endings), [])
        for path in edited.paths
    ]
    if unpaired := [path for path, rows in zip(edited.paths, matches, strict=True) if not rows]:
        raise FewsightError(
            f"{edited.name} has {counted(len(unpaired), 'unpaired edit')}, with no labelled original of the "
            f"same name: {examples(unpaired)}. Give each edited copy its original's file name; the extension "
            "may differ."
        )
    for path, rows in zip(edited.paths, matches, strict=True):
        if len(rows) > 1:
            raise FewsightError(
                f"The edit {path} could be paired with "
                f"{examples([originals[row] for row in rows], separator=' or ')}. Put the edited copies in "
                "folders named like those of their originals."
            )
    return np.array([rows[0] for rows in matches], dtype=np.int64)


def _endings(path: str) -> list[tuple[str, ...]]:
    """From the whole path down to the bare name."""
    parts = (*PurePosixPath(path).parts[:-1], PurePosixPath(path).stem)
    return [parts[start:] for start in range(len(parts))]
