"""Any encoder as a scikit-learn transformer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fewsight.core.config import Overrides
from fewsight.data.bands import parse_bands
from fewsight.training.recipe import UserSettings
from fewsight.workflows.embed import encoder_for, every_image


class SklearnEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns images into the features that :func:`embed` gives, one row for each, in order.

    ``X`` is a list, array or column of paths, arrays or PIL images. ``fit`` trains nothing and reads no
    labels: it loads the encoder, and fits the range of images that are not 8-bit. The arguments are those
    of :func:`embed`, whose ``fit`` is ``fit_mode`` here, as scikit-learn has a method of that name. A pickle
    holds the weights.
    """

    def __init__(
        self,
        encoder: str | Path,
        *,
        bands: str | Sequence[int] | None = None,
        fit_mode: str | None = None,
        seed: int = 0,
        device: str = "auto",
        settings: Overrides = None,
    ) -> None:
        self.encoder = encoder
        self.bands = bands
        self.fit_mode = fit_mode
        self.seed = seed
        self.device = device
        self.settings = settings

    def fit(self, X: Any, y: Any = None) -> Self:
        """Load the encoder for images like ``X``."""
        self.encoder_ = encoder_for(
            every_image(X),
            self.encoder,
            UserSettings.read(overrides=self.settings),
            bands=parse_bands(self.bands),
            fit=self.fit_mode,
            seed=self.seed,
            device=self.device,
        )
        self._n_features_out = self.encoder_.width
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return [n, D] float32."""
        check_is_fitted(self)
        return np.array(self.encoder_.features(every_image(X)))

    def __sklearn_tags__(self) -> Tags:
        tags = with_image_input(super().__sklearn_tags__())
        tags.transformer_tags.preserves_dtype = []
        return tags


def with_image_input(tags: Tags) -> Tags:
    """Return an estimator's tags, set to say that it takes images or their paths."""
    tags.input_tags.two_d_array = False
    tags.input_tags.one_d_array = True
    tags.input_tags.three_d_array = True
    tags.input_tags.string = True
    return tags
