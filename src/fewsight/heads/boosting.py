"""The XGBoost probe."""

import sys

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.seeds import derive_seed
from fewsight.heads.settings import ProbeSettings

try:
    import xgboost
# XGBoost reports a missing OpenMP library with an error of its own, which is a ValueError.
except (ImportError, OSError, ValueError) as error:
    _fix = "Run `brew install libomp`" if sys.platform == "darwin" else "Install XGBoost again"
    raise FewsightError(
        f"XGBoost cannot be loaded ({' '.join(str(error).split())[:200]}). {_fix}, or use --probe forest."
    ) from error

_FEWEST_FOR_HISTOGRAMS = 500


def fit_booster(
    features: np.ndarray, labels: np.ndarray, classes: int, settings: ProbeSettings, seed: int
) -> xgboost.Booster:
    """One thread: fits are small and many, and run side by side."""
    parameters = {
        "objective": "multi:softprob",
        "num_class": classes,
        "tree_method": "exact" if len(labels) < _FEWEST_FOR_HISTOGRAMS else "hist",
        "colsample_bytree": min(1.0, settings.features_per_tree / features.shape[1]),
        "seed": derive_seed(seed, "xgboost") % 2**31,
        "nthread": 1,
    }
    return xgboost.train(parameters, xgboost.DMatrix(features, labels, nthread=1), settings.rounds)


def booster_probabilities(booster: xgboost.Booster, features: np.ndarray) -> np.ndarray:
    """[n, C]"""
    return booster.predict(xgboost.DMatrix(features, nthread=1)).astype(np.float64)


def booster_from_bytes(content: np.ndarray) -> xgboost.Booster:
    return xgboost.Booster(model_file=bytearray(content.tobytes()))
