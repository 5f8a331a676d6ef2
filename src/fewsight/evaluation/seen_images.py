"""Which images a stored encoder was trained on, so that it is never scored on them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.core.run_folder import MANIFEST, RunFolder
from fewsight.data.dataset import Dataset

NOTHING_SEEN = np.zeros(0, dtype=np.uint64)
_LEAST_SHARE_UNSEEN = 0.1


def seen_by(specs: Iterable[str | Path | None]) -> np.ndarray:
    """Return the digests of the images that any of these encoders was trained on.

    Only our own output folders record them. What a pretrained model saw is not known.
    """
    content_hashes = [_seen_in(Path(spec).expanduser()) for spec in specs if spec]
    return np.unique(np.concatenate([NOTHING_SEEN, *content_hashes]))


def was_seen(items: Dataset, seen: np.ndarray) -> np.ndarray:
    """Return [n] bool: whether each item is among the ``seen`` digests."""
    return np.isin(items.content_hashes, seen)


def learned_from_labels(spec: str | Path) -> bool:
    """Return whether the encoder in this output folder was trained with its images' labels."""
    # This loads PyTorch, which a comparison of stored features never needs.
    from fewsight.encoders import network

    return network.learned_from_labels(Path(spec).expanduser())


def seen_not_to_score(
    specs: Sequence[str | Path | None], labelled: Dataset, test: Dataset | None
) -> np.ndarray:
    """Return the digests of the images on which these encoders must not be scored.

    Those are all that they have seen. But where an encoder saw nearly every image that could be scored, and
    none of their labels, as after pretraining on a whole pool, a score on them still holds for that pool.
    """
    candidates = _scorable(labelled if test is None else test)
    avoided = []
    for spec in specs:
        is_seen = was_seen(candidates, seen_by([spec]))
        has_few_others = bool(is_seen.any()) and (~is_seen).mean() < _LEAST_SHARE_UNSEEN
        if spec and has_few_others and not learned_from_labels(spec):
            notify(
                f"{spec} was trained on {is_seen.sum():,} of the {len(candidates):,} images that could be "
                "scored. It saw no labels, so none leak, but its scores hold for images of its training "
                "pool. To score it on new images, give them with --test.",
                kind="an encoder was trained on these images, without their labels",
                count=int(is_seen.sum()),
            )
        else:
            avoided.append(spec)
    return seen_by(avoided)


def _scorable(items: Dataset) -> Dataset:
    labelled = items.labelled()
    for split in ("test", "val"):
        rows = [row for row, own in enumerate(labelled.splits) if own == split]
        if rows:
            return labelled.subset(rows)
    return labelled


def _seen_in(folder: Path) -> np.ndarray:
    if not (folder / MANIFEST).is_file():
        return NOTHING_SEEN
    from fewsight.encoders.network import SEEN
    from fewsight.nn.weights import read_tensors

    # A folder without the file holds no encoder either, and loading it says so.
    if not (folder / SEEN).is_file():
        return NOTHING_SEEN
    tensors, _ = read_tensors(RunFolder.open(folder).path / SEEN, "Restore it, or train again.")
    return tensors["digests"].numpy().view(np.uint64)
