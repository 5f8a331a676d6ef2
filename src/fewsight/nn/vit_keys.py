"""Renames the weights of transformers' ViT, MAE and DINOv2 checkpoints to our names, and back."""

from collections.abc import Iterator, Mapping

import torch
from torch.nn import functional

from fewsight.nn.backbone import BackboneConfig

Weights = dict[str, torch.Tensor]
_POSITIONS = "embeddings.position_embeddings"
_VIT_BLOCK = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def _pairs(config: BackboneConfig) -> Iterator[tuple[str, list[str]]]:
    """Yield each of our keys, with those of theirs that it joins. LayerScale marks DINOv2's naming."""
    yield "cls_token", ["embeddings.cls_token"]
    yield "pos_embed", [_POSITIONS]
    if config.registers:
        yield "reg_token", ["embeddings.register_tokens"]
    for leaf in ("weight", "bias"):
        yield f"patch_embed.proj.{leaf}", [f"embeddings.patch_embeddings.projection.{leaf}"]
        yield f"norm.{leaf}", [f"layernorm.{leaf}"]
    for index in range(config.depth):
        ours = f"blocks.{index}"
        theirs = f"encoder.layer.{index}"
        for leaf in ("weight", "bias"):
            parts = [f"{theirs}.attention.attention.{part}.{leaf}" for part in ("query", "key", "value")]
            yield f"{ours}.attn.qkv.{leaf}", parts
            yield f"{ours}.attn.proj.{leaf}", [f"{theirs}.attention.output.dense.{leaf}"]
            for name, in_vit in _VIT_BLOCK.items():
                yield f"{ours}.{name}.{leaf}", [f"{theirs}.{name if config.layer_scale else in_vit}.{leaf}"]
        if config.layer_scale:
            for number in (1, 2):
                yield f"{ours}.ls{number}.gamma", [f"{theirs}.layer_scale{number}.lambda1"]


def from_transformers(weights: Mapping[str, torch.Tensor], config: BackboneConfig) -> Weights:
    """Return the encoder's weights under our names. Any that are missing stay so, for loading to report."""
    prefix = next((key.removesuffix(_POSITIONS) for key in weights if key.endswith(_POSITIONS)), "")
    ours = {
        key: torch.cat([weights[prefix + part] for part in parts]).float()
        for key, parts in _pairs(config)
        if all(prefix + part in weights for part in parts)
    }
    if "pos_embed" in ours:
        # Their registers get no position.
        cls, patches = ours["pos_embed"].tensor_split([1], dim=1)
        ours["pos_embed"] = torch.cat([functional.pad(cls, (0, 0, 0, config.registers)), patches], dim=1)
    return ours


def to_transformers(weights: Mapping[str, torch.Tensor], config: BackboneConfig) -> Weights:
    """Return our weights under transformers' names."""
    ours = dict(weights)
    cls, registers, patches = ours["pos_embed"].tensor_split([1, 1 + config.registers], dim=1)
    ours["pos_embed"] = torch.cat([cls, patches], dim=1)
    if config.registers:
        ours["reg_token"] = ours["reg_token"] + registers
    theirs = {
        part: piece.clone()
        for key, parts in _pairs(config)
        for part, piece in zip(parts, ours[key].chunk(len(parts)), strict=True)
    }
    if config.layer_scale:
        theirs["embeddings.mask_token"] = torch.zeros(1, config.width)
    return theirs


def resized_positions(positions: torch.Tensor, prefix: int, grid: int, antialias: bool) -> torch.Tensor:
    """Return positions [1, prefix + grid², D], resampled as transformers does for another input size."""
    leading, patches = positions.tensor_split([prefix], dim=1)
    side = round(patches.shape[1] ** 0.5)
    square = patches.mT.unflatten(2, (side, side))
    resized = functional.interpolate(square, size=grid, mode="bicubic", antialias=antialias)
    return torch.cat([leading, resized.flatten(2).mT], dim=1)
