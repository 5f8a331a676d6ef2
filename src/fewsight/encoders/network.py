"""A backbone of ours as a frozen encoder, and its stored form."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError

from fewsight.core.errors import FewsightError
from fewsight.core.messages import progress
from fewsight.core.run_folder import RunFolder
from fewsight.data.image_set import ImageSet
from fewsight.data.scaling import PixelScaling
from fewsight.data.views_input import standardise, unit_images
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.weights import load_strictly, read_tensors, write_tensors

ENCODER = "encoder.safetensors"
SEEN = "seen.safetensors"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# Small batches stay in a CPU's cache; large ones keep an accelerator busy.
_VALUES_AT_ONCE = {"cpu": 2**19, "cuda": 2**24, "mps": 2**22}

Readout = Callable[[Backbone, torch.Tensor], torch.Tensor]
"""What to take from a backbone for a batch of standardised images."""


def input_scaling(scaling: PixelScaling, config: BackboneConfig) -> PixelScaling:
    """The data's own scaling, or with ImageNet's mean and deviation where the recipe asks and bands allow."""
    use_imagenet = config.normalise == "imagenet" and scaling.bands == 3
    return scaling.model_copy(update=_IMAGENET) if use_imagenet else scaling


class NetworkEncoder:
    def __init__(
        self,
        name: str,
        backbone: Backbone,
        scaling: PixelScaling,
        device: torch.device,
        seen: np.ndarray | None = None,
    ) -> None:
        self.name, self.backbone, self.scaling, self.device = (
            name,
            backbone.to(device).eval(),
            scaling,
            device,
        )
        self.seen = np.zeros(0, dtype=np.uint64) if seen is None else seen
        """Digests of the images it was trained on, by which a later test set is checked for leaks."""
        self.parameter_count = sum(parameter.numel() for parameter in backbone.parameters())

    def fingerprint(self) -> str:
        settings = self.backbone.config.model_dump_json() + self.scaling.model_dump_json()
        digest = hashlib.blake2b(settings.encode(), digest_size=16)
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def embed(self, images: ImageSet) -> np.ndarray:
        return self.read_out(images, lambda backbone, batch: backbone.pooled(batch))

    def tokens(self, images: ImageSet) -> np.ndarray:
        return self.read_out(images, lambda backbone, batch: backbone.probe_tokens(batch))

    def read_out(
        self,
        images: ImageSet,
        readout: Readout,
        view: Callable[[torch.Tensor], torch.Tensor] | None = None,
        source_size: int | None = None,
    ) -> np.ndarray:
        """``readout`` of every image, or of a ``view`` cut from it at ``source_size``."""
        config = self.backbone.config
        self.scaling.notify_if_unsuited(images)
        store = images.with_bands(self.backbone.bands).store(source_size or config.size)
        per_image = config.grid**2 * config.width if config.kind == "vit" else config.size**2 * 8
        batch_size = max(4, _VALUES_AT_ONCE[self.device.type] // per_image)
        output = np.zeros((0, self.backbone.width), dtype=np.float32)
        with torch.inference_mode(), progress(f"Embedding with {self.name}", len(store)) as advance:
            for start in range(0, len(store), batch_size):
                rows = np.arange(start, min(start + batch_size, len(store)))
                batch = unit_images(store.take(rows), self.scaling, self.device)
                batch = standardise(batch if view is None else view(batch), self.scaling)
                values = readout(self.backbone, batch).cpu().numpy()
                if start == 0:
                    output = np.empty((len(store), *values.shape[1:]), dtype=np.float32)
                output[rows] = values
                advance(len(rows))
        return output

    def save(self, folder: Path) -> None:
        write_tensors(folder / SEEN, {"digests": torch.from_numpy(self.seen.view(np.int64))}, {})
        description = {"backbone": self.backbone.config.model_dump(), "scaling": self.scaling.model_dump()}
        write_tensors(folder / ENCODER, self.backbone.state_dict(), description)

    @classmethod
    def load(cls, path: str | Path, device: torch.device, name: str | None = None) -> "NetworkEncoder":
        folder = RunFolder.open(path)
        file = folder.path / ENCODER
        if not file.exists():
            is_training = folder.kind in ("run", "pretrain")
            fix = "Repeat its command to finish it." if is_training else "Name an output of run or pretrain."
            raise FewsightError(f"{folder.path} holds no trained encoder. {fix}")
        fix = "Restore it, or train again."
        tensors, description = read_tensors(file, fix)
        try:
            config = BackboneConfig.model_validate(description["backbone"])
            scaling = PixelScaling.model_validate(description["scaling"])
        except (KeyError, ValidationError) as error:
            raise FewsightError(f"The settings in {file} are damaged. {fix}") from error
        backbone = build_backbone(config, scaling.bands, seed=0)
        load_strictly(backbone, tensors, file)
        seen = read_tensors(folder.path / SEEN, fix)[0]["digests"].numpy().view(np.uint64)
        return cls(name or str(path), backbone, scaling, device, seen)


def untrained_encoder(
    name: str, config: BackboneConfig, scaling: PixelScaling, seed: int, device: torch.device
) -> NetworkEncoder:
    return NetworkEncoder(
        name, build_backbone(config, scaling.bands, seed), input_scaling(scaling, config), device
    )
