"""SimCLR that goes on with a few labels, and with the soft pseudo-labels of a frozen teacher.

The teacher's features label the pool by label propagation, once. It is usually the student as it was before.
Pseudo-labels alone would only teach the student its teacher's mistakes. The contrastive loss keeps apart what
they confuse, so that propagation on the new features does better, and a further round can follow.
"""

from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn
from torch.nn import functional

from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Setup, TeacherConfig
from fewsight.methods.simclr import Contrast, SimclrConfig
from fewsight.nn.flops import head_macs
from fewsight.nn.transformer import initialise_linears


class SelfTrainingConfig(TeacherConfig):
    """The table ``self-training`` of a recipe."""

    targets: Literal["cached"] = "cached"
    labelled_share: float = Field(0.125, gt=0, le=1)
    """Of each batch: the stream of labelled images. The rest is drawn from all the images."""
    label_weight: float = Field(0.5, ge=0)
    """Of that stream's mean loss, beside 1 for the pseudo-labels and 1 for the contrastive loss."""
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    hidden: tuple[PositiveInt, ...] = (512,)
    outputs: PositiveInt = 128
    temperature: PositiveFloat = 0.2


class SelfTraining(Method[SelfTrainingConfig]):
    """Makes two views of an image agree with each other, and with its label or pseudo-label."""

    name = "self-training"
    version = 1
    is_built_in = True
    config_type = SelfTrainingConfig
    needs_teacher = True
    needs_pseudo_labels = True

    def __init__(self, config: SelfTrainingConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.teacher = setup.teacher
        self.views = setup.views.global_views(setup.backbone.config.size, 2)
        contrast = SimclrConfig(hidden=config.hidden, temperature=config.temperature)
        self.criterion = Contrast(contrast, self.student.width, config.outputs, self.batch_size)
        self.head = nn.Linear(self.student.width, setup.classes)
        initialise_linears(self.head)
        if setup.teacher.soft_labels is not None:
            self._pseudo_labels = torch.from_numpy(setup.teacher.soft_labels)

    @classmethod
    def uses_labels(cls, config: SelfTrainingConfig) -> bool:
        return True

    def classifier(self) -> nn.Linear:
        return self.head

    def couples_batch(self) -> str:
        return "the contrastive loss"

    def batch_rows(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        labelled = self.teacher.labelled_rows
        assert labelled is not None
        count = min(len(labelled), max(1, round(self.config.labelled_share * len(rows))))
        return np.concatenate([rng.choice(labelled, count, replace=False), rows[count:]])

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        config = self.config
        pooled = self.student.pooled(torch.cat(batch.views))
        logits = self.head(pooled).float()
        if self._pseudo_labels.device != batch.rows.device:
            self._pseudo_labels = self._pseudo_labels.to(batch.rows.device)
        labels = functional.cross_entropy(
            logits,
            batch.labels.repeat(2),
            ignore_index=-1,
            reduction="sum",
            label_smoothing=config.label_smoothing,
        )
        return {
            "contrast": self.criterion(pooled.unflatten(0, (2, -1)), None, clock),
            "labels": config.label_weight / config.labelled_share * labels / len(logits),
            "pseudo_labels": functional.cross_entropy(logits, self._pseudo_labels[batch.rows].repeat(2, 1)),
        }

    def macs(self) -> float:
        each_view = self.student.training_macs(self.views[0].output_size, pooled_only=True)
        return 2 * (each_view + 3 * head_macs(self.head)) + self.criterion.macs(2)
