"""Which images a stored encoder was trained on, so that it is never scored on them.

Only our own output folders record that, and the files of features that were made with them. What a
pretrained model saw is not known.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.core.run_folder import IMAGE_TABLE_FILE, RunFolder
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_table import ImageTable, Seen
from fewsight.data.stored_features import feature_files, read_features
from fewsight.encoders.loading import chosen_reference, is_output_folder
from fewsight.evaluation.leaks import related_to

Specs = Iterable[str | Path | None]

NOTHING_SEEN = np.zeros(0, dtype=np.uint64)
SHARED_NAMES = "If the groups only share their names with those that it learned from, rename them."
_LEAST_SHARE_UNSEEN = 0.1


def how_seen(specs: Specs, items: Dataset) -> dict[str, np.ndarray]:
    """Return [n] of ``Seen`` for each of these encoders, and for the one that made ``items``, by its name."""
    levels = {}
    if isinstance(items, FeatureDataset):
        levels[items.encoder.name if items.encoder else items.name] = _as_recorded(items)
    for spec in map(str, filter(None, specs)):
        if feature_files(Path(spec).expanduser()):
            features = read_features(Path(spec).expanduser())
            by_path = dict(zip(features.paths, _as_recorded(features), strict=True))
            levels[spec] = np.array([by_path.get(path, Seen.NOT) for path in items.paths], np.uint8)
        else:
            levels[spec] = np.maximum(_image_table(spec).how_seen(items), levels.get(spec, 0))
    return levels


def seen_by(specs: Specs, sets: Iterable[Dataset]) -> np.ndarray:
    """Return the content hashes of the images of ``sets`` that any of these encoders has seen."""
    specs = list(specs)
    seen = [
        items.content_hashes[levels > Seen.NOT]
        for items in sets
        for levels in how_seen(specs, items).values()
    ]
    return np.unique(np.concatenate([NOTHING_SEEN, *seen]))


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

    Those are all that they have seen. But where an encoder saw nearly every image that could be scored, as
    after pretraining on a whole pool, a score on those whose labels it did not see still holds for that pool.
    """
    sets = [labelled] if test is None else [labelled, test]
    content_hashes = np.concatenate([items.content_hashes for items in sets])
    by_set = [how_seen(specs, items) for items in sets]
    candidates = _scorable(sets[-1])
    outcome = (
        "none leak, but its scores hold for images of its training pool. To score it on new images, give "
        "them with --test"
    )
    if for_validation:
        outcome = "candidates are still validated on them; the choice may favour it"
    tables = {str(spec): _image_table(spec) for spec in specs if spec}
    avoided = [NOTHING_SEEN]
    for name in dict.fromkeys(name for levels in by_set for name in levels):
        levels = np.concatenate(
            [own.get(name, np.zeros(len(items))) for own, items in zip(by_set, sets, strict=True)]
        )
        # The table's own rows count too, as images of an unlabelled pool can link them to those given here.
        table = tables.get(name, ImageTable.empty())
        seen = np.union1d(content_hashes[levels > Seen.NOT], table.learned_from)
        with_label = np.union1d(content_hashes[levels == Seen.WITH_LABEL], table.hashes("labelled"))
        is_seen = was_seen(candidates, seen)
        without_label = int((is_seen & ~was_seen(candidates, with_label)).sum())
        if without_label and (~is_seen).mean() < _LEAST_SHARE_UNSEEN:
            notify(
                f"{name} was trained on {without_label:,} of the {len(candidates):,} images that could be "
                f"scored, or on their copies or group mates. It did not see their labels, so {outcome}.",
                kind="an encoder was trained on these images, without their labels",
                count=without_label,
            )
            seen = with_label
        avoided.append(seen)
    return np.unique(np.concatenate(avoided))


def _scorable(items: Dataset) -> Dataset:
    """Return the labelled images from which a test set would be taken."""
    labelled = items.labelled()
    for split in ("test", "val"):
        rows = [row for row, own in enumerate(labelled.splits) if own == split]
        if rows:
            return labelled.subset(rows)
    return labelled


def _as_recorded(features: FeatureDataset) -> np.ndarray:
    if features.seen is not None:
        return features.seen
    # Only release 0.1.0 wrote the images' hashes without their copies.
    if features.stored_copy_keys is None and features.root is not None:
        notify(
            f"{features.name} does not record which images its encoder was trained on. If that learned from "
            "their labels, the scores are too high. Embed the images again to have them left out.",
            kind="the features do not record what their encoder was trained on",
        )
    return np.zeros(len(features), np.uint8)


def _image_table(spec: str | Path) -> ImageTable:
    folder = Path(spec).expanduser()
    if not is_output_folder(spec):
        return ImageTable.empty()
    if (folder / IMAGE_TABLE_FILE).is_file():
        return ImageTable.load(RunFolder.open(folder).path).of_encoder()
    # A comparison of release 0.1.0 has no table, but the encoder that it chose may have one.
    chosen = chosen_reference(folder)
    return ImageTable.empty() if chosen is None else _image_table(chosen.places(folder)[0])
