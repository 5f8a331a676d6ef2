"""What the training loop needs from an objective."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
import torch
from torch import nn

from fewsight.core.config import Config, ConfigT
from fewsight.core.errors import FewsightError
from fewsight.core.timeline import Clock
from fewsight.data.transforms.views import View, ViewsConfig
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.flops import head_macs, trained_backbone_macs

Losses = dict[str, torch.Tensor]
"""Named scalars, each a mean over images. The loop minimises their sum."""
Readings = dict[str, torch.Tensor]
"""Named scalars for the metrics log and the health checks."""


class Setup(NamedTuple):
    backbone: Backbone
    views: ViewsConfig
    classes: int
    batch_size: int


@dataclass(frozen=True)
class Batch:
    views: list[torch.Tensor]
    """One standardised [B, C, S, S] tensor for each of the method's views."""
    labels: torch.Tensor
    """[B] class codes; -1 where there is none, and always for a method without a classifier."""
    drawn: dict[str, torch.Tensor] = field(default_factory=dict)
    """What the method's ``draw`` gave."""
    rows: torch.Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    """[B] which training images these are."""
    true_counts: dict[str, np.ndarray] = field(default_factory=dict)
    """[B] for each drawn mask. They stay on the host, so that it need not wait for a GPU to count."""

    def __len__(self) -> int:
        return len(self.labels)

    def part(self, rows: slice) -> "Batch":
        drawn = {name: tensor[rows] for name, tensor in self.drawn.items()}
        counts = {name: each[rows] for name, each in self.true_counts.items()}
        return Batch([view[rows] for view in self.views], self.labels[rows], drawn, self.rows[rows], counts)


def _check_losses(method: nn.Module, _inputs: Any, losses: Any) -> None:
    named = losses if isinstance(losses, dict) else {}
    if not named or not all(isinstance(loss, torch.Tensor) and loss.ndim == 0 for loss in named.values()):
        raise FewsightError(
            f"The loss of {method.name} has the wrong form. A Criterion returns one scalar tensor, and a "
            'Method returns named ones, like {"loss": errors.mean()}.'
        )


class Method(nn.Module, Generic[ConfigT]):
    """An objective. ``forward`` changes no weights, teacher or centre; ``after_step`` may."""

    name: ClassVar[str]
    """For ``--method``, and of the recipe table that holds its settings."""
    version: ClassVar[int]
    """A built-in method raises it whenever the same settings come to give other results.

    A plugin needs none, because it is known by a digest of its code.
    """
    is_built_in: ClassVar[bool] = False
    """Each of fewsight's own methods sets this. A subclass does not inherit it: see :meth:`is_plugin`."""
    config_type: ClassVar[type[Config]] = Config
    judged_by: ClassVar[str] = "knn"
    """The protocol that the verdict rests on. It is fixed here so that it is never picked by its result."""
    needs_labels: ClassVar[bool] = False
    has_fixed_targets: ClassVar[bool] = False
    """Whether an image's target is given from outside, so that views should keep most of the image."""
    needs_vit: ClassVar[str] = ""
    """Why the method cannot train a convolutional net, if it cannot."""

    def __init__(self, config: ConfigT, setup: Setup) -> None:
        super().__init__()
        self.config, self.batch_size = config, setup.batch_size
        self.student = setup.backbone
        self.views: list[View] = setup.views.global_views(setup.backbone.config.size, 1)
        if self.is_plugin():
            self.register_forward_hook(_check_losses)

    @classmethod
    def is_plugin(cls) -> bool:
        return not vars(cls).get("is_built_in", False)

    @classmethod
    def built_in_versions(cls) -> dict[str, int]:
        """Return the versions, by name, of the built-in methods that this one is or derives from."""
        methods = [base for base in cls.__mro__ if issubclass(base, Method)]
        return {base.name: base.version for base in methods if not base.is_plugin()}

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        """Recipe settings that learn quickly, for a run of this size. Published recipes do not use them."""
        return {}

    @classmethod
    def backbone_settings(cls, config: ConfigT) -> dict[str, Any]:
        """Backbone settings that the method cannot work without."""
        return {}

    @classmethod
    def refusal(cls, config: ConfigT, backbone: BackboneConfig, views: ViewsConfig) -> str | None:
        """Why these settings cannot work together, with the fix."""
        if views.local_crops:
            return "it has no use for local crops; set views.local_crops=0"
        if cls.needs_vit and backbone.grid < 2:
            return "it needs at least 2×2 patches; lower backbone.patch"
        return None

    def couples_batch(self) -> str | None:
        """What, if anything, makes one image's loss depend on the others in its batch."""
        has_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.modules())
        # Splitting a batch would quietly change a loss that needs all of it, so a plugin has to allow that.
        doubt = f"the loss of {self.name}, unless its couples_batch() says otherwise,"
        return "batch norm" if has_norm else doubt if self.is_plugin() else None

    def prepare(self, batch_at: Callable[[int], Batch], seed: int) -> None:
        """Fit anything that needs the training images, once, before the first step."""

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Random choices for a batch, such as masks; the first axis of each is the image."""
        return {}

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        raise NotImplementedError

    def frozen(self, clock: Clock) -> Iterable[nn.Parameter]:
        """Parameters that this step must leave alone."""
        return ()

    def after_step(self, clock: Clock) -> Readings:
        return {}

    def symptoms(self, readings: Mapping[str, float]) -> list[str]:
        """The kinds of collapse that these readings show, each with the setting to change."""
        return []

    def encoder(self) -> Backbone:
        """The backbone to keep."""
        return self.student

    def classifier(self) -> nn.Linear | None:
        """The layer from pooled features to classes, if the method learns from labels."""
        return None

    def illustrate(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Titled rows of standardised images [B, C, S, S] that show the method's task."""
        return {}

    def macs(self) -> float:
        """Multiply-adds for each image of a step: all views, forward and backward.

        By default, each view goes through the backbone, and its pooled feature through every other layer.
        """
        heads = head_macs(self) - head_macs(self.student)
        return sum(trained_backbone_macs(self.student, view.output_size) + 3 * heads for view in self.views)
