"""Frozen encoders from transformers and timm, by name or from a folder."""

import copy
import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewsight.core.devices import has_fast_bf16
from fewsight.core.generators import seeded
from fewsight.core.memory import keep_freed_memory
from fewsight.core.messages import progress
from fewsight.data.bands import to_rgb8
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.hub.parts import Parts, pool
from fewsight.encoders.hub.source import explained, find_source
from fewsight.encoders.pooling_suffix import split_pooling
from fewsight.encoders.shrinking_batches import ShrinkingBatches
from fewsight.nn.ops.lanes import in_lanes
from fewsight.nn.vit import VisionTransformer

# Small batches stay in a CPU's cache; large ones keep an accelerator busy.
_BATCH = {"cpu": 8, "mps": 32, "cuda": 128}
_PIXELS_AT_ONCE = 50_000_000


class PretrainedEncoder:
    def __init__(
        self,
        name: str,
        parts: Parts,
        scaling: PixelScaling,
        bands: Sequence[int] | None,
        device: torch.device,
    ) -> None:
        self.name, self.scaling, self.device = name, scaling, device
        self.bands = None if bands is None else tuple(bands)
        self.preprocessing, self.pooling = parts.preprocessing, parts.pooling
        self.backbone = parts.backbone.eval().requires_grad_(False).to(device)
        self.parameter_count = sum(weight.numel() for weight in self.backbone.parameters())

    def fingerprint(self) -> str:
        """Of the weights themselves, so it survives a move and notices an overwrite."""
        preparation = self.preprocessing
        described: list[object] = [
            preparation.mean,
            preparation.std,
            preparation.settings,
            self.pooling,
            self.bands,
        ]
        described += [self.scaling.low, self.scaling.high, self._weights_digest]
        return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()[:32]

    @cached_property
    def _weights_digest(self) -> str:
        # Libraries rename and reorder tensors between versions, so only the values count.
        tensors = self.backbone.state_dict().items()
        values = (
            tensor.cpu().contiguous().numpy() for key, tensor in tensors if not key.endswith("mask_token")
        )
        return hashlib.sha256(
            b"".join(sorted(hashlib.sha256(array).digest() for array in values))
        ).hexdigest()

    @cached_property
    def input_shape(self) -> torch.Size:
        """Of the ``pixel_values`` that its preprocessing makes of one square picture."""
        return self.preprocessing.apply([Image.new("RGB", (32, 32))])["pixel_values"].shape

    def embed(self, images: ImageDataset) -> np.ndarray:
        if self.pooling == "cls" and isinstance(self.backbone.model, VisionTransformer):
            return self._run(images, lambda pixel_values: self.backbone.model.pooled(pixel_values))
        return self._run(images, lambda **inputs: pool(self.backbone(**inputs), self.pooling))

    def quick(self) -> "PretrainedEncoder":
        """A bfloat16 copy where that is faster. Its features are a few percent off."""
        if not has_fast_bf16(self.device):
            return self
        twin = copy.copy(self)
        twin._weights_digest = f"{self._weights_digest} bf16"
        twin.backbone = copy.deepcopy(self.backbone).bfloat16()
        return twin

    def tokens(self, images: ImageDataset) -> np.ndarray:
        """[n, N, D] patch tokens."""
        return self._run(images, lambda **inputs: self.backbone(**inputs).patches)

    def _run(self, images: ImageDataset, network: Callable[..., Tensor]) -> np.ndarray:
        images = self.scaling.adapt(images)
        size = int(np.clip(_PIXELS_AT_ONCE // images.sizes.prod(axis=1).max(), 1, _BATCH[self.device.type]))
        dtype = next(self.backbone.parameters()).dtype

        def read(start: int) -> list[Image.Image]:
            rows = range(start, min(start + size, len(images)))
            return [Image.fromarray(to_rgb8(images.read(row), self.scaling, self.bands)) for row in rows]

        @torch.inference_mode()
        def encode(pictures: list[Image.Image]) -> np.ndarray:
            inputs = {
                key: value.to(self.device, dtype if value.is_floating_point() else None)
                for key, value in self.preprocessing.apply(pictures).items()
            }
            # A copy, or each class token would keep its whole batch of tokens alive.
            return network(**inputs).float().cpu().numpy().copy()

        # Other libraries' models may change themselves as they run, and in float32 lanes are slower.
        is_own = isinstance(self.backbone.model, VisionTransformer)
        spread = in_lanes if is_own and self.device.type == "cpu" and dtype == torch.bfloat16 else map
        keep_freed_memory()
        batches = []
        with progress(f"Embedding with {self.name}", len(images)) as advance:
            for batch in spread(ShrinkingBatches(encode, size), map(read, range(0, len(images), size))):
                batches.append(batch)
                advance(len(batch))
        return np.concatenate(batches)


def load_pretrained(
    spec: str,
    *,
    scaling: PixelScaling,
    bands: Sequence[int] | None = None,
    device: torch.device | None = None,
    by_own_vit: bool = True,
) -> PretrainedEncoder:
    """``spec`` is a name or a folder, with ``@cls``, ``@mean`` or ``@head`` for another pooling."""
    name, pooling = split_pooling(spec)
    source = find_source(name)
    # Building a model draws initial weights, which must not disturb the caller's random state.
    with explained(name), seeded(0, "pretrained"):
        if source.is_timm:
            from fewsight.encoders.hub.timm import load_timm

            parts = load_timm(source)
        else:
            from fewsight.encoders.hub.own_vit import load_own_vit
            from fewsight.encoders.hub.transformers import load_transformers

            parts = (by_own_vit and pooling != "head" and load_own_vit(source)) or load_transformers(source)
    parts = parts._replace(pooling=pooling or parts.pooling)
    return PretrainedEncoder(spec, parts, scaling, bands, device or torch.device("cpu"))
