"""Distillation: a student learns to give a frozen teacher's features.

With cached targets the teacher has seen each whole image once, and the student must match it in cosine
from any crop. That suits a CPU. With online targets both see the same mixed view at every step, and the
student matches the teacher's similarities: of each image to a queue of earlier ones, and of each patch to
the others in its image.
"""

from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn
from torch.nn import functional

from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Scalars, Setup, TeacherConfig
from fewsight.nn.flops import head_macs
from fewsight.nn.global_batch import gathered
from fewsight.nn.transformer import initialise_linears

_LABEL_SMOOTHING = 0.1


class DistilConfig(TeacherConfig):
    """The table ``distil`` of a recipe."""

    label_weight: float = Field(0.0, ge=0)
    """The weight of a cross-entropy on those images that have labels."""
    temperature: PositiveFloat = 0.07
    queue: PositiveInt = 8192
    patch_weight: float = Field(1.0, ge=0)
    mixup: bool = True


def similarity_loss(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """Return the mean over rows of KL(softmax(teacher / temperature) ‖ softmax(student / temperature))."""
    ours = (student.flatten(0, -2) / temperature).log_softmax(dim=1)
    theirs = (teacher.flatten(0, -2) / temperature).log_softmax(dim=1)
    return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)


def _unit(x: torch.Tensor) -> torch.Tensor:
    return functional.normalize(x.float(), dim=-1)


def _on_grid_of(tokens: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Resample the tokens [B, N, D] of a square view to the grid that ``others`` lie on."""
    side = round(tokens.shape[1] ** 0.5)
    wanted = round(others.shape[1] ** 0.5)
    maps = tokens.mT.unflatten(2, (side, side))
    return functional.interpolate(maps, size=wanted, mode="bilinear").flatten(2).mT


class Distil(Method[DistilConfig]):
    """Learns a frozen teacher's features, and perhaps the labels too."""

    name = "distil"
    version = 1
    is_built_in = True
    config_type = DistilConfig
    needs_teacher = True
    label_settings = MappingProxyType({"distil.label_weight": 0.5})
    has_fixed_targets = True
    queue: torch.Tensor

    def __init__(self, config: DistilConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.teacher = setup.teacher
        self.is_online = config.targets == "online"
        width, token_width = config.teacher_width
        self.projection = nn.Linear(self.student.width, width)
        self.patch_projection = nn.Linear(self.student.token_width, token_width) if self.is_online else None
        self.head = nn.Linear(self.student.width, setup.classes) if config.label_weight else None
        initialise_linears(nn.ModuleList(layer for layer in (self.patch_projection, self.head) if layer))
        self.register_buffer("queue", torch.zeros(config.queue if self.is_online else 0, width))
        self._next_queue = self.queue

    @classmethod
    def uses_labels(cls, config: DistilConfig) -> bool:
        return config.label_weight > 0

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return {"distil.queue": min(8192, max(16, 2 ** (images.bit_length() - 2)))}

    def couples_batch(self) -> str | None:
        return "the queue of online targets" if self.is_online else super().couples_batch()

    def classifier(self) -> nn.Linear | None:
        return self.head

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        if not (self.is_online and self.config.mixup):
            return {}
        return {"partners": rng.permutation(count), "shares": np.full(count, rng.random(), np.float32)}

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        view = batch.views[0]
        labels: list[tuple[torch.Tensor | float, torch.Tensor]] = [(1.0, batch.labels)]
        if "partners" in batch.drawn:
            share = batch.drawn["shares"][0]
            partners = batch.drawn["partners"]
            view = torch.lerp(gathered(view)[partners], view, share)
            labels = [(share, batch.labels), (1 - share, gathered(batch.labels)[partners])]
        if self.is_online:
            pooled, losses = self._online(view)
        else:
            assert self.teacher.features is not None
            pooled = self.student.pooled(view)
            targets = self.teacher.features[batch.rows.to(self.teacher.features.device)].to(view.device)
            losses = {"features": 1 - (_unit(self.projection(pooled)) * _unit(targets)).sum(dim=1).mean()}
        if self.head is not None:
            logits = self.head(pooled).float()
            options: dict[str, Any] = {"ignore_index": -1, "label_smoothing": _LABEL_SMOOTHING}
            total = sum(
                weight * functional.cross_entropy(logits, y, reduction="sum", **options)
                for weight, y in labels
            )
            losses["labels"] = self.config.label_weight * torch.as_tensor(total) / len(batch)
        return losses

    def _online(self, view: torch.Tensor) -> tuple[torch.Tensor, Losses]:
        """Return the student's pooled feature, and its losses against the teacher on this same view."""
        assert self.teacher.encode is not None and self.patch_projection is not None
        config = self.config
        pooled, tokens = self.student(view)
        teacher = self.teacher.encode(view)
        ours = self.projection(pooled)
        our_patches = self.patch_projection(tokens)
        with torch.autocast(view.device.type, enabled=False):
            ours = _unit(ours)
            theirs = _unit(teacher.pooled)
            self._next_queue = queue = torch.cat([gathered(theirs), self.queue])[: config.queue]
            our_patches = _unit(_on_grid_of(our_patches.float(), teacher.tokens))
            patches = _unit(teacher.tokens)
            among_patches = our_patches @ our_patches.mT, patches @ patches.mT
            return pooled, {
                "features": similarity_loss(ours @ queue.T, theirs @ queue.T, config.temperature),
                "patches": config.patch_weight * similarity_loss(*among_patches, config.temperature),
            }

    def after_step(self, clock: Clock) -> Scalars:
        if self.is_online:
            self.queue.copy_(self._next_queue)
        return {}

    def macs(self) -> float:
        """Return the student's cost alone, because the teacher's depends on the teacher."""
        size = self.views[0].output_size
        heads = head_macs(self.projection) + (head_macs(self.head) if self.head else 0)
        if self.patch_projection is not None:
            heads += self.student.token_count(size) * head_macs(self.patch_projection)
        return self.student.training_macs(size, pooled_only=not self.is_online) + 3 * heads
