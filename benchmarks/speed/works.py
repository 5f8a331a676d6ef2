"""What is compared. Each side makes a job for a stage (warm-up, trial or turn); its ``run`` is timed."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

import fewsight
from benchmarks.harness import RESULTS, data_root
from fewsight.core.devices import has_fast_bf16
from fewsight.data.loading import load_images
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.knn import knn_scores
from fewsight.heads.sgd import SgdLinearHead
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.flops import inference_flops
from fewsight.targets.classes import Classes
from fewsight.training.recipe import Recipe, UserSettings
from fewsight.training.setup import set_up_training

CPU = torch.device("cpu")
QUICKEST = "bf16" if has_fast_bf16(CPU) else "fp32"
_PRECISIONS = list(dict.fromkeys([QUICKEST, "fp32"]))
_CORES = torch.get_num_threads()
_LOADERS = [[_CORES, _CORES], [0, _CORES], [_CORES, max(1, _CORES // 2)]]
"""Loader processes, and threads for the network."""


class Job(NamedTuple):
    run: Callable[[], object]
    items: int
    flops: float = 0.0
    """Matrix work for each item."""
    precision: str = "fp32"


def copied(source: str, count: int, scratch: Path, turn: int = 0) -> Path:
    """A new folder of ``count`` images; other ones for each turn."""
    files = sorted((data_root() / source).rglob("*.*"))
    (folder := scratch / "images").mkdir(parents=True)
    for row in np.random.default_rng(0).permutation(len(files))[turn * count : (turn + 1) * count]:
        shutil.copy(files[row], folder)
    return folder


@dataclass(frozen=True)
class Train:
    """From files to a saved checkpoint. Both sides read and decode, build their model, and train."""

    target: float
    method: str
    source: str
    batches: dict[str, int]
    """In an epoch, at each stage."""
    epochs: int
    recipe: str | None
    settings: dict[str, Any]
    peer_options: dict[str, list[Any]] = field(default_factory=dict)

    def _plan(self, scratch: Path, stage: str) -> tuple[Path, UserSettings, Recipe, int]:
        epochs = self.epochs if stage == "turn" else 1
        folder = copied(self.source, self.batches[stage] * self.settings["optim.batch_size"], scratch)
        # Schedules in epochs would outlast so short a run.
        settings = self.settings | {"optim.warmup": "10%"}
        user_settings = UserSettings.read(self.method, self.recipe, f"{epochs}epochs", overrides=settings)
        # From other files, so that those to be timed are not yet in our cache.
        sample = load_images(copied(self.source, 256, scratch / "sample"))
        recipe = set_up_training(user_settings, sample, None, seed=0, device=CPU).recipe
        return folder, user_settings, recipe, epochs

    def ours(self, scratch: Path, stage: str, turn: int) -> Job:
        folder, user_settings, recipe, epochs = self._plan(scratch, stage)
        flops = 2 * recipe.build_method(build_backbone(recipe.backbone, 3, 0), 0, 0).macs()

        def run() -> None:
            training = set_up_training(user_settings, load_images(folder), None, seed=0, device=CPU)
            done = training.run(scratch / "out").recipe
            assert (done.backbone, done.views) == (recipe.backbone, recipe.views), (
                "The peer has other settings."
            )

        return Job(run, epochs * self.batches[stage] * recipe.optim.batch_size, flops, recipe.optim.precision)

    def peer(self, scratch: Path, stage: str, turn: int, **options: Any) -> Job:
        from benchmarks.speed.with_lightly import train

        folder, _, recipe, epochs = self._plan(scratch, stage)
        items = epochs * self.batches[stage] * recipe.optim.batch_size
        return Job(partial(train, recipe, folder, epochs, scratch / "out.pt", **options), items)


def photographs(count: int, scratch: Path) -> Path:
    """A new folder of detailed JPEGs of 12 megapixels and 4 MB or more: mosaics of ``flowers``."""
    files = sorted((data_root() / "flowers").glob("*/*.jpg"))
    made = RESULTS / "speed" / "photographs"
    made.mkdir(parents=True, exist_ok=True)
    (folder := scratch / "images").mkdir(parents=True)
    for number in range(count):
        if not (file := made / f"{number}.jpg").exists():
            mosaic = Image.new("RGB", (4000, 3000))
            for place, row in enumerate(np.random.default_rng(number).integers(len(files), size=256)):
                mosaic.paste(Image.open(files[row]).resize((250, 188)), (place % 16 * 250, place // 16 * 188))
            mosaic.save(file, quality=93)
            assert file.stat().st_size >= 4e6
        shutil.copy(file, folder)
    return folder


@dataclass(frozen=True)
class Embed:
    """From files to features, loading the model included. The peer is a plain transformers loop in fp32."""

    target: float
    precision: str
    images_a_turn: int
    peer_options: dict[str, list[Any]]
    MODEL: ClassVar = "facebook/dinov2-small"

    def _images(self, scratch: Path, stage: str, turn: int) -> tuple[Path, int]:
        count = {"warm-up": 48, "trial": 32, "turn": self.images_a_turn}[stage]
        return copied("eurosat/test", count, scratch, turn), count

    def ours(self, scratch: Path, stage: str, turn: int) -> Job:
        folder, count = self._images(scratch, stage, turn)
        flops = inference_flops(
            BackboneConfig(kind="vit", size=224, patch=14, width=384, depth=12, heads=6), 3
        )
        options = {"precision": self.precision, "device": "cpu"}
        return Job(partial(fewsight.embed, folder, self.MODEL, scratch / "out.npz", **options), count, flops)

    def peer(self, scratch: Path, stage: str, turn: int, **options: Any) -> Job:
        from benchmarks.speed.plain_loops import embed

        folder, count = self._images(scratch, stage, turn)
        return Job(partial(embed, self.MODEL, folder, scratch / "out.npz", **options), count)


class EmbedAgainstTheRuntime(Embed):
    """The peer is the model as ONNX Runtime's own tool quantises it. That is done beforehand, untimed."""

    def peer(self, scratch: Path, stage: str, turn: int, **options: Any) -> Job:
        from benchmarks.speed.plain_loops import embed_in_runtime, quantised_model

        folder, count = self._images(scratch, stage, turn)
        model = quantised_model(self.MODEL, RESULTS / "speed")
        return Job(
            partial(embed_in_runtime, self.MODEL, model, folder, scratch / "out.npz", **options), count
        )


class EmbedPhotographs(Embed):
    """The peer is a floor: Pillow's ``draft`` of each file on every core, then our network alone."""

    def _images(self, scratch: Path, stage: str, turn: int) -> tuple[Path, int]:
        count = self.images_a_turn if stage == "turn" else 4
        return photographs(count, scratch), count

    def peer(self, scratch: Path, stage: str, turn: int) -> Job:
        from benchmarks.speed.plain_loops import draft_each

        folder, count = self._images(scratch, stage, turn)
        small = scratch / "small"
        small.mkdir()
        for number, picture in enumerate(draft_each(folder)):
            picture.resize((224, 224)).save(small / f"{number}.bmp")

        def run() -> None:
            draft_each(folder)
            fewsight.embed(small, self.MODEL, precision=self.precision, device="cpu")

        return Job(run, count)


def _features(count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Ten overlapping classes. The time of neither probe depends on the values."""
    rng = np.random.default_rng(count)
    labels, centres = rng.integers(10, size=count), np.random.default_rng(0).normal(0, 0.1, (10, width))
    return (rng.normal(size=(count, width)) + centres[labels]).astype(np.float32), labels


class LinearProbe:
    """100 epochs at one rate, on features shaped as ViT-Tiny's of CIFAR-10. An item is an epoch."""

    target = 1.0
    peer_options: ClassVar = {"threads": sorted({1, _CORES})}
    EPOCHS: ClassVar = {"warm-up": 1, "trial": 10, "turn": 100}

    def ours(self, scratch: Path, stage: str, turn: int) -> Job:
        features, labels = _features(50_000, 192)
        queries = _features(10_000, 192)[0]
        epochs = self.EPOCHS[stage]
        train = LabelledFeatures(features, labels, np.arange(len(labels)))
        head = SgdLinearHead(sgd_rates=[0.1], sgd_epochs=epochs)

        def run() -> np.ndarray:
            return head.fit(train, Classes(list("0123456789")), seed=0).scores(queries)

        return Job(run, epochs, 4 * features.size * 10)

    def peer(self, scratch: Path, stage: str, turn: int, threads: int) -> Job:
        from benchmarks.speed.plain_loops import linear_probe

        training, queries, epochs = _features(50_000, 192), _features(10_000, 192)[0], self.EPOCHS[stage]
        return Job(partial(linear_probe, *training, queries, epochs, threads), epochs)


class Knn:
    """The 20 nearest of 100,000 × 384, exactly. An item is a query."""

    target = 1.0
    peer_options: ClassVar = {}
    QUERIES: ClassVar = {"warm-up": 500, "turn": 10_000}

    def ours(self, scratch: Path, stage: str, turn: int) -> Job:
        (bank, labels), queries = _features(100_000, 384), _features(self.QUERIES[stage], 384)[0]
        return Job(partial(knn_scores, bank, labels, queries, 10), len(queries), 2 * bank.size)

    def peer(self, scratch: Path, stage: str, turn: int) -> Job:
        from benchmarks.speed.plain_loops import faiss_neighbours

        bank, queries = _features(100_000, 384)[0], _features(self.QUERIES[stage], 384)[0]
        return Job(partial(faiss_neighbours, bank, queries, 20), len(queries))


def _vit_tiny(target: float, method: str, recipe: str, batches: int, settings: dict[str, Any]) -> Train:
    """At batch 32: at the paper's 256 the peer needs over 20 GB."""
    sizes = {"size": 64, "patch": 8, "width": 192, "depth": 12, "heads": 3}
    settings = (
        {f"backbone.{key}": value for key, value in sizes.items()} | {"optim.batch_size": 32} | settings
    )
    options = {"precision": _PRECISIONS, "fused_attention": [False, True], "loader": _LOADERS[:2]}
    stages = {"warm-up": 1, "trial": batches // 4, "turn": batches}
    return Train(target, method, "tiny-imagenet-200/val/images", stages, 1, recipe, settings, options)


def _small(target: float, method: str, settings: dict[str, Any]) -> Train:
    """The default backbone, views and batch; and AdamW, which the peer has too."""
    settings = {"optim.name": "adamw", "optim.lr": 2e-3, "optim.batch_size": 64} | settings
    stages = {"warm-up": 4, "trial": 40, "turn": 40}
    return Train(
        target,
        method,
        "eurosat/train",
        stages,
        8,
        None,
        settings,
        {"precision": _PRECISIONS, "loader": _LOADERS},
    )


_DINO = {"dino.teacher_temperature_warmup": "10%"}
_IBOT = {
    "views.local_crops": 6,
    "views.local_size": 32,
    "ibot.centre_on": "masked",
    "ibot.teacher_temperature_warmup": "10%",
}
_MAE = {"optim.batch_size": 128, "mae.decoder_width": 128, "mae.decoder_depth": 4, "mae.decoder_heads": 4}
_LIGHTLYS_HEAD = {"dino.hidden": [512, 512], "dino.balance": "centring", "dino.prototypes": 2048}
_EMBED = {"batch_size": [8, 32], "attention": ["sdpa", "eager"], "workers": [0, _CORES]}
_HAS_INT8 = any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))
_AUTO_TARGET = (4 if has_fast_bf16(CPU) else 2) if _HAS_INT8 else 1.6

WORKS: dict[str, Any] = {
    "dino-upsampled": _vit_tiny(1.4, "dino", "dino-tiny-imagenet", 8, _DINO),
    "dino-native": _vit_tiny(1.4, "dino", "dino-tiny-imagenet", 12, _DINO | {"views.upsample_local": False}),
    "simclr-small": _small(3, "simclr", {}),
    "dino-small": _small(2.5, "dino", _LIGHTLYS_HEAD),
    "mae": _vit_tiny(1.3, "mae", "mae-imagenet", 15, _MAE),
    "ibot": _vit_tiny(1.3, "ibot", "ibot-imagenet", 8, _IBOT),
    "embed": Embed(_AUTO_TARGET, "auto", 400, _EMBED),
    "embed-runtime": EmbedAgainstTheRuntime(0.95, "auto", 400, {"batch_size": [1, 8]}),
    "embed-photographs": EmbedPhotographs(1 / 1.2, "auto", 100, {}),
    "embed-fp32": Embed(1.0, "fp32", 160, _EMBED),
    "linear-probe": LinearProbe(),
    "knn": Knn(),
}
