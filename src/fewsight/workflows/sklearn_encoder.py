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
from fewsight.encoders.cache import features_in_pieces
from fewsight.training.recipe import UserSettings
from fewsight.workflows.fitted_encoder import every_image, fitted_encoder


class SklearnEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Images to the features that :func:`embed` gives, one row for each, in order.

    ``X`` is a list, array or column of paths, arrays or PIL images. ``fit`` trains nothing and reads no
    labels: it loads the encoder, and fits the range of images that are not 8-bit. The arguments are those
    of :func:`embed`. A pickle holds the weights.
    """

    def __init__(
        self,
        encoder: str | Path,
        *,
        bands: str | Sequence[int] | None = None,
        seed: int = 0,
        device: str = "auto",
        settings: Overrides = None,
    ) -> None:
        self.encoder, self.bands, self.seed = encoder, bands, seed
        self.device, self.settings = device, settings

    def fit(self, X: Any, y: Any = None) -> Self:
        request, bands = UserSettings.read(overrides=self.settings), parse_bands(self.bands)
        images = every_image(X)
        self.encoder_ = fitted_encoder(self.encoder, images, request, bands, self.seed, self.device)[0]
        self._n_features_out = self.encoder_.embed(images.subset([0])).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """[n, D] float32."""
        check_is_fitted(self)
        return np.array(features_in_pieces(self.encoder_, every_image(X)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags
