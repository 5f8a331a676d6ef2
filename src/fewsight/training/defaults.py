"""The default recipe: a backbone, views and an optimiser sized to the data, the device and the budget."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fewsight.core.budget import Budget
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.nn.backbone import map_sides
from fewsight.training.cost_model import nominal_flops, probe_label_limit

_IMAGES_TO_INSPECT = 512
_FRAMED_EFFECT = 0.2


@dataclass(frozen=True)
class DataFacts:
    """What the defaults know of the training images."""

    images: int
    side: int
    """The typical shorter side, in pixels."""
    bands: int
    is_framed: bool
    """Whether they are photographs of a subject, and not tiles of a larger field, such as land or tissue."""

    @classmethod
    def of(cls, images: ImageDataset, scaling: PixelScaling) -> "DataFacts":
        """Measure the images, or a sample of them."""
        sample = images.sample(_IMAGES_TO_INSPECT)
        thumbnails = scaling.to_unit(sample.store(16).take(np.arange(len(sample))))
        return cls(
            len(images), int(np.median(images.sizes.min(axis=1))), images.bands, _are_framed(thumbnails)
        )


def _are_framed(thumbnails: np.ndarray) -> bool:
    """Tell whether detail gathers in the middle, as it does in photographs and does not in tiles."""
    detail = np.abs(np.diff(thumbnails, axis=2)).mean(axis=3)
    excess = detail[:, 4:12, 4:11].mean(axis=(1, 2)) / (detail.mean(axis=(1, 2)) + 1e-6) - 1
    return bool(excess.mean() > _FRAMED_EFFECT * excess.std())


class Tier(NamedTuple):
    """One size of network, with the batch and views that go with it."""

    gflop: float
    """The rough cost of each image of a two-view step."""
    batch_size: int
    view_size: int
    stages: tuple[tuple[int, int], ...]
    vit_grid: int
    vit_width: int
    vit_depth: int


_TIERS = (
    Tier(0.08, 64, 32, ((32, 1), (64, 1), (128, 2)), 4, 96, 3),
    Tier(0.25, 128, 40, ((32, 1), (64, 1), (128, 1), (256, 2)), 6, 128, 6),
    Tier(3.0, 256, 64, ((48, 1), (96, 2), (192, 3), (384, 2)), 8, 192, 8),
    Tier(20.0, 256, 128, ((48, 1), (96, 2), (192, 3), (384, 3), (512, 2)), 8, 384, 12),
)
_WIDE_STAGES = ((32, 1), (96, 1), (384, 1))


class Shape(NamedTuple):
    """One size of ``patchnet``, with the least compute and data that it is chosen for."""

    teraflops: float
    images: int
    stages: tuple[tuple[int, int], ...]
    size: int
    view_size: int
    batch_size: int
    stride: int = 2


_LARGEST_SHAPE = Shape(2000, 8000, ((96, 1), (192, 2), (384, 2), (512, 2)), 96, 64, 256)
_FRAMED_SHAPES = (
    Shape(0, 0, ((64, 1), (128, 1), (256, 1)), 64, 32, 64),
    Shape(80, 4000, ((64, 1), (128, 2), (256, 2)), 64, 32, 64),
    _LARGEST_SHAPE,
)
_TILE_SHAPES = (
    Shape(0, 0, ((32, 1), (96, 1), (384, 1)), 64, 16, 128),
    Shape(40, 0, ((32, 1), (96, 1), (384, 1)), 64, 16, 128, stride=1),
    _LARGEST_SHAPE._replace(view_size=40),
)
FEWEST_IMAGES_TO_PROJECT = 500

_FEWEST_EXPOSURES = 500_000
_EPOCHS_WANTED = 100

# A subject has to stay in view, and its lighting is chance. In a tile any part stands for the whole, and
# colour is usually measured, so it is signal.
_FRAMED_VIEWS = {
    "global_area": (0.3, 1.0),
    "brightness": 0.4,
    "contrast": 0.4,
    "saturation": 0.3,
    "hue": 0.03,
    "grey": 0.1,
}
_TILE_VIEWS = {
    "global_area": (0.12, 0.5),
    "local_area": (0.04, 0.12),
    "brightness": 0.1,
    "contrast": 0.1,
    "saturation": 0.1,
    "hue": 0.0,
    "grey": 0.0,
}
_FIXED_TARGET_VIEWS = {"brightness": 0.1, "contrast": 0.1, "saturation": 0.1, "hue": 0.0, "grey": 0.0}


def choose_tier(images: int, device: torch.device, budget: Budget, has_fixed_targets: bool = False) -> Tier:
    """Return the largest network that the budget can train for long enough."""
    affordable = nominal_flops(device, budget) / 1e9
    # Fixed targets take one view in place of two, and teach in a fraction of the exposures.
    exposures = max(_FEWEST_EXPOSURES, _EPOCHS_WANTED * images) / (12 if has_fixed_targets else 1)
    fitting = [tier for tier in _TIERS if tier.gflop * exposures <= affordable]
    return fitting[-1] if fitting else _TIERS[0]


def sized_settings(
    facts: DataFacts, device: torch.device, budget: Budget, given: dict[str, Any], has_fixed_targets: bool
) -> dict[str, Any]:
    """Return defaults that fit around the ``given`` kind of backbone, and any given size, patch or width."""

    def chosen(key: str, default: int) -> int:
        value = given.get(key)
        return value if isinstance(value, int) and value > 0 else default

    if given["backbone.kind"] == "patchnet":
        return _patch_net_settings(facts, device, budget, given, has_fixed_targets)
    tier = choose_tier(facts.images, device, budget, has_fixed_targets)
    views: dict[str, Any] = dict(_FRAMED_VIEWS if facts.is_framed else _TILE_VIEWS)
    # A convolutional net embeds whole images at the magnification of its crops, so it trains on smaller
    # inputs than it later reads. A ViT's positions tie it to one size, so its crops have to be larger.
    is_conv = given["backbone.kind"] == "conv"
    whole_to_crop = (1.25 if facts.is_framed else 2.0) if is_conv else 1.0
    if not is_conv:
        views["global_area"] = (views["global_area"][0], 1.0)
    if has_fixed_targets:
        is_zoomed = is_conv and not facts.is_framed
        whole_to_crop = 1.6 if is_zoomed else 1.0
        views |= _FIXED_TARGET_VIEWS | {"quarter_turns": not facts.is_framed}
        views["global_area"] = (0.25, 0.6) if is_zoomed else (0.6, 1.0)
    patch = chosen("backbone.patch", 8)
    affordable_size = int(min(tier.view_size * whole_to_crop, max(32, facts.side))) // patch * patch
    # timm's architectures mostly shrink their input 32 times.
    smallest_size = 64 if given["backbone.kind"] == "timm" else 4 * patch
    size = chosen("backbone.size", max(affordable_size, smallest_size))
    view_size = min(size, max(16, 8 * round(size / whole_to_crop / 8))) if is_conv else size
    if is_conv and given.get("whiten") and tier is _TIERS[0] and not (facts.is_framed or has_fixed_targets):
        # Whitening makes every feature count, so tiles gain more from many features than from deep ones,
        # and from many steps than from large crops.
        tier = tier._replace(stages=_WIDE_STAGES, batch_size=128)
        view_size = min(size, 16)
        views["global_area"] = tuple(min(1.0, share * (view_size / size) ** 2) for share in (0.64, 2.4))
    # An even grid can be cut into blocks, and a map of at least 2×2 can carry a graph.
    patch = chosen("backbone.patch", _nearest_divisor(max(1, size // 2), size / tier.vit_grid))
    stages = tier.stages[: max(2, view_size.bit_length() - 2)]
    width = chosen("backbone.width", tier.vit_width)
    return {
        "backbone": {
            "size": size,
            "stages": stages,
            "patch": patch,
            "width": width,
            "depth": tier.vit_depth,
            "heads": _nearest_divisor(width, width / (32 if width < 192 else 64)),
        },
        "views": {
            **views,
            "global_size": view_size if is_conv else 0,
            "local_size": max(8, view_size // 2) if is_conv else max(patch, size // 2 // patch * patch, 4),
            "blur": (0.0, 0.0, 0.0),
            "solarise": (0.0, 0.0, 0.0),
        },
        "optim": {
            "name": "muon" if is_conv else "adamw",
            "batch_size": min(tier.batch_size, max(2, facts.images)),
            "lr": (6e-3 if is_conv else 2e-3) / (1 if tier in _TIERS[:2] else 3),
            "lr_scaling": "none",
            "warmup": "5%",
        },
        "probe.bank_limit": probe_label_limit(budget),
    }


def _patch_net_settings(
    facts: DataFacts, device: torch.device, budget: Budget, given: dict[str, Any], has_fixed_targets: bool
) -> dict[str, Any]:
    """Return the defaults of ``conv`` for views and rates, with a ``patchnet``'s own sizes and readout."""
    settings = sized_settings(facts, device, budget, given | {"backbone.kind": "conv"}, has_fixed_targets)
    shapes = _FRAMED_SHAPES if facts.is_framed or has_fixed_targets else _TILE_SHAPES
    teraflops = nominal_flops(device, budget) / 1e12
    shape = [each for each in shapes if each.teraflops <= teraflops and each.images <= facts.images][-1]
    if has_fixed_targets:
        # Its own last layer is then the classifier, and reads the last stage.
        settings["backbone"]["stages"] = shape.stages
        return settings

    asked_size = given.get("backbone.size")
    size = asked_size if isinstance(asked_size, int) else min(shape.size, max(32, 3 * facts.side // 16 * 8))
    settings["backbone"] |= {"size": size, "stages": shape.stages, "stride": shape.stride}

    stages = given.get("backbone.stages", shape.stages)
    readout = [1] * len(stages) if isinstance(stages, list | tuple) else []
    can_project = facts.images >= FEWEST_IMAGES_TO_PROJECT
    is_projected = can_project and (facts.is_framed or "backbone.features" in given)
    if can_project and facts.is_framed and readout:
        # Where things are matters in a photograph. Of four stages, the first is too fine to be worth it.
        grids = (*[0] * len(readout), 3, 3, 2)[-len(readout) :]
        readout = list(map(min, grids, map_sides(size, 2, len(grids))))
    view_size = min(size, shape.view_size, max(16, 8 * round(size / 12)))
    settings["backbone"]["readout"] = readout
    settings["views"] |= {"global_size": view_size, "local_size": max(8, view_size // 2)}
    if not facts.is_framed:
        areas = (min(1.0, share * (view_size / size) ** 2) for share in (0.64, 2.4))
        settings["views"] |= {"global_area": tuple(areas), "quarter_turns": True}
    settings["optim"] |= {"batch_size": min(shape.batch_size, max(2, facts.images)), "lr": 6e-3}
    # A projection has weighted its directions already.
    return settings | {"whiten": 0.0 if is_projected else 1.0}


def _nearest_divisor(number: int, target: float) -> int:
    return min((d for d in range(1, number + 1) if number % d == 0), key=lambda d: abs(d - target))
