"""iBOT, from "iBOT: Image BERT Pre-Training with Online Tokenizer".

DINO, plus the same loss on patches that are hidden from the student and shown to the teacher. With
Sinkhorn and KoLeo it is the loss of "DINOv2: Learning Robust Visual Features without Supervision".

Departures: CLS and patches always share the whole head. KoLeo is taken over the whole batch, and not within
each GPU's part of it, so that the number of processes does not change the loss. Neighbours are thus nearer.
"""

from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import nn
from torch.nn import functional

from fewsight.core.timeline import Clock
from fewsight.data.transforms.views import Probability, ViewsConfig
from fewsight.methods.base import Batch, Losses, Scalars, Setup
from fewsight.methods.dino import Dino, DinoConfig, SelfDistillation, TeacherTargets
from fewsight.methods.joint import encode
from fewsight.methods.masks import at_true, block_mask
from fewsight.nn.backbone import BackboneConfig, Encoded
from fewsight.nn.flops import head_macs
from fewsight.nn.global_batch import gathered

_DRAWS_FOR_MEAN = 400


class IbotConfig(DinoConfig):
    """The table ``ibot`` of a recipe."""

    prototypes: int = Field(8192, ge=2)
    mask_probability: float = Field(0.5, gt=0, le=1)
    """The share of global views that are masked at all."""
    mask_ratio: tuple[Probability, Probability] = (0.1, 0.5)
    patch_temperature: PositiveFloat = 0.07
    patch_weight: float = Field(1.0, ge=0)
    centre_on: Literal["all", "masked"] = "all"
    """What the patch centre averages: all patches in iBOT; the masked, at far less cost, in DINOv2."""
    koleo: float = Field(0.0, ge=0)

    @property
    def centres_on_all_patches(self) -> bool:
        """Whether the teacher's head has to see every patch, and not only the masked."""
        return (self.balance, self.centre_on) == ("centring", "all")


def patch_loss(
    student: torch.Tensor, targets: torch.Tensor, masks: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Return the mean, over views and images, of the mean cross-entropy of their masked patches.

    ``student`` logits and ``targets`` are [M, K], for the M true places of ``masks`` [V, B, N]. An image
    without any counts as 0.
    """
    weights = at_true(masks / masks.sum(dim=-1, keepdim=True).clamp(min=1), masks, len(student))
    cross_entropy = -(targets * (student / temperature).log_softmax(dim=-1)).sum(dim=-1)
    return (weights * cross_entropy).sum() / masks[..., 0].numel()


def koleo_loss(features: torch.Tensor) -> torch.Tensor:
    """Return −mean log of the distance from each unit vector of ``features`` [B, D] to its nearest other."""
    with torch.autocast(features.device.type, enabled=False):
        unit = functional.normalize(features.float(), dim=1)
        nearest = (unit @ unit.T).detach().fill_diagonal_(-2).argmax(dim=1)
        return -((unit - unit.index_select(0, nearest)).norm(dim=1) + 1e-8).log().mean()


class Ibot(Dino[IbotConfig]):
    """Adds to DINO the prediction of the teacher's output at masked patches."""

    name = "ibot"
    version = 1
    is_built_in = True
    config_type = IbotConfig
    needs_vit = "it replaces patch tokens, and a convolution would see the pixels around them"

    def __init__(self, config: IbotConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.mask_token = nn.Parameter(torch.zeros(self.student.width))
        self.patch_targets = TeacherTargets(config, config.prototypes)

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return super().small_data_settings(images, steps) | {"ibot.patch_temperature": 0.03}

    @classmethod
    def refusal(cls, config: IbotConfig, backbone: BackboneConfig, views: ViewsConfig) -> str | None:
        if backbone.grid < 2:
            return "it needs at least 2×2 patches; lower backbone.patch"
        return super().refusal(config, backbone, views)

    def couples_batch(self) -> str | None:
        return "KoLeo" if self.config.koleo else super().couples_batch()

    def reads_tokens(self) -> bool:
        return True

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        grid = self.student.config.grid
        ratios = self.config.mask_ratio
        masks = np.zeros((count, 2, grid**2), dtype=bool)
        masked = rng.random((count, 2)) < self.config.mask_probability
        # The patch loss, and batch norm in its head, need something to work on in every batch.
        masked[0] |= masked.sum() < 2
        for image, view in np.argwhere(masked):
            masks[image, view] = block_mask(rng, grid, rng.uniform(min(ratios), max(ratios)))
        return {"masks": masks}

    def encode_student(self, batch: Batch) -> list[Encoded]:
        masks = batch.drawn["masks"].transpose(0, 1)
        pooled, tokens = self.student(
            torch.cat(batch.views[:2]), replace=(masks.flatten(0, 1), self.mask_token)
        )
        masked = Encoded(pooled.unflatten(0, (2, -1)), tokens.unflatten(0, (2, -1)))
        return [masked, *encode(self.student, batch.views[2:], self.regulariser is not None)]

    def extra_losses(self, student: Encoded, teacher: Encoded | None, batch: Batch, clock: Clock) -> Losses:
        assert teacher is not None
        config = self.config
        heads = cast(SelfDistillation, self.criterion)
        masks = batch.drawn["masks"].transpose(0, 1)
        temperature = clock.ramp(
            config.teacher_temperature_start, config.patch_temperature, config.teacher_temperature_warmup
        )
        masked = partial(at_true, mask=masks, count=int(batch.true_counts["masks"].sum()))
        if config.centres_on_all_patches:
            targets = masked(self.patch_targets(heads.teacher_head(teacher.tokens), temperature))
        else:
            targets = self.patch_targets(heads.teacher_head(masked(teacher.tokens)), temperature)
        logits = heads.head(masked(student.tokens))
        losses = {
            "patches": config.patch_weight * patch_loss(logits, targets, masks, config.student_temperature)
        }
        if config.koleo:
            first, second = gathered(student.pooled[:2].float(), dim=1)
            losses["koleo"] = config.koleo * (koleo_loss(first) + koleo_loss(second))
        return losses

    def after_step(self, clock: Clock) -> Scalars:
        patches = {f"patch_{name}": value for name, value in self.patch_targets.after_step().items()}
        return super().after_step(clock) | patches

    def macs(self) -> float:
        masks = self.draw(_DRAWS_FOR_MEAN, np.random.default_rng(0))["masks"]
        masked = masks.sum() / _DRAWS_FOR_MEAN
        shown_to_teacher = masks[0].size if self.config.centres_on_all_patches else masked
        head = head_macs(cast(SelfDistillation, self.criterion).head)
        return super().macs() + (3 * masked + shown_to_teacher) * head
