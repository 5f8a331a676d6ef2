"""Self-training: a network learns the labels, and the confident pseudo-labels of a frozen teacher.

The teacher's features label the pool by label propagation, once. Every batch holds a share of labelled
images, however few they are, and the student also learns the teacher's features, as in ``distil``.
"""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Setup, TeacherConfig
from fewsight.nn.flops import head_macs
from fewsight.nn.transformer import initialise_linears


class PseudoLabelConfig(TeacherConfig):
    """The table ``semi-supervised`` of a recipe."""

    targets: Literal["cached"] = "cached"
    labelled_share: float = Field(0.125, gt=0, le=1)
    """Of each batch: the stream of labelled images. The rest is drawn from all the images."""
    confident_share: float = Field(0.65, ge=0, le=1)
    """Of each class's pseudo-labels: the surest, which are learned. No class is given a share of the pool."""
    feature_weight: float = Field(1.0, ge=0)
    label_smoothing: float = Field(0.1, ge=0, lt=1)


def confident_labels(scores: np.ndarray, share: float) -> np.ndarray:
    """Return [n] each row's best class, or -1 unless its margin is in the top ``share`` of that class's.

    A row of NaN has no pseudo-label.
    """
    rows = np.flatnonzero(~np.isnan(scores).any(axis=1))
    best = scores[rows].argmax(axis=1)
    margins = np.diff(np.sort(scores[rows], axis=1)[:, -2:], axis=1).sum(axis=1)
    labels = np.full(len(scores), -1)
    for label in np.unique(best):
        members = np.flatnonzero(best == label)
        surest = members[np.argsort(-margins[members], kind="stable")[: round(share * len(members))]]
        labels[rows[surest]] = label
    return labels


class SemiSupervised(Method[PseudoLabelConfig]):
    """Trains a linear layer, and the backbone through it, on labels and pseudo-labels."""

    name = "semi-supervised"
    version = 1
    is_built_in = True
    config_type = PseudoLabelConfig
    needs_teacher = True
    needs_pseudo_labels = True
    has_fixed_targets = True

    def __init__(self, config: PseudoLabelConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.teacher = setup.teacher
        self.head = nn.Linear(self.student.width, setup.classes)
        self.projection = nn.Linear(self.student.width, config.teacher_width[0])
        initialise_linears(self.head)
        if setup.teacher.scores is not None:
            pseudo_labels = confident_labels(setup.teacher.scores, config.confident_share)
            self._pseudo_labels = torch.from_numpy(pseudo_labels)
            self._pseudo_labelled = np.flatnonzero(pseudo_labels >= 0)

    @classmethod
    def uses_labels(cls, config: PseudoLabelConfig) -> bool:
        return True

    def classifier(self) -> nn.Linear:
        return self.head

    def batch_rows(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        assert self.teacher.labelled_rows is not None
        count = max(1, round(self.config.labelled_share * len(rows)))
        others = rows[count:]
        if not self.config.feature_weight and len(self._pseudo_labelled):
            # An image without a pseudo-label would add nothing to the loss.
            others = rng.choice(self._pseudo_labelled, len(others))
        return np.concatenate([rng.choice(self.teacher.labelled_rows, count), others])

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        features = self.teacher.features
        assert features is not None
        pooled = self.student.pooled(batch.views[0])
        logits = self.head(pooled).float()

        def mean_loss(labels: torch.Tensor) -> torch.Tensor:
            smoothing = self.config.label_smoothing
            total = functional.cross_entropy(
                logits, labels, ignore_index=-1, reduction="sum", label_smoothing=smoothing
            )
            return total / len(batch)

        if self._pseudo_labels.device != batch.rows.device:
            self._pseudo_labels = self._pseudo_labels.to(batch.rows.device)
        targets = features[batch.rows.to(features.device)].to(pooled.device)
        cosines = functional.cosine_similarity(self.projection(pooled).float(), targets.float())
        return {
            "labels": mean_loss(batch.labels),
            "pseudo_labels": mean_loss(self._pseudo_labels[batch.rows]),
            "features": self.config.feature_weight * (1 - cosines.mean()),
        }

    def macs(self) -> float:
        heads = head_macs(self.head) + head_macs(self.projection)
        return self.student.training_macs(self.views[0].output_size, pooled_only=True) + 3 * heads
