"""A pretrained model that no backbone of ours can hold, behind the interface of one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewsight.core.errors import FewsightError
from fewsight.encoders.base import POOLINGS, Pooling
from fewsight.nn.backbone import Backbone, Encoded


class HiddenStates(NamedTuple):
    """All that a pooling may be taken from."""

    patches: Tensor
    """[B, N, D], without class or register tokens. For a convolutional net, its last map's positions."""
    cls: Tensor | None
    head: Tensor | None


class FrozenNet(Backbone):
    """A library's own model, which gives features and gradients, but has no ``config`` to be rebuilt from."""

    version = 1
    band_mix: Tensor | None
    """[channels, bands]: how much each of the model's input channels takes from each band."""

    def __init__(self, model: nn.Module, pooling: Pooling, channels: int, described: dict[str, Any]) -> None:
        super().__init__()
        self.model: Any = model.eval().requires_grad_(False)
        self.pooling = pooling
        self.bands = channels
        self._described = described
        self.register_buffer("band_mix", None)

    @property
    def settings(self) -> dict[str, Any]:
        """Return what decides its features besides the weights, as JSON values."""
        return {"model": self._described, "pooling": self.pooling}

    def take_bands(self, mix: Tensor) -> None:
        """Make it take as many bands as ``mix`` [3, bands] has columns, which it turns into colours."""
        if self.bands == 1:
            mix = torch.tensor([[0.299, 0.587, 0.114]]) @ mix
        if not torch.equal(mix, torch.eye(3)):
            self.band_mix = mix
        self.bands = mix.shape[1]

    def hidden_states(self, pixel_values: Tensor, **others: Tensor) -> HiddenStates:
        """Run the model on what its own preprocessing gives."""
        raise NotImplementedError

    def forward(self, images: Tensor | dict[str, Tensor]) -> Encoded:
        if isinstance(images, dict):
            hidden = self.hidden_states(**images)
        elif self.band_mix is None:
            hidden = self.hidden_states(images)
        else:
            hidden = self.hidden_states(torch.einsum("cb,nbhw->nchw", self.band_mix, images))
        pooled = hidden.patches.mean(dim=1) if self.pooling == "mean" else getattr(hidden, self.pooling)
        if pooled is None:
            raise FewsightError(
                f"This model has no '{self.pooling}' pooling ({POOLINGS[self.pooling]}). Choose @mean."
            )
        return Encoded(pooled, hidden.patches)
