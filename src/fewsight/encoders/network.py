"""A network as a frozen encoder, whether pretrained or trained by fewsight."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import nn
from torch.nn import functional

from fewsight.core.config import identity
from fewsight.core.devices import has_fast_bf16, has_fast_fp16, resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.extras import has_extra
from fewsight.core.memory import keep_freed_memory
from fewsight.core.messages import progress
from fewsight.core.outputs import write_json
from fewsight.core.run_folder import ENCODER_FILE
from fewsight.core.threads import read_ahead
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.large_arrays import stacked
from fewsight.data.io.store import allow_any_order
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.data.transforms.tensors import unit_images
from fewsight.encoders.base import ENCODERS, Encoder, Pooling, Precision
from fewsight.encoders.batching import ShrinkingBatches, batch_size_for
from fewsight.encoders.fitted_layers import fit_input, fit_projection
from fewsight.encoders.hub.frozen import FrozenNet
from fewsight.encoders.network_file import StoredNetwork, read_network, write_network
from fewsight.encoders.onnx import INPUT, save_graph, traced_graph
from fewsight.encoders.preprocessing import IMAGENET, Preprocessing, batch_rows
from fewsight.encoders.runtime.network import RuntimeNetwork, runtime_works
from fewsight.nn.backbone import Backbone, BackboneConfig, Encoded
from fewsight.nn.build import build_backbone
from fewsight.nn.flops import inference_flops
from fewsight.nn.ops.lanes import in_lanes
from fewsight.nn.running_statistics import fit_statistics, load_statistics, norms_of, statistics_of
from fewsight.nn.vit import VisionTransformer
from fewsight.nn.whitening import fit_whitening

IMAGES_TO_WHITEN_ON = 4000
IMAGES_FOR_BATCH_NORM = 512
_BATCH_FOR_BATCH_NORM = 32
_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FULL_SIZE_PIXELS_AT_ONCE = 50_000_000
# A library's model is not measured, but taken for a ViT with this many tokens.
_USUAL_TOKENS = 200
_CELLS_OF_SENSITIVITY = 16


@dataclass(frozen=True)
class Published:
    """What is known of a pretrained model for as long as its weights and preprocessing are untouched."""

    pooling: Pooling
    arguments: dict[str, Any]
    """The fields of an ``EncoderReference`` that load it again, but for the fingerprint."""
    fingerprint: str | None = None
    """With its own preprocessing: a fingerprint of what was published, which ``compare`` folders store."""
    stamped_fingerprint: str | None = None
    """The same for files of features, where grey and colour images count alike."""


@dataclass(eq=False)
class NetworkEncoder(Encoder):
    """A backbone with its preprocessing, and perhaps a whitening of its pooled features."""

    kind = "network"

    name: str
    backbone: Backbone
    preprocessing: Preprocessing = field()
    device: torch.device
    image_table: ImageTable = field(default_factory=ImageTable.empty)
    pretrained_sources: tuple[str, ...] = ()
    whitening: nn.Linear | None = None
    whitening_power: float = 0.0
    has_changed: bool = False
    is_baseline: bool = False
    published: Published | None = field(default=None, init=False)
    _exact: Any = field(default=None, init=False, repr=False)
    """Of a copy in a lower precision: the encoder that it was made from."""
    _quantised: RuntimeNetwork | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self._network.to(self.device).eval()
        self.width = self.backbone.width
        self.parameter_count = sum(parameter.numel() for parameter in self._network.parameters())
        self.is_trainable = not isinstance(self.backbone, FrozenNet) and self.preprocessing.processor is None
        self.takes_views = self.preprocessing.gives_images and self.preprocessing.fit != "windows"
        self.layers = ("pooled", "patches") if self.takes_views else ("pooled",)
        self.layers += ("tokens",) * (self.preprocessing.fit != "windows")
        if not isinstance(self.backbone, FrozenNet):
            config = self.backbone.config
            self.layers += ("last4",)
            if self.whitening is None:
                self.layers += ("multilayer",)
            self.saliency_kind = "attention" if (config.kind, config.pool) == ("vit", "cls") else "activation"
            is_plain_vit = config.kind == "vit" and not config.causal_block
            self.can_be_quantised = is_plain_vit and self.whitening is None and self.device.type == "cpu"

    @cached_property
    def flops(self) -> float:  # type: ignore[override]
        if isinstance(self.backbone, FrozenNet):
            return 2 * _USUAL_TOKENS * self.parameter_count
        return inference_flops(self.backbone.config, self.backbone.bands)

    @property
    def inner_widths(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.backbone.inner_widths if "multilayer" in self.layers else ()

    @property
    def _network(self) -> "_PooledFeatures":
        return _PooledFeatures(self.backbone, self.whitening)

    def module(self, layer: str = "pooled") -> nn.Module:
        if not self.preprocessing.gives_images:
            return super().module()
        return _Multilayer(self.backbone) if layer == "multilayer" else self._network

    def with_backbone(self, backbone: Backbone) -> Self:
        """Return an encoder of other weights, without whitening, that reads images as this one does."""
        return replace(self, backbone=backbone, whitening=None, whitening_power=0.0)

    def as_published(self, published: Published) -> Self:
        """Mark it as an untouched pretrained model. Any encoder that is derived from it loses the mark."""
        self.published = published
        self.pooling = published.pooling
        return self

    def fingerprint(self) -> str:
        exact = (self.published and self.published.fingerprint) or self._own_fingerprint
        return exact if self.precision == "fp32" else f"{exact} {self.precision}"

    def _equivalent_fingerprints(self) -> list[str]:
        if self.published is None or self.published.stamped_fingerprint is None:
            return [self._own_fingerprint]
        # A copy in an output folder is no longer marked as published, and knows only the second.
        return [self.published.stamped_fingerprint, self._own_fingerprint]

    @cached_property
    def _own_fingerprint(self) -> str:
        """Hash resolved values and explicit versions, so that a new setting at its default changes nothing.

        How images are read is no part of it, as the keys of their pixels cover that.
        """
        as_json = TypeAdapter(dict).dump_json
        backbone = self.backbone
        preprocessing = self.preprocessing
        settings = backbone.settings if isinstance(backbone, FrozenNet) else identity(backbone.config)
        statistics = preprocessing.scaling.model_dump(include={"low", "high", "mean", "std"})
        digest = hashlib.sha256(as_json(settings) + as_json(statistics))
        digest.update("".join(backbone.code.values()).encode())
        if backbone.version > 1:
            digest.update(f"version {backbone.version}".encode())
        if preprocessing.fit != "stretch":
            crop = preprocessing.crop and preprocessing.crop.model_dump()
            processor = preprocessing.processor and preprocessing.processor.settings
            digest.update(ascii((preprocessing.fit, crop, processor, preprocessing.bands)).encode())
        for tensor in self._network.state_dict().values():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:32]

    def with_precision(self, precision: Precision) -> Self:
        if precision == self.precision:
            return self
        if self._exact is not None:
            return self._exact.renamed(self.name, self.is_cached).with_precision(precision)
        # Whitening would blow the rounding errors up.
        if self.whitening is not None or not self._gains_from(precision):
            return self
        self.fingerprint()  # The copy is known by the exact weights.
        rough = copy.copy(self)
        rough.precision = precision
        rough._exact = self
        if precision == "int8":
            rough._quantised = RuntimeNetwork(self._graph(in_int8=True))
        else:
            rough.backbone = copy.deepcopy(self.backbone).to(_HALF_TYPES[precision])
        return rough

    def _gains_from(self, precision: Precision) -> bool:
        if precision == "int8":
            return self.can_be_quantised and has_extra("onnx") and runtime_works()
        return has_fast_bf16(self.device) if precision == "bf16" else has_fast_fp16(self.device)

    def runtime_graph(self) -> bytes | None:
        if self.is_trainable and self._quantised is not None:
            return self._quantised.model
        if not self.is_trainable or self.precision != "fp32" or not has_extra("onnx"):
            return None
        from fewsight.encoders.runtime.graphs import NoGraphError

        with suppress(NoGraphError):
            return self._graph(in_int8=False)
        return None

    def _graph(self, in_int8: bool) -> bytes:
        from fewsight.encoders.runtime.graphs import network_graph

        return network_graph(self.backbone, self.whitening, in_int8).SerializeToString()

    def with_fitted_statistics(self, images: ImageDataset, blocks: int = 0) -> Self:
        """Return it unwhitened, with the batch-norm statistics of a sample of whole ``images``.

        With ``blocks``, only those of so many last blocks are fitted. Any layers that are fitted and
        not trained are fitted too.
        """
        if len(images) < 2 or not norms_of(self.backbone, blocks):
            return self.unwhitened()
        sample = self.preprocessing.adapt(images.sample(IMAGES_FOR_BATCH_NORM))
        pixels = np.concatenate(list(self.preprocessing.pixels(sample, _BATCH_FOR_BATCH_NORM)))
        batches = np.array_split(pixels, math.ceil(len(pixels) / _BATCH_FOR_BATCH_NORM))
        inputs = (self.preprocessing.inputs(batch, self.device, self._dtype) for batch in batches)
        backbone = copy.deepcopy(self.backbone)
        fit_input(backbone, self.preprocessing, images)
        fit_statistics(backbone, norms_of(backbone, blocks), inputs)
        fit_projection(backbone, self.preprocessing, images, self.device)
        return self.with_backbone(backbone)

    def fitted_statistics(self) -> list[float]:
        return statistics_of(self.backbone) if self.is_baseline else []

    def with_statistics(self, values: Sequence[float]) -> Self:
        backbone = copy.deepcopy(self.backbone)
        load_statistics(backbone, values)
        return self.with_backbone(backbone)

    def unwhitened(self) -> Self:
        return self if self.whitening is None else self.with_backbone(self.backbone)

    def whitened(self, images: ImageDataset, power: float) -> Self:
        plain = self.unwhitened()
        if not power:
            return plain
        sample = images.sample(IMAGES_TO_WHITEN_ON)
        is_new = ~np.isin(sample.content_hashes, self.image_table.learned_from)
        learned_from = ImageTable.of({"unlabelled": sample.subset(np.flatnonzero(is_new))})
        return replace(
            plain,
            whitening=fit_whitening(plain.embed(sample), power),
            whitening_power=power,
            image_table=ImageTable.joined(self.image_table, learned_from),
        )

    def inverse_whitening(self) -> tuple[np.ndarray, np.ndarray] | None:
        if self.whitening is None:
            return None
        weight, bias = (parameter.cpu().double().numpy() for parameter in self.whitening.parameters())
        return np.linalg.inv(weight), bias

    def untrained(self, images: ImageDataset, seed: int, name: str) -> "NetworkEncoder | None":
        if not self.is_trainable or not len(self.image_table.learned_from):
            return None
        backbone = build_backbone(self.backbone.config, self.backbone.bands, seed)
        encoder = NetworkEncoder(name, backbone, self.preprocessing, self.device, is_baseline=True)
        return encoder.with_fitted_statistics(images).whitened(images, self.whitening_power)

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        # The int8 graph gives no map of tokens. Those come from the float32 weights.
        if self._quantised is not None and set(layers) <= {"pooled", "multilayer"}:
            return self._quantised.batches(images, self.preprocessing, self.width)
        return self.run(images, partial(self._read_layers, layers))

    def of_pixels(self, pixels: np.ndarray, layers: Sequence[str]) -> dict[str, np.ndarray]:
        """Return these layers for pixels [B, H, W, bands] that have the input's size already."""
        if self._quantised is not None and set(layers) <= {"pooled", "multilayer"}:
            features = self._quantised.of_pixels(pixels, self.preprocessing)
            return {"pooled": features[:, : self.width], "multilayer": features}
        keep_freed_memory()
        prepare = partial(self.preprocessing.inputs, device=self.device, dtype=self._dtype)
        encode = ShrinkingBatches(prepare, partial(self._read_layers, layers), self._batch_size)
        return encode(pixels)

    def saliency(self, images: ImageDataset) -> np.ndarray | None:
        if not self.saliency_kind or self.preprocessing.fit == "windows":
            return None
        batches = self.run(images, lambda inputs: {"saliency": self.backbone.saliency(inputs)})
        return np.concatenate([batch["saliency"] for batch in batches])

    def inputs_of(self, pixels: np.ndarray) -> torch.Tensor:
        """Return the network's input for pixels [B, H, W, bands] that have its size already."""
        return self.preprocessing.inputs(pixels, self.device, self._dtype)

    def evidence(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return a class activation map, in which the last patches stand in for a class token."""
        if self.whitening is not None:
            weights = weights @ self.whitening.weight.detach().cpu().numpy()
        if (
            isinstance(self.backbone, FrozenNet)
            or self.backbone.config.readout
            or self.backbone.token_width != self.width
        ):
            return self._sensitivity(pixels, weights[: self.width])
        with torch.no_grad():
            maps = self.backbone.multilayer_maps(self.inputs_of(pixels))
        parts = np.split(weights, np.cumsum([each.shape[1] for each in maps])[:-1])
        shares = [
            torch.einsum(
                "ndhw,d->nhw", each.float(), torch.tensor(own, dtype=torch.float32, device=self.device)
            )
            for each, own in zip(maps, parts, strict=True)
            if len(own)
        ]
        return on_one_grid(
            [(each - each.mean(dim=(1, 2), keepdim=True)) / each[0].numel() for each in shares]
        )

    @torch.enable_grad()
    def _sensitivity(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the size of gradient times input, where the features are no mean of the patches."""
        inputs = self.inputs_of(pixels).requires_grad_()
        total = self.backbone.pooled(inputs).float() @ torch.tensor(
            weights, dtype=torch.float32, device=self.device
        )
        (slopes,) = torch.autograd.grad(total.sum(), inputs)
        contrast = (inputs - inputs.mean(dim=(2, 3), keepdim=True)).detach()
        shares = (slopes * contrast).float().sum(dim=1, keepdim=True).abs()
        cells = functional.adaptive_avg_pool2d(shares, _CELLS_OF_SENSITIVITY)[:, 0]
        return (shares[0].numel() * (cells - cells.mean(dim=(1, 2), keepdim=True))).cpu().numpy()

    @torch.no_grad()
    def encode_views(self, views: torch.Tensor) -> Encoded:
        if not self.takes_views:
            return super().encode_views(views)
        views = functional.interpolate(views, self.preprocessing.size, mode="bicubic", antialias=True)
        views = views.clamp(0, 1)
        if self.preprocessing.scaling.bands == 1:
            views = views.mean(dim=1, keepdim=True)
        pooled, tokens = self.backbone(self.preprocessing.standardise(views).to(self._dtype))
        return Encoded(self._network.whitening(pooled), tokens)

    def features_of_views(
        self, images: ImageDataset, layer: str, view: Callable[[torch.Tensor], torch.Tensor], source_size: int
    ) -> np.ndarray:
        if not self.takes_views:
            return super().features_of_views(images, layer, view, source_size)
        preprocessing = self.preprocessing
        store = preprocessing.adapt(images).store((source_size, source_size), preprocessing.fit)

        allow_any_order(store.streamed_parts)

        def prepare(pixels: np.ndarray) -> torch.Tensor:
            views = view(unit_images(pixels, preprocessing.scaling, self.device))
            return preprocessing.standardise(views).to(self._dtype)

        def batches() -> Iterator[np.ndarray]:
            encode = ShrinkingBatches(prepare, partial(self._read_layers, (layer,)), self._batch_size)
            with progress(f"Embedding with {self.name}", len(store)) as advance:
                for rows, pixels in store.stream(batch_rows(len(store), self._batch_size), self._batch_size):
                    yield encode(pixels)[layer]
                    advance(len(rows))

        return stacked(batches(), len(store))

    @property
    def _dtype(self) -> torch.dtype:
        return next(self.backbone.parameters()).dtype

    @cached_property
    def _batch_size(self) -> int:
        if isinstance(self.backbone, FrozenNet):
            values = _USUAL_TOKENS * self.width
        else:
            config = self.backbone.config
            values = config.grid**2 * config.width if config.kind == "vit" else config.size**2 * 8
        return batch_size_for(values, self.device)

    def run(
        self, images: ImageDataset, read: Callable[[Any], dict[str, torch.Tensor]]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield ``read`` of the network's input, for each batch of ``images``."""
        images = self.preprocessing.adapt(images)
        batch_size = self._batch_size
        if self.preprocessing.processor is not None:
            largest = int(images.sizes.prod(axis=1).max())
            batch_size = min(batch_size, max(1, _FULL_SIZE_PIXELS_AT_ONCE // largest))
        if self.pretrained_sources:
            keep_freed_memory()
        prepare = partial(self.preprocessing.inputs, device=self.device, dtype=self._dtype)
        encode = ShrinkingBatches(prepare, read, batch_size)
        pixels = self.preprocessing.pixels(images, batch_size)
        if self.device.type != "cpu":
            # The processor is idle while the device computes, and can decode the next batch.
            return map(encode, read_ahead(pixels))
        # Other networks may change themselves as they run, and in float32 two batches at once are slower.
        is_own_vit = isinstance(self.backbone, VisionTransformer)
        if is_own_vit and self.precision == "bf16":
            return in_lanes(encode, pixels)
        return map(encode, pixels)

    def _read_layers(self, layers: Sequence[str], inputs: Any) -> dict[str, torch.Tensor]:
        found = {}
        # An attentive probe reads a pretrained model's final tokens, and a mean over blocks in one of ours.
        reads_final_tokens = "tokens" in layers and self.published is not None
        if "patches" in layers or reads_final_tokens:
            pooled, tokens = self.backbone(inputs)
            found["pooled"] = self._network.whitening(pooled)
            if "patches" in layers:
                found["patches"] = _as_grid(tokens, *self.preprocessing.size)
            if reads_final_tokens:
                found["tokens"] = tokens
        elif "pooled" in layers:
            found["pooled"] = self._network(inputs)
        if "tokens" in layers and not reads_final_tokens:
            found["tokens"] = self.backbone.probe_tokens(inputs)
        if "multilayer" in layers:
            found["multilayer"] = self.backbone.multilayer(inputs)
        if "last4" in layers:
            found["last4"] = self.backbone.last_pooled(inputs, 4)
        return {layer: found[layer] for layer in layers}

    def write_onnx(self, path: Path) -> None:
        if self.precision == "int8":
            from fewsight.encoders.runtime.graphs import batched_int8_graph

            save_graph(batched_int8_graph(self.backbone, INPUT), path)
            return
        input_shape = (len(self.preprocessing.mean), *self.preprocessing.size)
        save_graph(traced_graph(self.module(), {INPUT: input_shape}, ["features"]), path)

    def save(self, folder: Path) -> None:
        """Write the float32 weights, or the name of a pretrained model that no backbone of ours can hold."""
        if self._exact is not None:
            self._exact.save(folder)
            return
        self.image_table.save(folder)
        if not self.is_trainable:
            self._save_reference(folder)
            return
        stored = StoredNetwork(
            self.backbone, self.preprocessing, self.pretrained_sources, self.whitening, self.whitening_power
        )
        write_network(folder, stored)

    def _save_reference(self, folder: Path) -> None:
        if self.published is None:
            raise FewsightError(f"{self.name} can be stored only as it was published. Set whiten=0.")
        reference = self.published.arguments | {"fingerprint": self.fingerprint()}
        write_json(folder / ENCODER_FILE, {"kind": self.kind, "recipe": reference})

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device) -> Self:
        """Return the encoder whose weights are in ``folder``, under the folder's name."""
        path = Path(folder).expanduser()
        return cls(
            name=str(folder),
            device=resolve_device(str(device)),
            **read_network(path)._asdict(),
            image_table=ImageTable.load(path).of_encoder(),
        )


ENCODERS["network"] = NetworkEncoder


class _PooledFeatures(nn.Module):
    """A backbone's pooled features, after any whitening."""

    def __init__(self, backbone: Backbone, whitening: nn.Module | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.whitening = nn.Identity() if whitening is None else whitening

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.whitening(self.backbone.pooled(pixel_values))


class _Multilayer(nn.Module):
    """A backbone's pooled features, with those of its earlier layers."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.backbone.multilayer(pixel_values)


def input_scaling(scaling: PixelScaling, config: BackboneConfig) -> PixelScaling:
    """Return ``scaling``, with ImageNet's mean and deviation where the recipe asks and the bands allow."""
    if config.normalise == "imagenet" and scaling.bands == 3:
        return scaling.model_copy(update=IMAGENET)
    return scaling


def untrained_encoder(
    name: str,
    config: BackboneConfig,
    scaling: PixelScaling,
    seed: int,
    device: torch.device,
    fit: Fit = "stretch",
) -> NetworkEncoder:
    """Return a backbone with the random weights that training would start from.

    It is a fair baseline only once it has :meth:`~NetworkEncoder.with_fitted_statistics`.
    """
    preprocessing = Preprocessing((config.size, config.size), input_scaling(scaling, config), fit)
    backbone = build_backbone(config, scaling.bands, seed)
    return NetworkEncoder(name, backbone, preprocessing, device, is_baseline=True)


def on_one_grid(shares: Sequence[torch.Tensor]) -> np.ndarray:
    """Return the sum of maps [n, h, w] on the finest of their grids, with each scaled to the whole image."""
    finest = max(each.shape[1:] for each in shares)
    enlarged = [
        functional.interpolate(each[:, None] * each[0].numel(), finest, mode="bilinear") for each in shares
    ]
    return torch.cat(enlarged, dim=1).sum(dim=1).cpu().numpy()


def _as_grid(tokens: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Return tokens [B, N, D] of an input of this height and width as [B, h, w, D]."""
    rows = round(math.sqrt(tokens.shape[1] * height / width))
    return tokens.unflatten(1, (rows, -1))
