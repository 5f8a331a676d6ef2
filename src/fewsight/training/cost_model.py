"""Turns FLOPs into seconds, and a budget into FLOPs. Every plan's estimate of time is made here.

There are two sources of speed. The *nominal* one is a table, so that equal commands choose equal defaults.
The *measured* one, :class:`Throughput`, is for plans that are stored and have to keep to the clock.
"""

import time
from typing import NamedTuple

import torch

from fewsight.core.budget import Budget
from fewsight.core.devices import has_fast_bf16, synchronise
from fewsight.nn.ops.matmul import linear

NOMINAL_SECONDS = 600
"""A budget that is a count of steps, epochs or images is planned as if it were this long."""
# A CPU's figure is for each core.
_NOMINAL_GFLOPS = {"cpu": 45.0, "mps": 1000.0, "cuda": 10_000.0}
_NOMINAL_CORES = 2
_BF16_GAIN = 2.5
_INT8_GAIN = 2.2
_INT8_GAIN_WITHOUT_ITS_INSTRUCTIONS = 1.3
_INT8_INSTRUCTIONS = ("avx512_vnni", "avx_vnni")
_SPEED_OF_A_RECENT_CORE = 8.5e10
# Wider vectors do not make Python quicker.
_LEAST_SLOWNESS = 0.8

_SECONDS_TO_MEASURE = 0.3
# A network's forward pass reaches about this share of the speed of bare matrix products.
_NETWORK_EFFICIENCY = 0.72
# Resizing and copying an image cost about as much as 15 MFLOP and a twentieth of the network.
_FLOPS_TO_LOAD_AN_IMAGE = 1.5e7
_LOADING_OVERHEAD = 1.05
# A training step reaches about this share of a forward pass's speed, and each image's views take time too.
_TRAINING_EFFICIENCY = 0.6
_SECONDS_FOR_AN_IMAGES_VIEWS = {"cpu": 4e-4, "mps": 1e-4, "cuda": 2e-5}
# Training on one view of an image takes as long as embedding this many images.
_EMBEDDINGS_PER_TRAINED_VIEW = 4.5
# A logistic probe takes as long as this many FLOPs, for each output and pair of images.
_FLOPS_TO_FIT_A_PROBE = 2000

# The probes run on the CPU. This many labels for each second of a budget take under a third of it.
_PROBE_LABELS_PER_SECOND = 100
FEWEST_PROBE_LABELS = 2000
"""Time never limits the probes to fewer labelled images than this, unless the network is a large one."""
_FEWEST_PROBE_LABELS_OF_A_LARGE_NETWORK = 500
# An image is scored before and after training, in float32, which may take twice as long.
_PASSES_TO_SCORE = 4
_SHARE_TO_SCORE = 0.2
# Fine-tuning should have time for this many forward passes for each image, counting the backward work.
_PASSES_TO_FINE_TUNE = 40
_MOST_IMAGES_COUNTED = 2000


class TeacherShares(NamedTuple):
    """The shares of the time that a teacher may take to embed the training images."""

    wanted: float
    """Its input is made smaller to keep within this."""
    most: float
    """Beyond this, it leaves images out."""


TEACHER_SHARES_OF_A_BUDGET = TeacherShares(0.3, 0.5)
"""These are shares of :func:`nominal_flops`, where one training has the whole budget."""
TEACHER_SHARES_OF_A_SEARCH = TeacherShares(0.25, 0.375)
"""These are shares of the measured time that a search has left, which other candidates also draw on."""


def nominal_flops(device: torch.device, budget: Budget) -> float:
    """Return the FLOPs that a budget buys. A count buys ten minutes, on any CPU as on two plain cores."""
    per_second = 1e9 * _NOMINAL_GFLOPS[device.type]
    if device.type == "cpu" and budget.is_time:
        per_second *= torch.get_num_threads() * (_BF16_GAIN if has_fast_bf16(device) else 1)
    elif device.type == "cpu":
        per_second *= _NOMINAL_CORES
    return per_second * _nominal_seconds(budget)


def _nominal_seconds(budget: Budget) -> float:
    return budget.amount if budget.is_time else NOMINAL_SECONDS


def probe_label_limit(budget: Budget) -> int:
    """Return the most labelled images that the probes have time for, or 0 for no limit."""
    if not budget.is_time:
        return 0
    return max(FEWEST_PROBE_LABELS, int(budget.amount * _PROBE_LABELS_PER_SECOND))


def probe_label_limit_for(flops: float, device: torch.device, budget: Budget) -> int:
    """Return :func:`probe_label_limit` for a pretrained network that takes ``flops`` for each image."""
    affordable = int(_SHARE_TO_SCORE * nominal_flops(device, budget) / (_PASSES_TO_SCORE * flops))
    return min(max(_FEWEST_PROBE_LABELS_OF_A_LARGE_NETWORK, affordable), probe_label_limit(budget))


def affordable_flops_to_fine_tune(
    images: int, test_images: int, device: torch.device, budget: Budget
) -> float:
    """Return the most FLOPs that one forward pass may take, if the budget is to train and score a network."""
    passes_to_train = _PASSES_TO_FINE_TUNE * min(images, _MOST_IMAGES_COUNTED)
    passes_to_score = _PASSES_TO_SCORE * test_images / _SHARE_TO_SCORE
    return nominal_flops(device, budget) / (passes_to_train + passes_to_score)


class Throughput(NamedTuple):
    """The FLOPs that a network does in a second on one device, and the times that follow."""

    fastest: float
    """At the precision of training: bfloat16 where the hardware has it."""
    fp32: float
    """In float32."""

    @classmethod
    def measure(cls, device: torch.device) -> "Throughput":
        """Time matrix products on ``device``, for under a second."""
        fp32 = _measured_speed(device, torch.float32)
        return cls(_measured_speed(device, torch.bfloat16) if has_fast_bf16(device) else fp32, fp32)

    @classmethod
    def nominal(cls, device: torch.device, budget: Budget) -> "Throughput":
        """Return the speed in the table, which is the same whenever it is asked for."""
        speed = nominal_flops(device, budget) / _nominal_seconds(budget)
        return cls(speed, speed)

    def embedding_seconds(self, flops: float, images: float, in_fp32: bool = False) -> float:
        """Return the time to embed ``images`` with a network that takes ``flops`` for each."""
        work = images * (_LOADING_OVERHEAD * flops + _FLOPS_TO_LOAD_AN_IMAGE)
        return work / (self.fp32 if in_fp32 else self.fastest)

    def exposures_within(self, seconds: float, flops: float, views: int) -> float:
        """Return how many images a training sees in ``seconds``, knowing only a forward pass's ``flops``."""
        return seconds / self.embedding_seconds(flops, _EMBEDDINGS_PER_TRAINED_VIEW * views)

    def training_seconds(self, flops: float, exposures: int, device: torch.device) -> float:
        """Return the time of a whole training whose steps are known to take ``flops`` in all."""
        arithmetic = flops / self.fastest / _TRAINING_EFFICIENCY
        return arithmetic + exposures * _SECONDS_FOR_AN_IMAGES_VIEWS[device.type]

    def probe_seconds(self, fits: int, images: int, outputs: int) -> float:
        """Return the time to fit this many logistic probes to a few ``images``."""
        return fits * _FLOPS_TO_FIT_A_PROBE * images**2 * outputs / self.fp32


def int8_speed(throughput: Throughput) -> float:
    """Return the FLOPs a second to expect of a ViT in int8 on this processor."""
    has_dot_products = any(map(torch.cpu.get_capabilities().get, _INT8_INSTRUCTIONS))
    return throughput.fp32 * (_INT8_GAIN if has_dot_products else _INT8_GAIN_WITHOUT_ITS_INSTRUCTIONS)


def core_slowness(throughput: Throughput, device: torch.device) -> float:
    """Return how many times as long as on a recent core a command's fixed costs are likely to take."""
    if device.type != "cpu":
        return 1.0
    return max(_LEAST_SLOWNESS, _SPEED_OF_A_RECENT_CORE * torch.get_num_threads() / throughput.fp32)


def _measured_speed(device: torch.device, dtype: torch.dtype) -> float:
    """Time the widest layer of a small ViT."""
    rows = 1024 if device.type == "cpu" else 16_384
    x = torch.full((rows, 384), 0.01, dtype=dtype, device=device)
    weight = torch.full((1536, 384), 0.01, dtype=dtype, device=device)
    durations: list[float] = []
    while len(durations) < 3 or sum(durations[1:]) < _SECONDS_TO_MEASURE:
        started = time.perf_counter()
        linear(x, weight)
        synchronise(device)
        durations.append(time.perf_counter() - started)
    median = sorted(durations)[len(durations) // 2]
    return _NETWORK_EFFICIENCY * 2 * x.numel() * len(weight) / median
