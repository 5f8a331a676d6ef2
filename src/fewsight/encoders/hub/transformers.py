"""Models of transformers, with their own image processors."""

import inspect
import math
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load
from torch import Tensor, nn

from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.core.messages import notify
from fewsight.data.io.cache import make_root, writing_cache
from fewsight.encoders.base import Pooling
from fewsight.encoders.hub.frozen import FrozenNet, HiddenStates
from fewsight.encoders.hub.source import ModelSource, unfitting_weights
from fewsight.encoders.preprocessing import CLIP, HALVES, IMAGENET, Crop, LibraryProcessor

_PROCESSOR_SETTINGS = (
    "do_resize",
    "size",
    "resample",
    "do_center_crop",
    "crop_size",
    "crop_pct",
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "max_num_patches",
)
_INTERPOLATIONS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
# These only resize, crop and standardise, in that order.
_PLAIN_PROCESSORS = ("ViTImageProcessor", "BitImageProcessor", "CLIPImageProcessor", "DeiTImageProcessor")


@dataclass(frozen=True)
class ModelFamily:
    """How the models of one ``model_type`` are built and read."""

    model_class: str = "AutoModel"
    pooling: Pooling = "head"
    leading_tokens: int = 0
    """Tokens before the registers and patches; the first is the class token."""
    options: dict[str, Any] = field(default_factory=dict)
    usual_statistics: dict[str, Any] = field(default_factory=IMAGENET.copy)


# A classifier's checkpoint has no weights for the pooler that these classes would otherwise add.
_NO_POOLER = {"add_pooling_layer": False}
_DINO = ModelFamily(pooling="cls", leading_tokens=1)
_SIGLIP = ModelFamily("SiglipVisionModel", usual_statistics=HALVES)
_SIGLIP2 = ModelFamily("Siglip2VisionModel", usual_statistics=HALVES)
_CLIP_TOWER = ModelFamily("CLIPVisionModel", leading_tokens=1, usual_statistics=CLIP)
_POOLED_MAPS = (
    "bit",
    "convnext",
    "convnextv2",
    "efficientnet",
    "mobilenet_v1",
    "mobilenet_v2",
    "regnet",
    "resnet",
    "swin",
    "swinv2",
)
FAMILIES: dict[str, ModelFamily] = {
    "vit": ModelFamily(pooling="cls", leading_tokens=1, options=_NO_POOLER, usual_statistics=HALVES),
    "deit": ModelFamily(pooling="cls", leading_tokens=2, options=_NO_POOLER),
    "vit_mae": ModelFamily(pooling="cls", leading_tokens=1, options={"mask_ratio": 0.0}),
    "dinov2": _DINO,
    "dinov2_with_registers": _DINO,
    "dinov3_vit": _DINO,
    "dinov3_convnext": ModelFamily(leading_tokens=1),
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "siglip2": _SIGLIP2,
    "siglip2_vision_model": _SIGLIP2,
    "clip": _CLIP_TOWER,
    "clip_vision_model": _CLIP_TOWER,
    **dict.fromkeys(_POOLED_MAPS, ModelFamily()),
}


class FrozenTransformersNet(FrozenNet):
    """Reads the patches, class token and pooled output of any model in ``FAMILIES``."""

    def __init__(self, model: nn.Module, family: ModelFamily, described: dict[str, Any]) -> None:
        super().__init__(model, family.pooling, 3, described)
        self._has_cls = family.leading_tokens > 0
        self._prefix = family.leading_tokens + getattr(self.model.config, "num_register_tokens", 0)
        arguments = inspect.signature(model.forward).parameters
        self._interpolates = "interpolate_pos_encoding" in arguments
        self._takes_patches = "spatial_shapes" in arguments

    def hidden_states(self, pixel_values: Tensor, **others: Any) -> HiddenStates:
        config = self.model.config
        height, width = pixel_values.shape[-2:]
        if self._takes_patches and not others:
            return self.hidden_states(**_as_patches(pixel_values, config.patch_size))
        if self._interpolates and (height, width) != (config.image_size, config.image_size):
            others["interpolate_pos_encoding"] = True
        if config.model_type == "vit_mae":
            # Even with nothing masked, MAE sorts its patches by this noise; rising noise keeps their order.
            count = (height // config.patch_size) * (width // config.patch_size)
            others["noise"] = torch.arange(count, device=pixel_values.device).expand(len(pixel_values), -1)
        output = self.model(pixel_values=pixel_values, **others)
        states = output.last_hidden_state
        patches = states.flatten(2).mT if states.ndim == 4 else states[:, self._prefix :]
        if "pixel_attention_mask" in others:
            # Padding takes the mean of the real patches, which leaves their mean as it is.
            is_real = others["pixel_attention_mask"].bool()[..., None]
            mean = (patches * is_real).sum(1, keepdim=True) / is_real.sum(1, keepdim=True)
            patches = torch.where(is_real, patches, mean)
        head = getattr(output, "pooler_output", None)
        return HiddenStates(
            patches, states[:, 0] if self._has_cls else None, None if head is None else head.flatten(1)
        )


def _as_patches(images: Tensor, patch: int) -> dict[str, Tensor]:
    """Return images [B, C, H, W] as the sequences of patches that SigLIP 2's NaFlex takes."""
    grid = images.unfold(2, patch, patch).unfold(3, patch, patch)
    patches = grid.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": patches.new_ones(patches.shape[:2], dtype=torch.int32),
        "spatial_shapes": torch.tensor([grid.shape[2:4]] * len(images), device=images.device),
    }


def load_transformers(source: ModelSource) -> FrozenNet:
    """Return the model, or its vision tower, from weights in any layout that transformers reads."""
    family = _family(source)
    with _quiet():
        model, report = getattr(transformers, family.model_class).from_pretrained(
            source.location,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **family.options,
        )
    unloaded = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    # The mask token stands in for hidden patches in training, and nothing is hidden here.
    needed = sorted(key for key in unloaded if not key.endswith("mask_token"))
    if needed:
        raise unfitting_weights(source.name, needed, len(model.state_dict()))
    channels = getattr(model.config, "num_channels", 3)
    if channels != 3:
        raise FewsightError(
            f"The encoder '{source.name}' takes {channels} bands. Name one for colour images."
        )
    return FrozenTransformersNet(model, family, source.config)


def checkpoint_tensors(net: FrozenNet) -> dict[str, Tensor]:
    """Return a loaded model's weights under the names of published checkpoints.

    In memory their names differ between versions of transformers, and only saving maps them back.
    """
    # A loaded model is saved under whatever names its files had, and a new one under the published names.
    with seeded(0, "pretrained"):
        new = type(net.model)(net.model.config)
    new.load_state_dict(net.model.state_dict(), strict=False)
    with _quiet(), writing_cache(), tempfile.TemporaryDirectory(dir=make_root()) as folder:
        new.save_pretrained(folder)
        return load((Path(folder) / "model.safetensors").read_bytes())


def load_processor(source: ModelSource) -> LibraryProcessor:
    """Return the model's own preprocessing, with its size and statistics as measured on plain pictures."""
    with _quiet():
        processor = _processor(source)
    apply = partial(processor, return_tensors="pt")
    settings = {key: value for key, value in processor.to_dict().items() if key in _PROCESSOR_SETTINGS}
    black, white = apply([Image.new("RGB", (32, 32), colour) for colour in ("black", "white")])[
        "pixel_values"
    ]
    gives_images = black.ndim == 3
    if gives_images:
        size = (black.shape[1], black.shape[2])
        black, white = (values[:, size[0] // 2, size[1] // 2] for values in (black, white))
    else:
        side = math.isqrt(processor.max_num_patches) * processor.patch_size
        size = (side, side)
        black, white = black[0, :3], white[0, :3]
    std = 1 / (white - black).double()
    is_plain = type(processor).__name__ in _PLAIN_PROCESSORS
    return LibraryProcessor(
        apply=apply,
        size=size,
        mean=tuple((-black * std).round(decimals=6).tolist()),
        std=tuple(std.round(decimals=6).tolist()),
        settings=(tuple(processor.image_mean), tuple(processor.image_std), settings),
        crop=_crop_of(settings, size) if is_plain else None,
        gives_images=gives_images,
    )


def _crop_of(settings: dict[str, Any], size: tuple[int, int]) -> Crop | None:
    resized = settings.get("size", {})
    interpolation = _INTERPOLATIONS.get(settings.get("resample", Image.Resampling.BILINEAR))
    if not settings.get("do_resize") or interpolation is None or min(resized.values()) < max(size):
        return None
    common = {"interpolation": interpolation, "library": "transformers"}
    if resized.keys() == {"height", "width"}:
        return Crop.model_validate({"resized": (resized["height"], resized["width"]), **common})
    if resized.keys() == {"shortest_edge"} and settings.get("do_center_crop"):
        return Crop.model_validate({"resized": resized["shortest_edge"], **common})
    return None


def _family(source: ModelSource) -> ModelFamily:
    kind = source.config["model_type"]
    if "auto_map" in source.config and kind not in FAMILIES:
        raise FewsightError(
            f"The encoder '{source.name}' needs code from its own repository, and fewsight runs no remote "
            "code. Compute its features yourself and give them as an .npz."
        )
    if kind not in FAMILIES:
        raise FewsightError(
            f"The encoder '{source.name}' is a '{kind}' model, which fewsight does not load. It loads any "
            "timm model, and from transformers: "
            f"{', '.join(name for name in FAMILIES if '_vision_' not in name)}."
        )
    return FAMILIES[kind]


def _processor(source: ModelSource) -> Any:
    statistics = _family(source).usual_statistics
    folder = Path(source.location)
    if not folder.is_dir() or any(folder.glob("*processor_config.json")):
        return transformers.AutoImageProcessor.from_pretrained(source.location, trust_remote_code=False)
    described = source.config.get("vision_config", source.config)
    side = described.get("image_size", 224)
    notify(
        f"The encoder '{source.name}' has no preprocessor_config.json, so images are stretched whole and "
        f"normalised with its family's usual mean {statistics['mean']} and standard deviation "
        f"{statistics['std']}.",
        kind="an encoder's preprocessing was assumed",
    )
    return transformers.ViTImageProcessor(
        size={"height": side, "width": side}, image_mean=statistics["mean"], image_std=statistics["std"]
    )


_verbosity_lock = threading.RLock()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the table of unused weights: heads, decoders and text towers are left out on purpose."""
    logging = transformers.utils.logging
    # Threads that overlapped would restore each other's silence.
    with _verbosity_lock:
        verbosity = logging.get_verbosity()
        had_bars = logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
