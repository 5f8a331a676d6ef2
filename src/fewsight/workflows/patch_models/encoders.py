"""From pretrained models to an encoder of patches, at a size that suits the images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, say
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.data.transforms.windows import window_counts
from fewsight.encoders.base import Precision, pools_patches, sees_each_channel
from fewsight.encoders.hub.frozen import FrozenNet
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.model_facts import describe_if_resizable
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.patches import PIXEL_PATCH, PatchEncoder, with_maps
from fewsight.encoders.precision import Closeness
from fewsight.encoders.preprocessing import Preprocessing, checked_fit

USUAL_ENLARGEMENT = 2.0
"""Of a model's usual side. Patches are then small enough for most defects and edges."""
_MOST_ZOOM = 3.5
"""An image is enlarged no more than this, at which a patch of 14 covers four of its pixels."""
_MOST_ASPECT = 8.0
_SIDE_FOR_PIXELS = 224


def checked_patch_fit(fit: str | None) -> Fit:
    """Return the value of ``--fit``, unless it would leave a part of the image without an answer."""
    if fit == "crop":
        raise FewsightError(
            "--fit crop would leave the edges of each image unseen. Use stretch, pad or windows."
        )
    return checked_fit(fit)


@dataclass(frozen=True)
class PatchSource:
    """Networks for some images, before their size is chosen. Without any it stands for raw pixels."""

    networks: tuple[NetworkEncoder, ...]
    usual_side: int
    is_resizable: bool
    scaling: PixelScaling
    image_size: tuple[int, int]
    fit: Fit
    device: torch.device

    @classmethod
    def load(
        cls,
        specs: Sequence[str],
        images: ImageDataset,
        fit: Fit,
        bands: Sequence[int] | None,
        device: torch.device,
        seed: int = 0,
    ) -> Self:
        """Load the main model, and any second one for its fine maps."""
        scaling = PixelScaling.fit(images)
        usual_side, is_resizable = _SIDE_FOR_PIXELS // 2, True
        networks: list[NetworkEncoder] = []
        for spec in specs:
            if sees_each_channel(spec) or pools_patches(spec):
                raise FewsightError(
                    f"{spec} gives pooled features alone. Leave out @{spec.rpartition('@')[2]}."
                )
            facts = describe_if_resizable(spec, bands=scaling.bands)
            takes_any_size = facts is not None and len(facts.flops) > 1
            size = round(USUAL_ENLARGEMENT * facts.size) if facts and takes_any_size else None
            loaded = load_encoder(
                spec, scaling=scaling, seed=seed, device=device, bands=bands, size=size, images=images
            )
            network = with_maps(loaded)
            if not networks:
                usual_side = facts.size if facts else network.preprocessing.size[0]
                is_resizable = takes_any_size or (facts is None and _takes_any_size(network))
                # An output folder has a scaling of its own, which a second network has to share.
                scaling = scaling if network.published else network.preprocessing.scaling
            networks.append(network)
        scaling = networks[0].preprocessing.scaling if networks else scaling
        height, width = images.sizes[np.argsort(images.sizes[:, 0] / images.sizes[:, 1])[len(images) // 2]]
        scale = math.sqrt(np.median(images.sizes.prod(axis=1)) / (height * width))
        image_size = max(1, round(height * scale)), max(1, round(width * scale))
        return cls(tuple(networks), usual_side, is_resizable, scaling, image_size, fit, device)

    def size_at(self, enlargement: float) -> tuple[int, int]:
        """Return the input's size, in the images' proportions, at so many times the usual side."""
        if not self.is_resizable:
            return self.networks[0].preprocessing.size
        side = enlargement * self.usual_side
        if self.fit == "windows":
            height, width = (min(side, length) for length in self.image_size)
        else:
            side = min(side, _MOST_ZOOM * math.sqrt(math.prod(self.image_size)))
            aspect = math.sqrt(
                np.clip(self.image_size[0] / self.image_size[1], 1 / _MOST_ASPECT, _MOST_ASPECT)
            )
            height, width = side * aspect, side / aspect
        # Every map then covers the image exactly.
        patches = [each.backbone.config.patch for each in self.networks if _is_vit(each)]
        step = math.lcm(*patches, 1 if len(patches) == len(self.networks) > 0 else PIXEL_PATCH, 2)
        fewest = math.ceil(2 * PIXEL_PATCH / step)
        return max(fewest, round(height / step)) * step, max(fewest, round(width / step)) * step

    def encoder(self, size: tuple[int, int]) -> PatchEncoder:
        """Return the encoder at this size, in float32."""
        return PatchEncoder(
            self.networks,
            Preprocessing(size, self.scaling, self.fit, needs_full_size=True),
            self.image_size,
            self.device,
        )

    def flops(self, size: tuple[int, int]) -> float:
        """Return what the networks cost for one window."""
        side = round(math.sqrt(math.prod(size)))
        return sum(
            each.flops if isinstance(each.backbone, FrozenNet) else 2 * each.backbone.macs(side)
            for each in self.networks
        )

    def windows(self, images: ImageDataset, size: tuple[int, int]) -> float:
        """Return how many windows an image has, on average."""
        return (
            float(window_counts(images.sizes, size).mean()) if self.fit == "windows" and len(images) else 1.0
        )


def _is_vit(network: NetworkEncoder) -> bool:
    return not isinstance(network.backbone, FrozenNet) and network.backbone.config.kind == "vit"


def _takes_any_size(network: NetworkEncoder) -> bool:
    if isinstance(network.backbone, FrozenNet):
        return False
    return network.backbone.config.kind in ("vit", "conv") and not network.backbone.config.causal_block


def quickest_precision(encoder: PatchEncoder, asked: str, images: ImageDataset) -> Precision:
    """Return the arithmetic to use: for ``auto``, a half precision if its patches agree with float32's."""
    if asked == "fp32" or not encoder.networks:
        return "fp32"
    wanted: Sequence[Precision] = ("bf16", "fp16") if asked in ("auto", "int8") else (asked,)  # type: ignore[assignment]
    rough = next((form for each in wanted if (form := encoder.with_precision(each)) is not encoder), encoder)
    if asked not in ("auto", rough.precision):
        notify(
            f"The patches of {encoder.name} are not to be had in {asked} here, so it runs in "
            f"{rough.precision}.",
            kind="a lower precision was not used",
        )
    if rough is encoder or asked != "auto":
        return rough.precision
    window = next(encoder.windows(images.sample(1)))[:1]
    patches = (next(each.maps(window))[-1][0].flatten(1).T.cpu().numpy() for each in (rough, encoder))
    agreement = Closeness.of(*patches)
    if not agreement.is_close:
        say(f"{encoder.name} stays in fp32: {rough.precision} is too far from it ({agreement}).")
        return "fp32"
    say(f"{encoder.name} embeds in {rough.precision}, which agrees with fp32 ({agreement}).")
    return rough.precision
