"""Keeping each image on the side of the split that it had in an earlier run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import counted, notify
from fewsight.data.dataset import Dataset, SetT
from fewsight.evaluation.seen_images import is_unseen, was_seen


class EarlierSides(NamedTuple):
    """The content hashes of the images on each side of an earlier split."""

    training: np.ndarray
    test: np.ndarray

    def roles(
        self, labelled: Dataset, given: Sequence[Dataset], seen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks [n]: the images that stay held out, and those that have no side yet.

        An image goes with its copies and group mates in ``given``. Where they had both sides, or an encoder
        has ``seen`` one, it cannot be held out.
        """
        is_training = ~is_unseen(labelled, given, np.union1d(self.training, seen))
        is_held = ~is_unseen(labelled, given, self.test) & ~is_training
        return is_held, ~is_training & ~is_held

    def without_linked(self, pool: SetT, train: SetT) -> list[SetT]:
        """Take out of training the earlier test images that could not stay held out."""
        linked = train.subset(np.flatnonzero(was_seen(train, self.test) & ~was_seen(train, self.training)))
        if len(linked):
            notify(
                "These were test images, and now have a copy or group mate in training. So they are neither "
                "scored nor trained on",
                kind="earlier test images that are now linked to training left out",
                examples=linked.paths,
            )
        return [part.subset(np.flatnonzero(~was_seen(part, linked.content_hashes))) for part in (pool, train)]

    def notify_of_moved(self, pool: Dataset, train: Dataset, test: Dataset) -> None:
        """Count the images that the user's own split puts on the other side."""
        training = np.union1d(pool.content_hashes, train.content_hashes)
        was_only_tested = np.setdiff1d(self.test, np.union1d(self.training, test.content_hashes))
        moved = int(np.isin(training, was_only_tested).sum() + was_seen(test, self.training).sum())
        if moved:
            notify(
                f"The split that you gave is used. It moves {counted(moved, 'image')} to the other side than "
                "in the earlier run.",
                kind="images moved to the other side of the split",
                count=moved,
            )


def notify_of_kept_sides(test: Dataset, new: int) -> None:
    """Say what is held out, of which so many images are ``new``."""
    if len(test):
        notify(
            f"Every image keeps its side of the earlier split. {len(test):,} labelled images are held out, "
            f"of which {new:,} are new.",
            kind="labelled images held out to score on",
            count=len(test),
        )
