"""``class_sizes``: for each seed, a small labelled set of a given shape, drawn from a larger one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import seeded_order
from fewsight.evaluation.labelled_set import labelled_training_part


class Draw(NamedTuple):
    """The images of one draw."""

    images: ImageDataset
    share: float
    """The largest share of one class that it takes. Draws overlap more as this grows."""


def draw_classes(data: ImageDataset, sizes: Sequence[int], seed: int) -> Draw:
    """Give each of ``sizes`` to a random class that is large enough, and draw so many of its images."""
    pool = labelled_training_part(data)
    y = pool.y()
    counts = np.bincount(y, minlength=len(pool.classes))
    left = seeded_order(np.arange(len(counts)), seed, "drawn classes").tolist()
    order = seeded_order(pool.content_hashes, seed, "drawn images")
    rows = []
    shares = []
    # With the largest first, a choice never leaves a later size without a class that it could have had.
    for size in sorted(sizes, reverse=True):
        chosen = next((each for each in left if counts[each] >= size), None)
        if chosen is None:
            found = examples([f"{count:,}" for count in sorted(counts, reverse=True)], 6)
            raise FewsightError(
                f"class_sizes asks for {list(sizes)} images, and the classes of {pool.name} have {found}. "
                "Ask for fewer, or use all the images with class_sizes = []."
            )
        left.remove(chosen)
        rows.append(order[y[order] == chosen][:size])
        shares.append(size / counts[chosen])
    return Draw(pool.subset(np.sort(np.concatenate(rows))), float(max(shares)))
