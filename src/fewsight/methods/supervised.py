"""The papers' supervised baseline: cross-entropy on the labelled images, from scratch or from ``--init``."""

from pydantic import Field
from torch import nn
from torch.nn import functional

from fewsight.core.config import Config
from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Setup
from fewsight.nn.flops import head_macs
from fewsight.nn.transformer import initialise_linears


class SupervisedConfig(Config):
    """The table ``supervised`` of a recipe."""

    label_smoothing: float = Field(0.1, ge=0, lt=1)
    label_fraction: float = Field(1.0, gt=0, le=1)
    """The share of each class's labels to use, in training and in the probes."""


class Supervised(Method[SupervisedConfig]):
    """Trains a linear layer on the pooled feature, and the backbone through it."""

    name = "supervised"
    version = 1
    is_built_in = True
    config_type = SupervisedConfig
    needs_labels = True
    has_fixed_targets = True

    def __init__(self, config: SupervisedConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.head = nn.Linear(self.student.width, setup.classes)
        initialise_linears(self.head)

    @classmethod
    def label_fraction(cls, config: SupervisedConfig) -> float:
        return config.label_fraction

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        logits = self.head(self.student.pooled(batch.views[0])).float()
        loss = functional.cross_entropy(logits, batch.labels, label_smoothing=self.config.label_smoothing)
        return {"labels": loss}

    def classifier(self) -> nn.Linear:
        return self.head

    def macs(self) -> float:
        size = self.views[0].output_size
        return self.student.training_macs(size, pooled_only=True) + 3 * head_macs(self.head)
