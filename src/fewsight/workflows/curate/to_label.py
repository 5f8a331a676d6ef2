"""The images that ``label`` would ask about next, for someone who labels elsewhere."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.feature_blocks import FeatureBlock
from fewsight.curation.features import labelling_encoder
from fewsight.curation.labelling.choosing import choose
from fewsight.curation.labelling.model import Examples, LabelModel
from fewsight.curation.labelling.pool import LabellingPool
from fewsight.curation.labelling.space import LabelSpace
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.targets.multilabel import Multilabel


def next_to_label(
    items: ImageDataset | FeatureDataset,
    count: int,
    encoder: str | Path | None,
    bands: Sequence[int] | None,
    seed: int,
    device: str,
    fit: str | None,
    precision: str | None,
) -> tuple[str, np.ndarray]:
    """Return the encoder's name, and ``count`` unlabelled rows, the most useful first."""
    pool = LabellingPool.of(items, np.arange(len(items)))
    roles = pool.roles(items.is_labelled, items.is_among(items.checks), items.is_among(items.passed_over))
    left = len(roles.to_choose) + len(roles.to_check)
    if count > left:
        raise FewsightError(
            f"--size is {count:,}, and only {left:,} distinct images have no label. Lower it."
        )
    blocks: Sequence[FeatureBlock] = ()
    if isinstance(items, FeatureDataset):
        name, features = "given features", items.features
    else:
        loaded = labelling_encoder(items, encoder, bands, seed, device, fit, precision)
        name, features, blocks = loaded.name, loaded.features(items), loaded.blocks
    space = LabelSpace.of(features, blocks, pool, roles)
    examples = _examples(items, roles.training)
    model = None if examples is None else LabelModel.fit(space, examples)
    chosen = choose(space, model, roles.asked, roles.to_choose, count)
    return name, np.concatenate([chosen, roles.to_check[: count - len(chosen)]])


def _examples(items: Dataset, rows: np.ndarray) -> Examples | None:
    """Return these rows' labels, if they are classes, grades or several labels."""
    are_sets = items.target_kind == Multilabel.kind
    if not len(rows) or not (are_sets or items.target.labels_are_names):
        return None
    return Examples.of(rows, [items.labels[row] for row in rows], list(items.target.names), are_sets)
