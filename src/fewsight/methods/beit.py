"""BEiT-style masked modelling, after "BEiT: BERT Pre-Training of Image Transformers".

The encoder names the code of each hidden patch.

Departures: codes are k-means centres of the training set's own patches, because the paper's DALL-E
tokenizer would bring outside data in. Each image weighs the same, however many patches it hides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from fewsight.core.config import Config
from fewsight.core.seeds import derive_seed
from fewsight.core.threads import ignoring_warnings, limited_threads
from fewsight.core.timeline import Clock
from fewsight.data.transforms.views import Probability
from fewsight.methods.base import Batch, Losses, Method, Setup
from fewsight.methods.generative import SMALL_DATA_SETTINGS, masked_pictures
from fewsight.methods.masks import at_true, block_mask, hidden_count
from fewsight.nn.flops import head_macs
from fewsight.nn.patches import patchify
from fewsight.nn.transformer import initialise_linears

_PATCHES_PER_CODE = 40
_SMALLEST_BLOCK = 16 / 196


class BeitConfig(Config):
    """The table ``beit`` of a recipe."""

    codes: int = Field(8192, ge=2)
    mask_ratio: Probability = 75 / 196


def _at_hidden(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    return at_true(values, batch.drawn["hidden"], int(batch.true_counts["hidden"].sum()))


class Beit(Method[BeitConfig]):
    """Predicts the code of each masked patch."""

    name = "beit"
    version = 1
    is_built_in = True
    config_type = BeitConfig
    judged_by = "attentive"
    needs_vit = "it replaces patch tokens, and a convolution would see the pixels around them"
    codebook: torch.Tensor

    def __init__(self, config: BeitConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        backbone = self.student.config
        self.mask_token = nn.Parameter(0.02 * torch.randn(backbone.width))
        self.head = nn.Linear(backbone.width, config.codes)
        initialise_linears(self.head)
        self.register_buffer("codebook", torch.zeros(config.codes, self.student.bands * backbone.patch**2))

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return SMALL_DATA_SETTINGS | {"beit.codes": 256}

    def prepare(self, batch_at: Callable[[int], Batch], seed: int) -> None:
        """Fit the codebook to the patches of the first batches."""
        from sklearn.cluster import MiniBatchKMeans
        from sklearn.exceptions import ConvergenceWarning

        samples: list[torch.Tensor] = []
        while sum(map(len, samples)) < _PATCHES_PER_CODE * self.config.codes:
            samples.append(self._patches(batch_at(len(samples))).flatten(0, 1).cpu())
        means = MiniBatchKMeans(
            self.config.codes, max_iter=10, random_state=derive_seed(seed, "codes") % 2**32
        )
        # One thread keeps the order of sums, and so the codes, the same every time. Blank images give
        # fewer distinct patches than codes, and the spare codes are then simply never used.
        with limited_threads(1), ignoring_warnings(ConvergenceWarning):
            self.codebook.copy_(torch.from_numpy(means.fit(torch.cat(samples).numpy()).cluster_centers_))

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        grid = self.student.config.grid
        smallest = max(1, round(_SMALLEST_BLOCK * grid**2))
        masks = [block_mask(rng, grid, self.config.mask_ratio, smallest) for _ in range(count)]
        return {"hidden": np.stack(masks)}

    def _patches(self, batch: Batch) -> torch.Tensor:
        return patchify(batch.views[0], self.student.config.patch)

    def tokenise(self, patches: torch.Tensor) -> torch.Tensor:
        """Return the nearest code of each of ``patches`` [M, values]."""
        with torch.autocast(patches.device.type, enabled=False):
            return (patches @ self.codebook.T - 0.5 * self.codebook.square().sum(dim=1)).argmax(dim=1)

    def predict(self, batch: Batch) -> torch.Tensor:
        """Return logits [M, codes] for the M hidden patches of the batch."""
        tokens = self.student(batch.views[0], replace=(batch.drawn["hidden"], self.mask_token)).tokens
        return self.head(_at_hidden(tokens, batch)).float()

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        hidden = batch.drawn["hidden"]
        codes = self.tokenise(_at_hidden(self._patches(batch), batch))
        weights = _at_hidden(hidden / hidden.sum(dim=1, keepdim=True), batch) / len(batch)
        cross_entropy = functional.cross_entropy(self.predict(batch), codes, reduction="none")
        return {"codes": (weights * cross_entropy).sum()}

    def illustrate(self, batch: Batch) -> dict[str, torch.Tensor]:
        patches = self._patches(batch)
        hidden = batch.drawn["hidden"]
        guesses = patches.clone()
        guesses[hidden] = self.codebook[self.predict(batch).argmax(dim=1)]
        return masked_pictures(patches, guesses, hidden, self.student.config.patch)

    def macs(self) -> float:
        backbone = self.student.config
        hidden = hidden_count(backbone.grid**2, self.config.mask_ratio)
        per_patch = 3 * head_macs(self.head) + self.codebook.numel()
        return self.student.training_macs(backbone.size) + hidden * per_patch
