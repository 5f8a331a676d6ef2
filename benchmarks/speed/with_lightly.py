"""The peer for training: a recipe's model, views and batch, as one would write them with lightly and timm."""

import copy
import os
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import timm
import torch
from lightly.data import LightlyDataset
from lightly.loss import DINOLoss, IBOTPatchLoss, NTXentLoss
from lightly.models import utils
from lightly.models.modules import (
    DINOProjectionHead,
    MaskedVisionTransformerDecoderTIMM,
    MaskedVisionTransformerTIMM,
    SimCLRProjectionHead,
)
from lightly.transforms import DINOTransform, MAETransform
from timm.models import EfficientNet, VisionTransformer
from torch import nn
from torch.nn import functional

from fewsight.nn.build import build_backbone
from fewsight.training.recipe import Recipe


def _backbone(recipe: Recipe, drop_path: float = 0.0) -> nn.Module:
    with torch.device("meta"):
        _, arguments, _ = build_backbone(recipe.backbone, 3, 0).timm_model()
    if recipe.backbone.kind == "conv":
        # This class holds the same stack without the layers that an export adds after pooling.
        stack = {key: arguments[key] for key in ("block_args", "stem_size", "in_chans", "num_classes")}
        return EfficientNet(**stack, num_features=0).to(memory_format=torch.channels_last)
    has_two_sizes = bool(recipe.views.local_crops) and not recipe.views.upsample_local
    return VisionTransformer(**arguments, drop_path_rate=drop_path, dynamic_img_size=has_two_sizes)


class Simclr(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        config, self.backbone = recipe.method_config, _backbone(recipe)
        self.head = SimCLRProjectionHead(self.backbone.num_features, config.hidden[0], config.outputs)
        self.criterion = NTXentLoss(config.temperature)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        return self.criterion(*self.head(self.backbone(torch.cat(views))).float().chunk(2))


class Dino(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, config = recipe, recipe.method_config
        self.student, self.teacher = self.network(recipe.backbone.drop_path), self.network(0.0)
        self.teacher.load_state_dict(copy.deepcopy(self.student.state_dict()))
        utils.deactivate_requires_grad(self.teacher)
        self.criterion = DINOLoss(output_dim=config.prototypes)

    def network(self, drop_path: float) -> nn.Sequential:
        config, backbone = self.recipe.method_config, _backbone(self.recipe, drop_path)
        sizes = (backbone.num_features, config.hidden[0], config.bottleneck, config.prototypes)
        return nn.Sequential(backbone, DINOProjectionHead(*sizes, config.head_batch_norm))

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        full = torch.cat(views[:2])
        with torch.no_grad():
            targets = self.teacher(full).float().chunk(2)
        passes = [full, *([torch.cat(views[2:])] if views[2:] else [])]
        if views[2:] and self.recipe.views.upsample_local:
            passes = [torch.cat([full, functional.interpolate(passes[1], full.shape[-1], mode="bicubic")])]
        logits = self.student[1](torch.cat([self.student[0](images) for images in passes]))
        return self.criterion(targets, logits.float().chunk(len(views)), teacher_temp=0.04)


class Ibot(Dino):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.patch_criterion = IBOTPatchLoss(recipe.method_config.prototypes)

    def network(self, drop_path: float) -> nn.Sequential:
        backbone, head = super().network(drop_path)
        return nn.Sequential(MaskedVisionTransformerTIMM(backbone, None, "skip", True, "skip"), head)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        full, grid = torch.cat(views[:2]), self.recipe.backbone.grid
        blocks = utils.random_block_mask((len(full), grid, grid))
        mask = functional.pad(blocks.flatten(1), (1, 0))
        with torch.no_grad():
            tokens = self.teacher[0].encode(full)
            targets, patch_targets = (self.teacher[1](part).float() for part in (tokens[:, 0], tokens[mask]))
        backbone, head = self.student
        tokens = backbone.encode(full, mask=mask)
        logits = head(torch.cat([tokens[:, 0], backbone(torch.cat(views[2:]))])).float()
        loss = self.criterion(targets.chunk(2), logits.chunk(len(views)), teacher_temp=0.04)
        return loss + self.patch_criterion(patch_targets, head(tokens[mask]).float(), blocks)


class Mae(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, config, sizes = recipe, recipe.method_config, recipe.backbone
        self.backbone = MaskedVisionTransformerTIMM(_backbone(recipe))
        self.bridge = nn.Linear(sizes.width, config.decoder_width)
        self.decoder = MaskedVisionTransformerDecoderTIMM(
            sizes.grid**2, config.decoder_width, config.decoder_depth, config.decoder_heads
        )
        self.head = nn.Linear(config.decoder_width, 3 * sizes.patch**2)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        (images,), tokens = views, self.backbone.sequence_length
        keep, hidden = utils.random_token_mask((len(images), tokens), self.recipe.method_config.mask_ratio)
        known = self.bridge(self.backbone.encode(images, idx_keep=keep))
        full = utils.set_at_index(
            utils.repeat_token(self.decoder.mask_token, (len(images), tokens)), keep, known.float()
        )
        guesses = self.head(utils.get_at_index(self.decoder(full), hidden))
        truth = utils.get_at_index(utils.patchify(images, self.recipe.backbone.patch), hidden - 1)
        return functional.mse_loss(guesses.float(), utils.normalize_mean_var(truth))


def _transform(recipe: Recipe) -> object:
    views, size = recipe.views, recipe.views.global_size or recipe.backbone.size
    if recipe.method == "mae":
        return MAETransform(size, views.global_area[0])
    return DINOTransform(
        size,
        views.global_area,
        views.local_size,
        views.local_area,
        views.local_crops,
        cj_prob=views.jitter,
        cj_strength=1.0,
        cj_bright=views.brightness,
        cj_contrast=views.contrast,
        cj_sat=views.saturation,
        cj_hue=views.hue,
        random_gray_scale=views.grey,
        gaussian_blur=views.blur,
        solarization_prob=views.solarise[1],
    )


def train(
    recipe: Recipe,
    folder: Path,
    epochs: int,
    out: Path,
    precision: str,
    loader: list[int],
    fused_attention: bool = True,
) -> None:
    workers, threads = loader
    torch.set_num_threads(threads)
    timm.layers.set_fused_attn(fused_attention)
    model = {"simclr": Simclr, "dino": Dino, "ibot": Ibot, "mae": Mae}[recipe.method](recipe)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, recipe.optim.peak_lr, weight_decay=0.04, fused=True)
    images = LightlyDataset(str(folder), transform=_transform(recipe))
    batches = torch.utils.data.DataLoader(
        images,
        recipe.optim.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    for _ in range(epochs):
        for views, _, _ in batches:
            with torch.autocast("cpu", enabled=precision == "bf16"):
                loss = model(views)
            optimiser.zero_grad()
            loss.backward()
            if recipe.optim.clip:
                nn.utils.clip_grad_norm_(trained, recipe.optim.clip)
            optimiser.step()
            if isinstance(model, Dino):
                utils.update_momentum(model.student, model.teacher, 0.996)
    assert loss.isfinite()
    torch.save([model.state_dict(), optimiser.state_dict()], out)
