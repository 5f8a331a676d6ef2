"""Which images a stored encoder was trained on, so that it is never scored on them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.core.run_folder import IMAGE_TABLE_FILE, RunFolder
from fewsight.data.dataset import Dataset
from fewsight.data.image_table import ImageTable
from fewsight.encoders.loading import chosen_reference, is_output_folder
from fewsight.evaluation.leaks import related_to

NOTHING_SEEN = np.zeros(0, dtype=np.uint64)
_LEAST_SHARE_UNSEEN = 0.1


def seen_by(specs: Iterable[str | Path | None]) -> np.ndarray:
    """Return the content hashes of the images that any of these encoders was trained on.

    Only our own output folders record them. What a pretrained model saw is not known.
    """
    content_hashes = [_image_table(spec).learned_from for spec in specs if spec]
    return np.unique(np.concatenate([NOTHING_SEEN, *content_hashes]))


def learned_from_labels(spec: str | Path) -> bool:
    """Return whether this encoder was trained here with its images' labels."""
    return _image_table(spec).used_labels


def was_seen(items: Dataset, seen: np.ndarray) -> np.ndarray:
    """Return [n] bool: whether each item's content hash is among ``seen``."""
    return np.isin(items.content_hashes, seen)


def is_unseen(items: Dataset, given: Sequence[Dataset], seen: np.ndarray) -> np.ndarray:
    """Return [n] bool: whether neither an item nor a copy or group mate of it in ``given`` was ``seen``."""
    if not len(seen) or not len(items):
        return np.ones(len(items), dtype=bool)
    trained_on = [each.subset(np.flatnonzero(was_seen(each, seen))) for each in (items, *given)]
    # Where the sides share their groups by design, the items have none, and groups must link nothing.
    return ~related_to(trained_on, items, groups=any(items.groups))


def seen_not_to_score(
    specs: Sequence[str | Path | None], labelled: Dataset, test: Dataset | None, for_validation: bool = False
) -> np.ndarray:
    """Return the content hashes of the images on which these encoders must not be scored.

    Those are all that they have seen. But where an encoder saw nearly every image that could be scored, and
    none of their labels, as after pretraining on a whole pool, a score on them still holds for that pool.
    """
    candidates = _scorable(labelled if test is None else test)
    outcome = (
        "none leak, but its scores hold for images of its training pool. To score it on new images, give "
        "them with --test"
    )
    if for_validation:
        outcome = "candidates are still validated on them; the choice may favour it"
    avoided = [NOTHING_SEEN]
    for spec in filter(None, specs):
        table = _image_table(spec)
        is_seen = was_seen(candidates, table.learned_from)
        has_few_others = bool(is_seen.any()) and (~is_seen).mean() < _LEAST_SHARE_UNSEEN
        if has_few_others and not table.used_labels:
            notify(
                f"{spec} was trained on {is_seen.sum():,} of the {len(candidates):,} images that could be "
                f"scored. It saw no labels, so {outcome}.",
                kind="an encoder was trained on these images, without their labels",
                count=int(is_seen.sum()),
            )
        else:
            avoided.append(table.learned_from)
    return np.unique(np.concatenate(avoided))


def _scorable(items: Dataset) -> Dataset:
    """Return the labelled images from which a test set would be taken."""
    labelled = items.labelled()
    for split in ("test", "val"):
        rows = [row for row, own in enumerate(labelled.splits) if own == split]
        if rows:
            return labelled.subset(rows)
    return labelled


def _image_table(spec: str | Path) -> ImageTable:
    folder = Path(spec).expanduser()
    if not is_output_folder(spec):
        return ImageTable.empty()
    if (folder / IMAGE_TABLE_FILE).is_file():
        return ImageTable.load(RunFolder.open(folder).path).of_encoder()
    # A comparison of release 0.1.0 has no table, but the encoder that it chose may have one.
    chosen = chosen_reference(folder)
    return ImageTable.empty() if chosen is None else _image_table(chosen.spec)
