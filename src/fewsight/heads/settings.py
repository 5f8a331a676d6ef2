"""The four probes of ``compare`` and their settings."""

from typing import Annotated

from pydantic import Field

from fewsight.core.config import Config

LINEAR_PROBES = ("logistic", "svm")
TREE_PROBES = ("forest", "xgboost")
PROBES = LINEAR_PROBES + TREE_PROBES

Strength = Annotated[float, Field(ge=1e-4, le=100)]
"""scikit-learn's ``C``, for the linear probes."""


class ProbeSettings(Config):
    """Fixed in advance: with a few dozen images, tuning them would fit noise."""

    c: Strength = 1.0
    trees: int = Field(100, ge=1)
    """Trees that vote on each image in the forest."""
    rounds: int = Field(30, ge=1)
    """XGBoost's boosting rounds."""
    features_per_tree: int = Field(128, ge=1)
    """How many randomly drawn features each of XGBoost's trees may use."""
