"""A backbone of ours as a frozen encoder, and its stored form."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from fewsight.core.config import identity
from fewsight.core.devices import has_fast_bf16
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress
from fewsight.core.plugins import HOW_TO_LOAD
from fewsight.core.recipe_files import read_recipe
from fewsight.core.run_folder import RunFolder
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.tensors import standardise, unit_images
from fewsight.encoders.shrinking_batches import ShrinkingBatches
from fewsight.nn.backbone import BUILT_IN_KINDS, NETWORKS, Backbone, BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.weights import load_strictly, read_tensors, write_tensors
from fewsight.nn.whitening import blank_whitening, fit_whitening

ENCODER = "encoder.safetensors"
SEEN = "seen.safetensors"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_WHITENING = "whitening"
IMAGES_TO_WHITEN_ON = 4000
# Small batches stay in a CPU's cache; large ones keep an accelerator busy.
_VALUES_AT_ONCE = {"cpu": 2**19, "cuda": 2**24, "mps": 2**22}

Readout = Callable[[Backbone, torch.Tensor], torch.Tensor]
"""What to take from a backbone for a batch of standardised images."""


def input_scaling(scaling: PixelScaling, config: BackboneConfig) -> PixelScaling:
    """The data's own scaling, or with ImageNet's mean and deviation where the recipe asks and bands allow."""
    use_imagenet = config.normalise == "imagenet" and scaling.bands == 3
    return scaling.model_copy(update=IMAGENET) if use_imagenet else scaling


@dataclass(frozen=True, eq=False)
class NetworkEncoder:
    name: str
    backbone: Backbone
    scaling: PixelScaling
    device: torch.device
    seen: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.uint64))
    """Digests of the images it was trained on, by which a later test set is checked for leaks."""
    whitening: nn.Linear | None = None
    outside: tuple[str, ...] = ()
    """The released models that it started from or was taught by."""
    whitening_power: float = 0.0
    is_cached: bool = True
    """False for one of the many encoders of a study, whose features would only fill the cache."""
    used_labels: bool = False
    """Whether it, its start or its teacher learned from the labels of any ``seen`` image."""

    def __post_init__(self) -> None:
        self.network().to(self.device).eval()

    def network(self) -> nn.ModuleDict:
        return nn.ModuleDict(
            {"backbone": self.backbone} | ({_WHITENING: self.whitening} if self.whitening else {})
        )

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network().parameters())

    def pooled(self, batch: torch.Tensor) -> torch.Tensor:
        """The features of standardised images [B, C, S, S]."""
        features = self.backbone.pooled(batch)
        return features if self.whitening is None else self.whitening(features)

    def whitened(self, images: ImageDataset, power: float) -> "NetworkEncoder":
        """With whitening fitted on a sample of ``images``; with none if ``power`` is 0."""
        plain = replace(self, whitening=None, whitening_power=0.0)
        if not power:
            return plain
        sample = images.sample(IMAGES_TO_WHITEN_ON)
        seen = np.union1d(self.seen, sample.content_hashes)
        return replace(
            self, whitening=fit_whitening(plain.embed(sample), power), whitening_power=power, seen=seen
        )

    def quick(self) -> "NetworkEncoder":
        """A bfloat16 copy where that is faster, for features to learn from: they are a few percent off."""
        if self.whitening is not None or not has_fast_bf16(self.device):
            return self
        return replace(self, backbone=copy.deepcopy(self.backbone).bfloat16())

    def fingerprint(self) -> str:
        """Rests on resolved values and explicit versions, so a new setting at its default changes nothing.

        How images are read is no part of it; the fingerprint of their pixels covers that.
        """
        statistics = self.scaling.model_dump(include={"low", "high", "mean", "std"})
        as_json = TypeAdapter(dict).dump_json
        digest = hashlib.sha256(as_json(identity(self.backbone.config)) + as_json(statistics))
        digest.update("".join(self.backbone.code.values()).encode())
        if self.backbone.version > 1:
            digest.update(f"version {self.backbone.version}".encode())
        for tensor in self.network().state_dict().values():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:32]

    def embed(self, images: ImageDataset) -> np.ndarray:
        return self.read_out(images, lambda _, batch: self.pooled(batch))

    def tokens(self, images: ImageDataset) -> np.ndarray:
        return self.read_out(images, lambda backbone, batch: backbone.probe_tokens(batch))

    def read_out(
        self,
        images: ImageDataset,
        readout: Readout,
        view: Callable[[torch.Tensor], torch.Tensor] | None = None,
        source_size: int | None = None,
    ) -> np.ndarray:
        """``readout`` of every image, or of a ``view`` cut from it at ``source_size``."""
        config = self.backbone.config
        images = self.scaling.adapt(images).with_bands(self.backbone.bands)
        store = images.store(source_size or config.size)
        per_image = config.grid**2 * config.width if config.kind == "vit" else config.size**2 * 8
        batch_size = max(4, _VALUES_AT_ONCE[self.device.type] // per_image)
        dtype = next(self.backbone.parameters()).dtype
        output = np.zeros((0, self.backbone.width), dtype=np.float32)

        def encode(rows: np.ndarray) -> np.ndarray:
            batch = unit_images(store.take(rows), self.scaling, self.device)
            batch = standardise(batch if view is None else view(batch), self.scaling)
            return readout(self.backbone, batch.to(dtype)).float().cpu().numpy()

        encode_in_parts = ShrinkingBatches(encode, batch_size)
        with torch.inference_mode(), progress(f"Embedding with {self.name}", len(store)) as advance:
            for start in range(0, len(store), batch_size):
                rows = np.arange(start, min(start + batch_size, len(store)))
                values = encode_in_parts(rows)
                if start == 0:
                    output = np.empty((len(store), *values.shape[1:]), dtype=np.float32)
                output[rows] = values
                advance(len(rows))
        return output

    def save(self, folder: Path) -> None:
        content_hashes = torch.from_numpy(self.seen.view(np.int64))
        write_tensors(folder / SEEN, {"digests": content_hashes}, {"used_labels": self.used_labels})
        description = {"backbone": self.backbone.config.model_dump(), "scaling": self.scaling.model_dump()}
        description |= {"code": dict(self.backbone.code)} if self.backbone.code else {}
        tensors = self.backbone.state_dict()
        if self.whitening is not None:
            tensors |= self.whitening.state_dict(prefix=f"{_WHITENING}.")
        write_tensors(
            folder / ENCODER, tensors, description | {"outside": self.outside, "whiten": self.whitening_power}
        )

    @classmethod
    def load(cls, path: str | Path, device: torch.device, name: str | None = None) -> "NetworkEncoder":
        folder = RunFolder.open(path)
        folder.check_model_files()
        if not (folder.path / ENCODER).exists():
            is_training = folder.kind in ("run", "pretrain")
            fix = "Repeat its command to finish it." if is_training else "Name an output of run or pretrain."
            raise FewsightError(f"{folder.path} holds no trained encoder. {fix}")
        return cls.read(folder.path, device, name or str(path))

    @classmethod
    def read(cls, folder: Path, device: torch.device, name: str) -> "NetworkEncoder":
        file, fix = folder / ENCODER, "Restore it, or train again."
        tensors, description = read_tensors(file, fix)
        try:
            if (kind := description["backbone"]["kind"]) not in BUILT_IN_KINDS and kind not in NETWORKS:
                raise FewsightError(
                    f"The encoder in {folder} has the backbone '{kind}', which is not registered. An output "
                    f"folder holds no code: {HOW_TO_LOAD}."
                )
            config = BackboneConfig.model_validate(description["backbone"])
            scaling = PixelScaling.model_validate(description["scaling"])
        except (KeyError, TypeError, ValidationError) as error:
            raise FewsightError(f"The settings in {file} are damaged. {fix}") from error
        backbone = build_backbone(config, scaling.bands, seed=0)
        if description.get("code", {}) != backbone.code:
            notify(
                f"The code of {kind} has changed since {name} was trained, so its features may have too.",
                kind="a plugin's code has changed",
            )
        extra = {
            key.partition(".")[2]: tensors.pop(key) for key in list(tensors) if key.startswith(_WHITENING)
        }
        load_strictly(backbone, tensors, file)
        if (whitening := blank_whitening(backbone.width) if extra else None) is not None:
            load_strictly(whitening, extra, file)
        seen = read_tensors(folder / SEEN, fix)[0]["digests"].numpy().view(np.uint64)
        return cls(
            name,
            backbone,
            scaling,
            device,
            seen,
            whitening,
            tuple(description["outside"]),
            description["whiten"],
            used_labels=learned_from_labels(folder),
        )


def learned_from_labels(folder: Path) -> bool:
    """Return whether the encoder in ``folder``, its start or its teacher was trained on labels."""
    _, description = read_tensors(folder / SEEN, "Restore it, or train again.")
    if "used_labels" in description:
        return bool(description["used_labels"])
    # Release 0.1.0 did not record it. Its recipe tells, and a study's encoder has a head if it used labels.
    if not (folder / "recipe.toml").is_file():
        return (folder / "head.safetensors").is_file()
    settings = read_recipe(folder / "recipe.toml")
    return settings.get("method") == "supervised" or bool(settings.get("distil.label_weight"))


def untrained_encoder(
    name: str, config: BackboneConfig, scaling: PixelScaling, seed: int, device: torch.device
) -> NetworkEncoder:
    return NetworkEncoder(
        name, build_backbone(config, scaling.bands, seed), input_scaling(scaling, config), device
    )
