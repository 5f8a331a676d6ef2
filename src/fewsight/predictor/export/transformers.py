"""Writes an encoder as a folder that transformers' ``AutoModel`` loads."""

from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.torch import save

from fewsight.core.outputs import write_bytes, write_json
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.vit_keys import Weights, to_transformers
from fewsight.predictor.export.snippet import Loading, folded_statistics
from fewsight.predictor.export.timm import pretrained_cfg, torch_ending

_IMPORTS = "import torch\nimport transformers\nfrom safetensors.torch import load_file"


def refusal(config: BackboneConfig) -> str | None:
    """Return why transformers has no model with this backbone, or ``None`` if it has one."""
    if config.kind == "conv":
        return "transformers has no plain convolutional net"
    if config.kind == "vit" and not config.cls_token:
        return "transformers' ViTs all have a class token, and this one has none"
    if config.kind == "vit" and config.registers and not config.layer_scale:
        return "transformers has register tokens only together with LayerScale"
    return None


def export_transformers(encoder: NetworkEncoder, folder: Path) -> Loading:
    """Write the files, and return the code that loads and runs them."""
    config = encoder.backbone.config
    output = "model(pixel_values=torch.from_numpy(batch))"
    if config.kind == "timm":
        described, weights = _wrapped_timm(encoder)
        output += ".pooler_output"
    else:
        described, weights = _vit(encoder)
        tokens = f"{1 + config.registers}:].mean(dim=1)" if config.pool == "mean" else "0]"
        output += f".last_hidden_state[:, {tokens}"
        write_json(folder / "preprocessor_config.json", _processor(encoder))
    tensors = {key: value.contiguous() for key, value in weights.items()}
    write_bytes(folder / "model.safetensors", save(tensors, {"format": "pt"}))
    write_json(folder / "config.json", described)
    # ViTModel would otherwise add a pooling layer with random weights.
    options = ", add_pooling_layer=False" if described["model_type"] == "vit" else ""
    whitening, running = torch_ending(encoder, folder, output)
    loading = f"model = transformers.AutoModel.from_pretrained(folder{options}).eval(){whitening}"
    return Loading("transformers", _IMPORTS, loading, running)


def _vit(encoder: NetworkEncoder) -> tuple[dict[str, Any], Weights]:
    config = encoder.backbone.config
    described: dict[str, Any] = {
        "image_size": config.size,
        "patch_size": config.patch,
        "num_channels": encoder.backbone.bands,
        "hidden_size": config.width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "layer_norm_eps": config.norm_eps,
    }
    if config.registers:
        described |= {"model_type": "dinov2_with_registers", "num_register_tokens": config.registers}
    elif config.layer_scale:
        described["model_type"] = "dinov2"
    else:
        described |= {"model_type": "vit", "intermediate_size": 4 * config.width}
    return described, to_transformers(encoder.backbone.state_dict(), config)


def _wrapped_timm(encoder: NetworkEncoder) -> tuple[dict[str, Any], Weights]:
    name, arguments, weights = encoder.backbone.timm_model()
    described = {
        "model_type": "timm_wrapper",
        "architecture": name,
        "num_classes": 0,
        "model_args": {key: value for key, value in arguments.items() if key != "num_classes"},
        "pretrained_cfg": pretrained_cfg(encoder),
    }
    return described, dict(weights)


def _processor(encoder: NetworkEncoder) -> dict[str, Any]:
    """Return our preprocessing as transformers describes it."""
    preprocessing = encoder.preprocessing
    crop = preprocessing.crop
    height, width = preprocessing.size
    mean, std = folded_statistics(encoder)
    described = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": height, "width": width},
        "resample": Image.Resampling["BICUBIC" if crop is None else crop.interpolation.upper()].value,
        "image_mean": mean,
        "image_std": std,
    }
    if preprocessing.fit == "stretch":
        return described
    resized = height if crop is None else crop.resized
    if isinstance(resized, int):
        size = {"shortest_edge": resized}
    else:
        size = {"height": resized[0], "width": resized[1]}
    cropping = {"image_processor_type": "BitImageProcessor", "size": size, "crop_size": described["size"]}
    return described | cropping
