"""A pretrained model of transformers or timm as an encoder, at any size and for any number of bands.

Where a backbone of ours can hold the weights, it does: it is quicker, and can be trained, stored and
exported. Any other model runs in its library's code, as a ``FrozenNet``.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from fewsight.core.config import build_config
from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.core.messages import notify
from fewsight.data import splits_0_1
from fewsight.data.bands import check_bands
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import EACH_CHANNEL, Pooling, absolute_spec, split_pooling
from fewsight.encoders.hub.frozen import FrozenNet
from fewsight.encoders.hub.source import ModelSource, NotTrainableError, explained, find_source
from fewsight.encoders.network import NetworkEncoder, Published
from fewsight.encoders.preprocessing import LibraryProcessor, Preprocessing
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.build import build_backbone, empty_backbone
from fewsight.nn.flops import inference_flops
from fewsight.nn.vit_keys import Weights, from_transformers, resized_positions
from fewsight.nn.weights import load_strictly

_TRAINABLE_FAMILIES = ("dinov2", "dinov2_with_registers", "vit", "vit_mae")
# DINOv2 stores positions for 518 pixels, but its processor gives it 224.
_DINO_SIZE = 224
_COARSE_GRID = 8
_GRID_OF_LOCAL_CROPS = 7
_SHARES_OF_USUAL_SIZE = (1, 3 / 4, 1 / 2, 7 / 16, 3 / 8, 5 / 16, 1 / 4)
_CONVOLUTIONAL_SIZE_STEP = 16

Statistics = Mapping[str, tuple[float, ...]]
"""The ``mean`` and ``std`` of red, green and blue."""


@dataclass(frozen=True)
class HubModel:
    """Opening reads only the model's description. Its weights are fetched when an encoder is asked for."""

    spec: str
    source: ModelSource
    pooling: Pooling | None
    """As named by the spec's suffix."""
    config: BackboneConfig | None
    """Of the backbone of ours that holds it, at its usual size."""
    refusal: str = ""
    """Why there is no ``config``."""

    @classmethod
    def open(cls, spec: str) -> Self:
        """Find a name or folder, which may end in ``@cls``, ``@mean`` or ``@head`` for another pooling."""
        name, pooling = split_pooling(spec)
        source = find_source(name)
        with explained(name):
            try:
                return cls(spec, source, pooling, _backbone_config(source, pooling))
            except NotTrainableError as error:
                return cls(spec, source, pooling, None, str(error))

    def configs(self) -> list[BackboneConfig]:
        """Return its backbone at each size that is worth running, largest first."""
        config = self.config
        assert config is not None
        if config.kind == "timm":
            from fewsight.nn.timm_net import timm_arguments

            if "img_size" in timm_arguments(config.name, config.size, 3):
                return [config]
        step = config.patch if config.kind == "vit" else _CONVOLUTIONAL_SIZE_STEP
        sizes = [max(2, round(round(config.size * share) / step)) * step for share in _SHARES_OF_USUAL_SIZE]
        return [config.model_copy(update={"size": size}) for size in dict.fromkeys(sizes)]

    def can_be_trained_with(self, fit: Fit) -> bool:
        """Tell whether a backbone of ours holds it, and its preprocessing can be stored."""
        if self.config is None:
            return False
        return fit != "crop" or (self._processor.crop is not None and self._takes_its_processors_size)

    def encoder(
        self,
        scaling: PixelScaling,
        bands: Sequence[int] | None,
        device: torch.device,
        fit: Fit = "stretch",
        size: int | None = None,
    ) -> NetworkEncoder:
        """Return the encoder for images with ``scaling``, at ``size`` or else at its usual one."""
        check_bands(bands, scaling.bands)
        self.source.fetch_weights()
        chosen = None if bands is None else tuple(bands)
        if fit != "crop":
            backbone, preprocessing = self._stretching(scaling, chosen, size)
            preprocessing = replace(preprocessing, fit=fit)
        else:
            backbone, preprocessing = self._cropping(scaling, chosen, size)
        if size is not None and preprocessing.size[0] != size:
            raise FewsightError(
                f"{self.spec} takes images at one size only, {preprocessing.size[0]} pixels. Leave the size "
                "unset."
            )
        encoder = NetworkEncoder(self.spec, backbone, preprocessing, device, pretrained_sources=(self.spec,))
        pooling = backbone.pooling if isinstance(backbone, FrozenNet) else self._pooling_of_ours
        arguments = {
            "spec": absolute_spec(self.spec),
            "scaling": scaling.model_dump(mode="json"),
            "bands": chosen,
            "fit": fit,
        }
        sees_colours = chosen is not None or scaling.bands in (1, 3)
        if fit != "crop" or not sees_colours or preprocessing.size != self._processor.size:
            return encoder.as_published(Published(pooling, arguments))
        fingerprints = self._published_fingerprints(backbone, pooling, scaling, chosen)
        return encoder.as_published(Published(pooling, arguments, *fingerprints))

    def _stretching(
        self, scaling: PixelScaling, bands: tuple[int, ...] | None, size: int | None
    ) -> tuple[Backbone, Preprocessing]:
        if self.config is not None:
            size = size or self.config.size
            mix, scaling = self._band_mix(scaling, bands, self._statistics)
            return self._own_backbone(size, mix), Preprocessing((size, size), scaling)
        processor = self._processor
        statistics = {"mean": _for_each_colour(processor.mean), "std": _for_each_colour(processor.std)}
        mix, scaling = self._band_mix(scaling, bands, statistics)
        backbone = self._frozen_backbone()
        backbone.take_bands(mix)
        return backbone, Preprocessing(processor.size, scaling)

    def _cropping(
        self, scaling: PixelScaling, bands: tuple[int, ...] | None, size: int | None
    ) -> tuple[Backbone, Preprocessing]:
        processor = self._processor
        # A band that stands for several colours needs each colour's statistics, and release 0.1.0 (whose
        # scalings have no reading) filled no-data otherwise. Only the library's own code does both.
        repeats_a_band = bands is not None and len(set(bands)) < 3 and scaling.bands > 1
        if self.can_be_trained_with("crop") and not repeats_a_band and scaling.reading is not None:
            assert processor.crop is not None
            size = size or processor.size[0]
            mix, scaling = self._band_mix(scaling, bands, self._statistics)
            crop = processor.crop.scaled(size / processor.size[0])
            return self._own_backbone(size, mix), Preprocessing((size, size), scaling, "crop", crop=crop)
        if bands is None and scaling.bands not in (1, 3):
            self._notify_of_averaging(scaling.bands)
        preprocessing = Preprocessing(processor.size, scaling, "crop", bands, processor=processor)
        if self.config is not None and self._takes_its_processors_size:
            return self._own_backbone(processor.size[0], torch.eye(3)), preprocessing
        return self._frozen_backbone(), preprocessing

    @cached_property
    def _takes_its_processors_size(self) -> bool:
        """Tell whether the backbone of ours can take whatever the model's own preprocessing gives."""
        assert self.config is not None
        pictures = [Image.new("RGB", size) for size in ((40, 60), (90, 30))]
        shapes = {tuple(self._processor.apply([picture])["pixel_values"].shape[2:]) for picture in pictures}
        side = self._processor.size[0]
        return shapes == {(side, side)} and not (self.config.kind == "vit" and side % self.config.patch)

    @property
    def _pooling_of_ours(self) -> Pooling:
        return self.pooling or ("head" if self.source.is_timm else "cls")

    def _band_mix(
        self, scaling: PixelScaling, bands: Sequence[int] | None, statistics: Statistics
    ) -> tuple[torch.Tensor, PixelScaling]:
        """Return [3, bands], how much each colour takes from each band, and the scaling to go with it."""
        if scaling.bands == 1:
            update = {"low": scaling.low * 3, "high": scaling.high * 3, **statistics}
            return torch.eye(3), scaling.model_copy(update=update)
        if bands is None and scaling.bands != 3:
            self._notify_of_averaging(scaling.bands)
            return torch.full((3, scaling.bands), 1 / scaling.bands), scaling
        chosen = np.resize(bands or (0, 1, 2), 3)
        update = {}
        for name in ("mean", "std"):
            values = np.array(getattr(scaling, name))
            values[chosen] = statistics[name]
            update[name] = tuple(values.tolist())
        # The other bands start with zero weight, so the first features are the pretrained model's.
        return torch.eye(scaling.bands)[chosen], scaling.model_copy(update=update)

    def _notify_of_averaging(self, count: int) -> None:
        notify(
            f"{self.spec} knows three bands, so its first layer is spread evenly over all {count}. If three "
            f"of them are red, green and blue, name those with --bands. With {EACH_CHANNEL} after its name, "
            "it sees each band by itself.",
            kind="a three-band encoder was spread over more bands",
        )

    def _own_backbone(self, size: int, mix: torch.Tensor) -> Backbone:
        """Return the weights in a backbone of ours, whose first layer is widened by ``mix`` [3, bands]."""
        assert self.config is not None
        config = build_config(BackboneConfig, self.config.model_dump() | {"size": size})
        weights = self._weights_at(config)
        backbone = empty_backbone(config, mix.shape[1])
        first = next(name for name, weight in backbone.named_parameters() if weight.ndim == 4)
        if first in weights and weights[first].shape[1] == 3:
            weights[first] = torch.einsum("ochw,cb->obhw", weights[first], mix)
        load_strictly(backbone, weights, self.spec, "Download or save the model again.")
        return backbone

    def _weights_at(self, config: BackboneConfig) -> Weights:
        weights = dict(self._weights)
        if config.kind == "vit" and "pos_embed" in weights:
            weights["pos_embed"] = resized_positions(
                weights["pos_embed"], 1 + config.registers, config.grid, self._smooths_positions(config)
            )
        return weights

    def _smooths_positions(self, config: BackboneConfig) -> bool:
        """Tell whether the position embeddings are shrunk with antialiasing.

        transformers does so only for DINOv2 with registers. Without it a coarse grid samples DINOv2's
        fine one at arbitrary places, which costs up to ten points. But 7×7 is the grid of its local
        crops, whose very samples it was trained on. Folders of release 0.1.0 keep their features.
        """
        is_coarse = config.grid <= _COARSE_GRID and config.grid != _GRID_OF_LOCAL_CROPS
        is_dino = self.source.config.get("model_type") == "dinov2"
        is_shrunk = is_dino and self.source.config["image_size"] > _DINO_SIZE
        return bool(config.registers) or (is_shrunk and is_coarse and not splits_0_1.in_force())

    def _frozen_backbone(self) -> FrozenNet:
        """Return the library's model, with its pooling chosen and its width measured. Call it only once."""
        backbone = self._library_model
        backbone.pooling = self.pooling or backbone.pooling
        inputs = dict(self._processor.apply([Image.new("RGB", (32, 32))]))
        with explained(self.spec), torch.no_grad():
            backbone.width = backbone(inputs).pooled.shape[1]
        return backbone

    @cached_property
    def _timm_parts(self) -> tuple[FrozenNet, LibraryProcessor]:
        from fewsight.encoders.hub.timm import load_timm

        # Building a model draws initial weights, which must not disturb the caller's random state.
        with explained(self.source.name), seeded(0, "pretrained"):
            return load_timm(self.source)

    @cached_property
    def _library_model(self) -> FrozenNet:
        if self.source.is_timm:
            return self._timm_parts[0]
        from fewsight.encoders.hub.transformers import load_transformers

        with explained(self.source.name), seeded(0, "pretrained"):
            return load_transformers(self.source)

    @cached_property
    def _processor(self) -> LibraryProcessor:
        if self.source.is_timm:
            return self._timm_parts[1]
        from fewsight.encoders.hub.transformers import load_processor

        with explained(self.source.name):
            return load_processor(self.source)

    @cached_property
    def _statistics(self) -> Statistics:
        """Return the model's own, from its file where that is plain: importing transformers takes seconds."""
        with explained(self.source.name):
            file = None if self.source.is_timm else self.source.file("preprocessor_config.json")
            described = {} if file is None else json.loads(file.read_text("utf-8"))
        is_plain = (
            {"image_mean", "image_std"} <= described.keys()
            and described.get("do_normalize", True)
            and described.get("do_rescale", True)
            and described.get("rescale_factor", 1 / 255) == 1 / 255
        )
        if is_plain:
            return {name: _for_each_colour(described[f"image_{name}"]) for name in ("mean", "std")}
        return {"mean": self._processor.mean, "std": self._processor.std}

    @cached_property
    def _weights_in_one_file(self) -> Weights | None:
        """Return a transformers model's weights under our names, if they are published in the usual way."""
        assert self.config is not None
        with explained(self.source.name):
            file = self.source.file("model.safetensors")
            weights = {} if file is None else from_transformers(load_file(file), self.config)
        with torch.device("meta"):
            needed = build_backbone(self.config, 3, seed=0).state_dict().keys()
        return weights if needed <= weights.keys() else None

    @cached_property
    def _weights(self) -> Weights:
        """Return the weights under the names that they have in a backbone of ours."""
        assert self.config is not None
        if self.source.is_timm:
            prefix = "net." if self.config.kind == "timm" else ""
            return self._library_model.model.state_dict(prefix=prefix)
        if self._weights_in_one_file is not None:
            return self._weights_in_one_file
        from fewsight.encoders.hub.transformers import checkpoint_tensors

        return from_transformers(checkpoint_tensors(self._library_model), self.config)

    def _published_fingerprints(
        self, backbone: Backbone, pooling: Pooling, scaling: PixelScaling, bands: tuple[int, ...] | None
    ) -> tuple[str, str]:
        """Return the fingerprint of the model with its own preprocessing, and the one for files of features.

        ``compare`` folders have stored the first since release 0.1.0, so what it hashes must not change.
        """
        if isinstance(backbone, FrozenNet) or self.source.is_timm or self._weights_in_one_file is None:
            weights = self._library_model.model.state_dict()
        else:
            weights = self._weights_at(backbone.config)
        # Libraries rename and reorder tensors between versions, so only the values count.
        digests = sorted(
            hashlib.sha256(tensor.cpu().contiguous().numpy()).digest()
            for name, tensor in weights.items()
            if not name.endswith("mask_token")
        )
        of_weights = hashlib.sha256(b"".join(digests)).hexdigest()

        def fingerprint(repeats: int) -> str:
            ranges = (scaling.low * repeats, scaling.high * repeats)
            described = [*self._processor.settings, pooling, bands, *ranges, of_weights]
            return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()[
                :32
            ]

        # A grey image gets the same features whether or not its set also holds colour.
        return fingerprint(1), fingerprint(3 if scaling.bands == 1 else 1)


def _for_each_colour(values: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(np.resize(values, 3).tolist())


def _backbone_config(source: ModelSource, pooling: Pooling | None) -> BackboneConfig:
    """Return the backbone of ours that holds this model, or raise ``NotTrainableError``."""
    if source.is_timm:
        from fewsight.encoders.hub.timm import timm_backbone_settings

        settings = timm_backbone_settings(source)
    else:
        settings = _transformers_backbone_settings(source)
    own_pooling = "cls" if settings["kind"] == "vit" else "head"
    if pooling == "mean" and settings["kind"] == "vit":
        settings["pool"] = "mean"
    elif pooling not in (None, own_pooling):
        raise NotTrainableError(f"'{source.name}' cannot be trained with @{pooling}. Leave the suffix out.")
    try:
        config = build_config(BackboneConfig, settings)
        # This measures a timm architecture, which fails for the few that cannot run without real values.
        inference_flops(config, 3)
    except FewsightError as error:
        raise NotTrainableError(f"'{source.name}' can only be used frozen. {error}") from error
    return config


def _transformers_backbone_settings(source: ModelSource) -> dict[str, Any]:
    described = source.config
    if not _is_plain_vit(described):
        raise NotTrainableError(
            f"'{source.name}' can only be used frozen. Training can start from DINOv2 (up to large), ViT and "
            "MAE models of transformers, from any timm model, and from fewsight's own folders."
        )
    is_dino = described["model_type"].startswith("dinov2")
    patch = described["patch_size"]
    size = min(described["image_size"], _DINO_SIZE) if is_dino else described["image_size"]
    return {
        "kind": "vit",
        "size": size // patch * patch,
        "patch": patch,
        "width": described["hidden_size"],
        "depth": described["num_hidden_layers"],
        "heads": described["num_attention_heads"],
        "registers": described.get("num_register_tokens", 0),
        "layer_scale": float(is_dino),
        "norm_eps": described.get("layer_norm_eps", 1e-6 if is_dino else 1e-12),
    }


def _is_plain_vit(described: dict[str, Any]) -> bool:
    """Tell whether a transformers model with this ``config.json`` is the same network as our ViT."""
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size", "image_size")
    if described["model_type"] not in _TRAINABLE_FAMILIES:
        return False
    if not all(isinstance(described.get(name), int) for name in sizes):
        return False
    if described["model_type"].startswith("dinov2"):
        has_usual_mlp = described.get("mlp_ratio", 4) == 4 and not described.get("use_swiglu_ffn")
    else:
        has_usual_mlp = described.get("intermediate_size") == 4 * described["hidden_size"]
    return (
        has_usual_mlp
        and described.get("hidden_act", "gelu") == "gelu"
        and described.get("num_channels", 3) == 3
        and described.get("qkv_bias", True)
    )
