"""The edited and sham copies that ``sensitivity`` scores, and the folds that keep their sources out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.seeds import numpy_generator
from fewsight.data.bands import preview
from fewsight.data.folds import Fold, folds_of, groups_per_class, stratified_assignment, suits_leave_one_out
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.parallel import map_rows
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.reading import as_edited_copies
from fewsight.data.splits import seeded_order
from fewsight.evaluation.ranking import Comparison
from fewsight.workflows.sensitivity import edits

BUILT_IN = ("spots", "background")
# Larger images are shrunk towards this side before they are edited. No encoder sees more detail.
_WORKING_SIDE = 448
_FOLDS = 10


class NotApplicable(FewsightError):
    """This edit cannot be made on these images, though another still may."""


@dataclass(frozen=True)
class EditedCopies:
    """The clean, edited and sham versions of the originals that one kind of edit was made on."""

    name: str
    rows: np.ndarray
    """[k] the original of each copy."""
    clean: ImageDataset
    edited: ImageDataset
    sham: ImageDataset
    folds: list[Fold]
    """Folds of the originals, in which all sources of a copy are held out together."""
    donors: np.ndarray | None = None
    """[k, 2] the originals whose backdrops went into the edit and the sham."""

    @property
    def sources(self) -> np.ndarray:
        """Return [k, sources]: every original that went into a copy, its own first."""
        return self.rows[:, None] if self.donors is None else np.column_stack([self.rows, self.donors])


@dataclass(frozen=True)
class Editor:
    """Makes the copies for each kind of edit from one labelled set."""

    originals: ImageDataset
    comparison: Comparison
    """The originals' classes and groups, and the seed."""
    scaling: PixelScaling
    bands: tuple[int, ...] | None
    is_editable: np.ndarray
    """[n] bool: the originals that may be edited."""
    most_edits: int

    def supplied(self, edited: ImageDataset) -> EditedCopies:
        """Pair the user's own edits with their originals, and add noise as the sham."""
        sources = find_originals(self.originals.paths, edited)
        is_wanted = self.is_editable[sources]
        if not is_wanted.any():
            raise FewsightError(
                f"No image in {edited.name} is an edit of a class that can be tested. Add some."
            )
        is_changed = edited.content_hashes != self.originals.content_hashes[sources]
        if not (is_wanted & is_changed).any():
            raise FewsightError(
                f"The images in {edited.name} are identical to their originals. Give the edited copies."
            )
        unchanged = edited.subset(np.flatnonzero(is_wanted & ~is_changed)).paths
        if unchanged:
            # Their margins cannot move, so they would pull every mean towards no response.
            notify(
                f"Left out for being identical to the original, and so not edited at all, were "
                f"{counted(len(unchanged), 'image')} of {edited.name}",
                kind="edited images identical to their originals left out",
                examples=unchanged,
            )
        kept = self._sample(np.flatnonzero(is_wanted & is_changed), edited)
        rows = sources[kept]
        edited = edited.subset(kept).with_bands(self.originals.bands)

        def versions(index: int) -> Sequence[np.ndarray]:
            clean = self.originals.read(rows[index])
            changed = edited.read(index)
            if changed.dtype != clean.dtype:
                raise FewsightError(
                    f"{edited.name} has another bit depth than the originals. Save both alike."
                )
            clean = edits.shrunk(clean, _WORKING_SIDE)
            changed = edits.shrunk(changed, _WORKING_SIDE)
            sham = edits.matched_noise(clean, changed, self._generator("sham", rows[index]))
            return clean, changed, sham

        return self._copies("edited", rows, versions, self._folds())

    def spots(self) -> EditedCopies:
        """Put dark spots on each object, and add noise as the sham."""
        rows = self._sample(np.flatnonzero(self.is_editable), self.originals)
        black = np.array(self.scaling.low) * (255 if self.originals.dtype == np.uint8 else 1)
        without_object: list[int] = []

        def versions(index: int) -> Sequence[np.ndarray]:
            clean, mask = self._pixels_and_mask(rows[index])
            if mask is None:
                without_object.append(index)
                mask = np.ones(clean.shape[:2], dtype=bool)
            generator = self._generator("spots", rows[index])
            spotted = edits.dark_spots(clean, mask, black, generator)
            return clean, spotted, edits.matched_noise(clean, spotted, generator)

        copies = self._copies("spots", rows, versions, self._folds())
        if without_object:
            notify(
                f"In {counted(len(without_object), 'image')}, no object stands out, so the spots may fall "
                "anywhere.",
                kind="images in which no object stands out",
                count=len(without_object),
            )
        return copies

    def background(self) -> EditedCopies:
        """Put each object on a backdrop from another class, and as the sham on another from its own."""

        def finds_object(row: int) -> bool:
            return self._pixels_and_mask(row)[1] is not None

        has_object = np.array(list(map_rows("Finding objects", finds_object, range(len(self.originals)))))
        assignment = self._assignment_for_swaps(has_object)
        donors = self._donors(has_object, assignment)
        if len(donors) < 2:
            raise NotApplicable(
                "The background swap needs objects on plain backdrops, and at least 4 separate ones in a "
                f"class. An object was found in {has_object.sum()} of {counted(len(has_object), 'image')}. "
                "Give your own edits with --edited."
            )
        editable = np.flatnonzero(self.is_editable).tolist()
        left_out = [self.originals.paths[row] for row in editable if row not in donors]
        if left_out:
            notify(
                "Left out of the background swap, for want of a plain backdrop or of a partner to swap "
                f"with, were {counted(len(left_out), 'image')}",
                kind="images left out of the background swap",
                count=len(left_out),
                examples=left_out,
            )
        rows = self._sample(np.array(list(donors)), self.originals)

        def versions(index: int) -> Sequence[np.ndarray]:
            clean, mask = self._pixels_and_mask(rows[index])
            swapped = []
            for donor in donors[rows[index]]:
                donor_pixels, donor_mask = self._pixels_and_mask(donor)
                assert mask is not None and donor_mask is not None
                swapped.append(edits.swap_backdrop(clean, mask, donor_pixels, donor_mask))
            return clean, *swapped

        copies = self._copies("background", rows, versions, folds_of(assignment))
        return replace(copies, donors=np.array([donors[row] for row in rows]))

    def _assignment_for_swaps(self, has_object: np.ndarray) -> np.ndarray:
        """Return each original's fold, with two groups of every class in a fold where there are enough."""
        comparison = self.comparison
        fewest_groups = groups_per_class(comparison.y, comparison.groups)[comparison.scorable].min()
        folds = int(np.clip(fewest_groups // 2, 2, _FOLDS))
        # Images without an object are strata of their own, so that each fold gets its share of donors.
        strata = np.where(has_object, comparison.y, comparison.y + len(comparison.target.names))
        return stratified_assignment(strata, comparison.groups, folds, comparison.seed)

    def _donors(self, has_object: np.ndarray, assignment: np.ndarray) -> dict[int, list[int]]:
        """Choose, for each original that can have them, a donor of another class and one of its own.

        Both come from the original's own fold, or the probe would have been trained on their backdrops.
        """
        labels = self.comparison.y
        groups = self.comparison.groups
        donors = {}
        for row in np.flatnonzero(self.is_editable & has_object).tolist():
            is_in_fold = assignment == assignment[row]
            is_usable = has_object & is_in_fold & (groups != groups[row])
            other_class = np.flatnonzero(is_usable & (labels != labels[row]))
            own_class = np.flatnonzero(is_usable & (labels == labels[row]))
            is_class_trained_on = labels[row] in labels[~is_in_fold]
            if len(other_class) and len(own_class) and is_class_trained_on:
                donors[row] = [self._draw_donor(row, other_class), self._draw_donor(row, own_class)]
        return donors

    def _draw_donor(self, row: int, candidates: np.ndarray) -> int:
        # Sorted by content, so that the order of the files has no say.
        by_content = candidates[np.argsort(self.originals.content_hashes[candidates])]
        return int(self._generator("donors", row).choice(by_content))

    def _folds(self) -> list[Fold]:
        comparison = self.comparison
        if suits_leave_one_out(comparison.groups):
            return folds_of(comparison.groups)
        return folds_of(stratified_assignment(comparison.y, comparison.groups, _FOLDS, comparison.seed))

    def _pixels_and_mask(self, row: int) -> tuple[np.ndarray, np.ndarray | None]:
        pixels = edits.shrunk(self.originals.read(row), _WORKING_SIDE)
        return pixels, edits.object_mask(preview(pixels, self.scaling, self.bands))

    def _generator(self, purpose: str, row: int) -> np.random.Generator:
        return numpy_generator(self.comparison.seed, purpose, int(self.originals.content_hashes[row]))

    def _sample(self, rows: np.ndarray, images: ImageDataset) -> np.ndarray:
        """Return at most ``most_edits`` of these ``rows`` of ``images``, and say so if some are dropped."""
        if len(rows) <= self.most_edits:
            return rows
        notify(
            f"{self.most_edits:,} of {len(rows):,} edits are scored, drawn at random. For more, "
            "--set most_edits=N.",
            kind="edits not scored for their number",
            count=len(rows) - self.most_edits,
        )
        order = seeded_order(images.content_hashes[rows], self.comparison.seed, "edited rows")
        return np.sort(rows[order[: self.most_edits]])

    def _copies(
        self, name: str, rows: np.ndarray, versions: Callable[[int], Sequence[np.ndarray]], folds: list[Fold]
    ) -> EditedCopies:
        """Collect ``versions(index)``, the clean, edited and sham pixels of each copy, as data sets."""

        def as_dataset(images: Sequence[np.ndarray]) -> ImageDataset:
            return replace(as_edited_copies(load_images(list(images))), name=self.originals.name)

        clean, edited, sham = zip(*map_rows(f"Editing: {name}", versions, range(len(rows))), strict=True)
        return EditedCopies(name, rows, as_dataset(clean), as_dataset(edited), as_dataset(sham), folds)


def find_originals(originals: Sequence[str], edited: ImageDataset) -> np.ndarray:
    """Return [k] the row in ``originals`` of each edited image: the same path, or else the longest ending.

    Extensions are ignored, as editors often save in another format.
    """
    row_by_path = {path: row for row, path in enumerate(originals)}
    rows_by_ending = defaultdict(list)
    for row, path in enumerate(originals):
        for ending in _endings(path):
            rows_by_ending[ending].append(row)

    def matching_rows(path: str) -> list[int]:
        if path in row_by_path:
            return [row_by_path[path]]
        for ending in _endings(path):
            if ending in rows_by_ending:
                return rows_by_ending[ending]
        return []

    matches = {path: matching_rows(path) for path in edited.paths}
    unpaired = [path for path, rows in matches.items() if not rows]
    if unpaired:
        raise FewsightError(
            f"{edited.name} has {counted(len(unpaired), 'unpaired edit')}, with no labelled original of the "
            f"same name: {examples(unpaired)}. Give each edited copy its original's file name; the extension "
            "may differ."
        )
    for path, rows in matches.items():
        if len(rows) > 1:
            raise FewsightError(
                f"The edit {path} could be paired with "
                f"{examples([originals[row] for row in rows], separator=' or ')}. Put the edited copies in "
                "folders named like those of their originals."
            )
    return np.array([rows[0] for rows in matches.values()], dtype=np.int64)


def _endings(path: str) -> list[tuple[str, ...]]:
    """Return the endings of ``path`` without its extension, from the whole of it down to the bare name."""
    parts = (*PurePosixPath(path).parts[:-1], PurePosixPath(path).stem)
    return [parts[start:] for start in range(len(parts))]
