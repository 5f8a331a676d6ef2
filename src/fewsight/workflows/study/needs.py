"""Estimates of the disk, memory and GPU time that a study's cells take. They need none of its data.

``docs/studies.md`` states what is assumed. No GPU has been measured.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fewsight.core.numbers import bytes_in_words
from fewsight.curation.hierarchy import CurationConfig, default_levels
from fewsight.data import limits
from fewsight.data.suites.published import SUITES
from fewsight.encoders.base import BASELINES, DEFAULT_MODELS
from fewsight.evaluation.scorer import COPIES_OF_TOKENS, PROTOCOLS
from fewsight.training.defaults import DataFacts
from fewsight.training.recipe import Recipe
from fewsight.workflows.study.result import Needs
from fewsight.workflows.study.sources import named_task
from fewsight.workflows.study.spec import CellOptions, Evaluation

# An A100 peaks at 312 TFLOP/s in bfloat16 and 19.5 in float32. Large trainings reach about a third.
_MIXED_FLOPS_AN_HOUR = 100e12 * 3600
_FP32_FLOPS_AN_HOUR = 15e12 * 3600
_WIDTH_AT_FULL_SPEED = 768
"""A narrower ViT waits on memory, about in proportion."""
_SPEED_OF_CONV_OVER_VIT = 0.5

# A pretrained encoder is taken for a ViT-B at 224 pixels, so that nothing is downloaded to tell.
_FROZEN_FLOPS = 4e10
_FROZEN_WIDTH = 768
_FROZEN_BYTES = 350e6

_BYTES_OF_A_PROCESS = 1.5e9
# From benchmarks/streaming.py, with room for a label and a group.
_MEMORY_FOR_A_ROW = 350
_MEMORY_TO_SEARCH_A_ROW = 1000
_CACHE_FOR_A_ROW = 400
_CACHE_TO_SEARCH_A_ROW = 32 * 32 * 3
_BYTES_OF_A_SEEN_IMAGE = 50
_COPIES_OF_PROBE_FEATURES = 3
_ASSUMED_SCORED_IMAGES = 10_000
_ACTIVATIONS_OF_CONV_OVER_VIT = 8


class CellNeeds(NamedTuple):
    """What one cell takes. Sizes are in bytes."""

    gpu_hours: float
    kept: float
    """On disk for good."""
    passing: float
    """On disk while it runs."""
    memory: float
    gpu_memory: float
    images: int
    """Of its whole data."""
    cached: dict[object, float]
    """What it needs in the cache, by keys that cells share."""
    decoded: dict[object, float]
    """The same for its decoded images, which it can do without."""
    choosing_hours: dict[object, float]
    """The same for the GPU time of embedding and clustering its pool."""


class ScoredSet(NamedTuple):
    """Labelled images on which a cell is scored by one protocol."""

    name: str
    images: int
    protocol: str


def scored_sets(
    evaluation: Evaluation, options: CellOptions, own: int, found: dict[str, int]
) -> list[ScoredSet]:
    """Return an evaluation's sets, at the sizes that were ``found`` by name, or else the published ones."""
    name = evaluation.data or options.data
    if found:
        sizes = found
    elif evaluation.suite in SUITES or named_task(name):
        tasks = SUITES[evaluation.suite].tasks if evaluation.suite in SUITES else [named_task(name)]
        sizes = {
            task.name: (task.train or _ASSUMED_SCORED_IMAGES) + (task.test or 0)
            for task in tasks
            if task and (task.name in evaluation.tasks or not evaluation.tasks)
        }
    else:
        sizes = {name: own if name == options.data and not evaluation.suite else _ASSUMED_SCORED_IMAGES}
    return [
        ScoredSet(name, size, protocol) for name, size in sizes.items() for protocol in evaluation.protocol
    ]


def training_footprint(
    recipe: Recipe,
    options: CellOptions,
    facts: DataFacts,
    images: int,
    flops: float,
    points: int,
    scored: Sequence[ScoredSet],
    curation: CurationConfig | None,
) -> CellNeeds:
    """Estimate a cell that trains on so many ``images``, and is scored at so many ``points``."""
    method = recipe.meta_method(facts.bands, 1)
    backbone = method.student
    size = recipe.backbone.size
    weights = 4 * sum(each.numel() for each in method.parameters())
    trained = 4 * sum(each.numel() for each in method.parameters() if each.requires_grad)
    encoder = 4 * sum(each.numel() for each in backbone.parameters())
    checkpoint = weights + 2 * trained

    # A block of a ViT keeps 34 bytes for each value of a token, and trains on it with 36 times its width in
    # multiply-adds: "Reducing Activation Recomputation in Large Transformer Models".
    activations = method.macs() / backbone.token_width * recipe.optim.batch_size
    speed = _MIXED_FLOPS_AN_HOUR * min(1, backbone.token_width / _WIDTH_AT_FULL_SPEED)
    if recipe.backbone.kind != "vit":
        activations *= _ACTIVATIONS_OF_CONV_OVER_VIT
        speed *= _SPEED_OF_CONV_OVER_VIT

    def feature_bytes(each: ScoredSet, layer: str) -> float:
        widths = {"last4": 4 * backbone.width, "tokens": backbone.token_count(size) * backbone.token_width}
        is_read = (PROTOCOLS[each.protocol].layer if each.protocol in PROTOCOLS else "pooled") == layer
        return 4 * each.images * widths.get(layer, backbone.width) * is_read

    pooled = [feature_bytes(each, "pooled") + feature_bytes(each, "last4") for each in scored]
    tokens = COPIES_OF_TOKENS * max(feature_bytes(each, "tokens") for each in scored)
    scoring_flops = 2 * backbone.macs(size) * sum(each.images for each in scored) * points

    rows = {options.data: facts.images} | {
        each.name: each.images for each in scored if each.images != facts.images
    }
    cached: dict[object, float] = {name: _cache_for(count) for name, count in rows.items()}
    choosing_hours: dict[object, float] = {}
    for name in filter(None, (options.curate_by if curation else "", recipe.probe.diversity)):
        # They lie once under each image's key, and once as a matrix.
        cached[options.data, name] = 2 * 4 * _FROZEN_WIDTH * facts.images
        choosing_hours[options.data, name] = _FROZEN_FLOPS * facts.images / _FP32_FLOPS_AN_HOUR
    if curation:
        choosing_hours[options.data, curation] = (
            _clustering_flops(curation, facts.images) / _FP32_FLOPS_AN_HOUR
        )
    side = recipe.views.source_size
    return CellNeeds(
        gpu_hours=flops / speed + scoring_flops / _FP32_FLOPS_AN_HOUR,
        kept=points * (encoder + _BYTES_OF_A_SEEN_IMAGE * images),
        passing=(2 + len(options.branches)) * checkpoint + tokens + 2 * max(pooled),
        memory=_memory_for(sum(rows.values())) + checkpoint + _COPIES_OF_PROBE_FEATURES * max(pooled),
        gpu_memory=checkpoint + trained + activations,
        images=facts.images,
        cached=cached,
        decoded={(options.data, side): images * side**2 * facts.bands},
        choosing_hours=choosing_hours,
    )


def frozen_footprint(options: CellOptions, images: int) -> CellNeeds:
    """Estimate a cell that only embeds so many images with frozen encoders."""
    names = [name for name in options.frozen_encoders or DEFAULT_MODELS if name not in BASELINES]
    return CellNeeds(
        gpu_hours=len(names) * _FROZEN_FLOPS * images / _FP32_FLOPS_AN_HOUR,
        kept=0,
        passing=0,
        memory=_memory_for(images)
        + 2 * _FROZEN_BYTES
        + _COPIES_OF_PROBE_FEATURES * 4 * _FROZEN_WIDTH * images,
        gpu_memory=4 * _FROZEN_BYTES,
        images=images,
        cached={options.data: _cache_for(images), **dict.fromkeys(names, _FROZEN_BYTES)},
        decoded={},
        choosing_hours={},
    )


def _memory_for(images: int) -> float:
    is_searched = images <= limits.IMAGES_SEARCHED_BY_KEYPOINTS
    return _BYTES_OF_A_PROCESS + images * (_MEMORY_FOR_A_ROW + _MEMORY_TO_SEARCH_A_ROW * is_searched)


def _cache_for(images: int) -> float:
    return images * (
        _CACHE_FOR_A_ROW + _CACHE_TO_SEARCH_A_ROW * (images <= limits.IMAGES_SEARCHED_BY_KEYPOINTS)
    )


def _clustering_flops(config: CurationConfig, images: int) -> float:
    """Return the most that the first level takes. The levels above it are far smaller."""
    clusters = (config.levels or default_levels(images))[0]
    fitted = min(images, config.fit_per_cluster * clusters or images)
    return 2 * _FROZEN_WIDTH * clusters * (config.iterations * fitted + images)


def needs_of(footprints: Sequence[CellNeeds]) -> Needs:
    """Add up cells that run one after another."""

    def shared(field: str) -> float:
        largest: dict[object, float] = {}
        for each in footprints:
            for key, amount in getattr(each, field).items():
                largest[key] = max(amount, largest.get(key, 0))
        return sum(largest.values())

    return Needs(
        gpu_hours=sum(each.gpu_hours for each in footprints) + shared("choosing_hours"),
        choosing_gpu_hours=shared("choosing_hours"),
        disk=round(
            sum(each.kept for each in footprints)
            + max(each.passing for each in footprints)
            + shared("cached")
        ),
        decoded_disk=round(shared("decoded")),
        memory=round(max(each.memory for each in footprints)),
        gpu_memory=round(max(each.gpu_memory for each in footprints)),
        images=max(each.images for each in footprints),
    )


def needs_in_words(needs: Needs) -> str:
    """Say what a study needs, a line for each resource."""
    hours = f"GPU time: {_hours_in_words(needs.gpu_hours)} on an A100"
    if needs.choosing_gpu_hours >= 0.01:
        hours += f", of which at most {_hours_in_words(needs.choosing_gpu_hours)} embed and cluster the pool"
    disk = f"Disk: {_size_in_words(needs.disk)} beside the data"
    if needs.decoded_disk:
        disk += f". Decoded images take {_size_in_words(needs.decoded_disk)} more, or else are streamed"
    lines = [
        hours,
        disk,
        f"Memory: {_size_in_words(needs.memory)} for each process, and {_size_in_words(needs.gpu_memory)} "
        "over the GPUs of the largest cell",
    ]
    if needs.images > limits.IMAGES_SEARCHED_BY_KEYPOINTS:
        lines.append(
            f"Among {needs.images:,} images, only the copies that were not moved or cropped are found"
        )
    return "\n".join(["Rough estimates, from sizes alone:", *(f"  {line}." for line in lines)])


def _two_digits(number: float) -> float:
    return round(number, 1 - math.floor(math.log10(number))) if number else 0


def _hours_in_words(hours: float) -> str:
    return "under 0.01 hours" if hours < 0.01 else f"{_two_digits(hours):,g} hours"


def _size_in_words(size: float) -> str:
    return bytes_in_words(_two_digits(size))
