"""The kinds of head, by name."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError, check_known
from fewsight.heads.base import AffineHead, Arrays, Head
from fewsight.heads.batched.heads import LogisticHead, SvmHead
from fewsight.heads.knn import KnnHead
from fewsight.heads.linear import LinearHead
from fewsight.heads.multilabel import MultilabelHead
from fewsight.heads.ordinal import KernelOrdinalHead, OrdinalHead
from fewsight.heads.propagation import PropagationHead
from fewsight.heads.regression import RegressionHead
from fewsight.heads.ridge import RidgeHead
from fewsight.heads.sgd import AttentiveHead, SgdLinearHead
from fewsight.heads.transforms import TRANSFORM_ARRAYS, TransformedHead
from fewsight.heads.trees import ForestHead, XgboostHead
from fewsight.targets.base import Target

HEADS: dict[str, type[Head]] = {
    head.kind: head
    for head in (
        LinearHead,
        RidgeHead,
        KnnHead,
        SgdLinearHead,
        AttentiveHead,
        PropagationHead,
        LogisticHead,
        SvmHead,
        ForestHead,
        XgboostHead,
        RegressionHead,
        OrdinalHead,
        KernelOrdinalHead,
        MultilabelHead,
    )
}
_MAP_HEADS = {
    "nearest patches": ("fewsight.heads.nearest_patches", "NearestPatches"),
    "pixel classifier": ("fewsight.heads.pixel_classifier", "PixelClassifier"),
}
"""They import PyTorch, which a predictor with any other head can do without."""


def make_head(kind: str, settings: Mapping[str, Any] | None = None) -> Head:
    """Return an unfitted head, made with those of a command's ``settings`` that its constructor names."""
    check_known("head", [kind], HEADS)
    keywords = inspect.signature(HEADS[kind]).parameters
    return HEADS[kind](**{key: value for key, value in (settings or {}).items() if key in keywords})


def head_from_arrays(kind: str, arrays: Arrays) -> Head:
    """Return the fitted head that had this ``kind`` and gave these arrays, with any transform before it."""
    if kind in _MAP_HEADS:
        module, name = _MAP_HEADS[kind]
        return getattr(import_module(module), name).from_arrays(arrays)
    if kind not in HEADS:
        raise FewsightError(
            f"This model has a head of the kind '{kind}', which is not known here. Use the release of "
            "fewsight that made it."
        )
    transform = {name: array for name, array in arrays.items() if name in TRANSFORM_ARRAYS}
    head = HEADS[kind].from_arrays({name: array for name, array in arrays.items() if name not in transform})
    if not transform:
        return head
    return TransformedHead(head, "feature_mean" in transform, "references" in transform, transform)


def head_of_layer(weight: np.ndarray, bias: np.ndarray, target: Target) -> Head:
    """Return the layer that a network was trained with, as a head of this target."""
    kind = HEADS[target.head]
    assert issubclass(kind, AffineHead)
    return kind.of_trained(weight, bias, target)
