"""The ``probe`` table of a recipe. It is kept apart so that reading a recipe imports no encoder."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from fewsight.core.config import Config
from fewsight.heads.sgd import ATTENTIVE_RATES, SGD_RATES

_Rates = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


class ProbeConfig(Config):
    """How encoders are scored on a split. Each head takes the keys that its constructor names."""

    test_fraction: float = Field(0.2, gt=0, lt=1)
    """The share held out when the data have no test split."""
    bank_limit: int = Field(0, ge=0)
    """About the most labelled images that the probes learn from; 0 is all of them."""
    k: PositiveInt = 20
    k_choices: tuple[PositiveInt, ...] = ()
    """Choose k among these on validation data, once for a data set, and keep it for every encoder."""
    bootstrap: int = Field(0, ge=0)
    """Resamplings of the test set, for each score's standard deviation."""
    diversity: str = ""
    """An encoder, or ``default``, by which to record the Vendi score of the training images."""
    temperature: PositiveFloat = 0.07
    batch_size: PositiveInt = 256
    sgd_epochs: PositiveInt = 100
    sgd_rates: _Rates = SGD_RATES
    """At batch 256, and scaled in proportion to it."""
    attentive_epochs: PositiveInt = 20
    attentive_rates: _Rates = ATTENTIVE_RATES
    attentive_heads: PositiveInt = 16
    crops: bool = False
    """Train the SGD and attentive probes on fresh crops and flips in every epoch."""
    crop_area: float = Field(0.3, gt=0, le=1)
    draws: PositiveInt = 5
    """How many label subsets each label fraction below 1 is averaged over."""
