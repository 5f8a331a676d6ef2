"""An encoder of ours as files that timm loads, with code that needs nothing of ours."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from fewsight.core.errors import FewsightError
from fewsight.core.files import write_bytes, write_json, write_text
from fewsight.data.resizing import resize
from fewsight.data.views_input import standardise, unit_images
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.patches import block_ids, causal_mask

TOLERANCE = 1e-4

_SNIPPET = '''\
import json
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

folder = {folder}
config = json.loads((folder / "config.json").read_text())
model = getattr(timm.models, config["class"])(**config["model_args"]).eval()
model.load_state_dict(load_file(folder / "model.safetensors"))


def preprocess(image):
    """A PIL picture, or a uint8, uint16 or float array [height, width, bands], as the model's input."""
    size, low, high, mean, std = (config["input"][key] for key in ("size", "low", "high", "mean", "std"))
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if image.mode not in ("I;16", "I;16B", "F"):
            image = image.convert("RGB" if len(mean) == 3 else "L")
    pixels = np.atleast_3d(image)
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32) / (65535 if pixels.dtype.kind in "iu" else 1)
    planes = [Image.fromarray(band).resize((size, size), Image.BICUBIC) for band in pixels.transpose(2, 0, 1)]
    values = np.dstack(planes) / (255 if pixels.dtype == np.uint8 else 1)
    unit = ((values - low) / np.subtract(high, low)).clip(0, 1)
    return torch.from_numpy(np.nan_to_num((unit - mean) / std)).permute(2, 0, 1).float()


@torch.no_grad()
def embed(images):
    """Features [images, width]."""
    return model(torch.stack([preprocess(image) for image in images]){mask})
'''
_MASK = ', attn_mask=torch.tensor(config["attention_mask"], dtype=torch.float32).log()'


def export_timm(encoder: NetworkEncoder, folder: Path) -> tuple[str, float]:
    """Write the files, and return the loading snippet and how far its features are from ours."""
    backbone, config = encoder.backbone, encoder.backbone.config
    kind, arguments, weights = backbone.timm_model()
    described: dict[str, Any] = {
        "class": kind,
        "model_args": arguments,
        "input": {"size": config.size, **encoder.scaling.model_dump()},
    }
    if config.kind == "vit" and config.causal_block:
        mask = causal_mask(block_ids(config.grid, config.grid, config.causal_block))
        described["attention_mask"] = mask.int().tolist()
    elif config.kind == "vit":
        described |= _for_create_model(encoder)
    write_bytes(
        folder / "model.safetensors", save({name: tensor.contiguous() for name, tensor in weights.items()})
    )
    write_json(folder / "config.json", described)
    mask_argument = _MASK if "attention_mask" in described else ""
    snippet = _SNIPPET.format(folder=f"Path({str(folder.resolve())!a})", mask=mask_argument)
    difference = _largest_difference(encoder, snippet)
    if not difference <= TOLERANCE:
        raise FewsightError(
            f"The model in {folder} gives features up to {difference:.2g} from ours with this version "
            "of timm, so do not use it. Upgrade timm and fewsight, and export again."
        )
    write_text(folder / "load.py", _SNIPPET.format(folder="Path(__file__).parent", mask=mask_argument))
    return snippet, difference


def _for_create_model(encoder: NetworkEncoder) -> dict[str, Any]:
    """What ``timm.create_model("local-dir:...")`` reads. ``model_args`` overrides every size of the base."""
    size, scaling = encoder.backbone.config.size, encoder.scaling
    span = np.subtract(scaling.high, scaling.low)
    preprocessing = {
        "input_size": [scaling.bands, size, size],
        "mean": (scaling.low + span * scaling.mean).tolist(),
        "std": (span * scaling.std).tolist(),
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "num_classes": 0,
    }
    return {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "pretrained_cfg": preprocessing}


@torch.no_grad()
def _largest_difference(encoder: NetworkEncoder, snippet: str) -> float:
    """Runs the very code that the user is given, on made-up images in the encoder's range of values."""
    scaling, size = encoder.scaling, encoder.backbone.config.size
    images = np.random.default_rng(0).uniform(
        scaling.low, scaling.high, (3, size + 5, size + 9, scaling.bands)
    )
    images = (images * 255).astype(np.uint8) if scaling.is_identity else images.astype(np.float32)
    resized = np.stack([resize(image, size) for image in images])
    ours = encoder.backbone.pooled(standardise(unit_images(resized, scaling, encoder.device), scaling))
    namespace: dict[str, Any] = {}
    with torch.random.fork_rng(devices=[]):
        exec(snippet, namespace)
    return float((namespace["embed"](images) - ours).abs().max())
