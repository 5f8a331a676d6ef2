"""transformers models, with their own image processors."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.encoders.hub.parts import Backbone, Hidden, Parts, Preprocessing, positions
from fewsight.encoders.hub.source import Source, unfitting_weights
from fewsight.encoders.network import IMAGENET
from fewsight.encoders.pooling_suffix import Pooling

_IMAGENET = IMAGENET["mean"], IMAGENET["std"]
_HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_PROCESSOR_SETTINGS = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct"),
    *("do_rescale", "rescale_factor", "do_normalize", "max_num_patches"),
)


@dataclass(frozen=True)
class Family:
    model_class: str = "AutoModel"
    pooling: Pooling = "head"
    leading_tokens: int = 0
    """Tokens before the registers and patches; the first is the class token."""
    options: dict[str, Any] = field(default_factory=dict)
    usual_statistics: tuple[tuple[float, ...], tuple[float, ...]] = _IMAGENET


# A classifier's checkpoint has no weights for the pooler that these classes would otherwise add.
_NO_POOLER = {"add_pooling_layer": False}
_DINO = Family(pooling="cls", leading_tokens=1)
_SIGLIP = Family("SiglipVisionModel", usual_statistics=_HALVES)
_SIGLIP2 = Family("Siglip2VisionModel", usual_statistics=_HALVES)
_CLIP_TOWER = Family("CLIPVisionModel", leading_tokens=1, usual_statistics=_CLIP)
_POOLED_MAPS = (
    *("bit", "convnext", "convnextv2", "efficientnet", "mobilenet_v1", "mobilenet_v2", "regnet", "resnet"),
    *("swin", "swinv2"),
)
FAMILIES: dict[str, Family] = {
    "vit": Family(pooling="cls", leading_tokens=1, options=_NO_POOLER, usual_statistics=_HALVES),
    "deit": Family(pooling="cls", leading_tokens=2, options=_NO_POOLER),
    "vit_mae": Family(pooling="cls", leading_tokens=1, options={"mask_ratio": 0.0}),
    "dinov2": _DINO,
    "dinov2_with_registers": _DINO,
    "dinov3_vit": _DINO,
    "dinov3_convnext": Family(leading_tokens=1),
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "siglip2": _SIGLIP2,
    "siglip2_vision_model": _SIGLIP2,
    "clip": _CLIP_TOWER,
    "clip_vision_model": _CLIP_TOWER,
    **dict.fromkeys(_POOLED_MAPS, Family()),
}


class TransformersBackbone(Backbone):
    def __init__(self, model: nn.Module, family: Family) -> None:
        super().__init__(model)
        self.has_cls = family.leading_tokens > 0
        self.prefix = family.leading_tokens + getattr(self.model.config, "num_register_tokens", 0)
        self.interpolates = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters

    def forward(self, pixel_values: Tensor, **extra: Any) -> Hidden:
        config = self.model.config
        if self.interpolates and pixel_values.shape[-2:] != (config.image_size, config.image_size):
            extra["interpolate_pos_encoding"] = True
        if config.model_type == "vit_mae":
            # Even with nothing masked, MAE sorts its patches by this noise; rising noise keeps their order.
            patches = (pixel_values.shape[-2] // config.patch_size) * (
                pixel_values.shape[-1] // config.patch_size
            )
            extra["noise"] = torch.arange(patches, device=pixel_values.device).expand(len(pixel_values), -1)
        output = self.model(pixel_values=pixel_values, **extra)
        states, head = output.last_hidden_state, getattr(output, "pooler_output", None)
        patch_tokens = positions(states) if states.ndim == 4 else states[:, self.prefix :]
        if (real := extra.get("pixel_attention_mask")) is not None:
            # Padding takes the mean of the real patches, which leaves their mean as it is.
            real = real.bool()[..., None]
            mean = (patch_tokens * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)
            patch_tokens = torch.where(real, patch_tokens, mean)
        return Hidden(
            patch_tokens, states[:, 0] if self.has_cls else None, None if head is None else head.flatten(1)
        )


def load_transformers(source: Source) -> Parts:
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
        unloaded = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
        # The mask token stands in for hidden patches in training, and nothing is hidden here.
        if unloaded := [key for key in unloaded if not key.endswith("mask_token")]:
            raise unfitting_weights(source.name, unloaded, len(model.state_dict()))
        if (bands := getattr(model.config, "num_channels", 3)) != 3:
            raise FewsightError(
                f"The encoder '{source.name}' takes {bands} bands. Name one for colour images."
            )
    return Parts(preprocessing_of(source, model.config), TransformersBackbone(model, family), family.pooling)


def preprocessing_of(source: Source, config: Any) -> Preprocessing:
    with _quiet():
        processor = _processor(source, _family(source), config)
    return Preprocessing(
        partial(processor, return_tensors="pt"),
        tuple(processor.image_mean),
        tuple(processor.image_std),
        {key: value for key, value in processor.to_dict().items() if key in _PROCESSOR_SETTINGS},
    )


def _family(source: Source) -> Family:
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


def _processor(source: Source, family: Family, config: Any) -> Any:
    folder = Path(source.location)
    if not folder.is_dir() or any(folder.glob("*processor_config.json")):
        return transformers.AutoImageProcessor.from_pretrained(source.location, trust_remote_code=False)
    side, (mean, std) = getattr(config, "image_size", 224), family.usual_statistics
    notify(
        f"The encoder '{source.name}' has no preprocessor_config.json, so images are stretched to {side} "
        f"pixels and normalised with its family's usual mean {mean} and standard deviation {std}.",
        kind="an encoder's preprocessing was assumed",
    )
    return transformers.ViTImageProcessor(
        size={"height": side, "width": side}, image_mean=mean, image_std=std
    )


_verbosity_lock = threading.RLock()


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the table of unused weights: heads, decoders and text towers are left out on purpose."""
    logging = transformers.utils.logging
    # Threads that overlapped would restore each other's silence.
    with _verbosity_lock:
        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
