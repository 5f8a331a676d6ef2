"""From what follows ``--encoder`` to an encoder. Each kind is imported only when it is asked for."""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from fewsight.core.run_folder import MANIFEST
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import BASELINES, Encoder
from fewsight.encoders.gaussian import GaussianEncoder
from fewsight.encoders.pixels import PixelEncoder
from fewsight.encoders.pooling_suffix import split_pooling

if TYPE_CHECKING:
    from fewsight.nn.backbone import BackboneConfig


def load_encoder(
    spec: str | Path,
    *,
    scaling: PixelScaling,
    seed: int = 0,
    device: str = "auto",
    bands: Sequence[int] | None = None,
    backbone: "BackboneConfig | None" = None,
) -> Encoder:
    """``scaling`` is fitted on training images; ours keep their own. ``backbone`` shapes ``random``."""
    spec = str(spec)
    if spec == "pixels":
        return PixelEncoder(scaling)
    if spec == "gaussian":
        return GaussianEncoder(seed)
    if spec == "classical":
        from fewsight.encoders.classical import ClassicalEncoder

        return ClassicalEncoder(scaling, bands)

    from fewsight.core.devices import resolve_device
    from fewsight.encoders.network import NetworkEncoder, untrained_encoder
    from fewsight.nn.backbone import BackboneConfig

    if spec == "random":
        config = backbone or BackboneConfig(kind="conv")
        return untrained_encoder(spec, config, scaling, seed, resolve_device(device))
    if (Path(spec).expanduser() / MANIFEST).exists():
        return NetworkEncoder.load(spec, resolve_device(device))

    from fewsight.encoders.hub.pretrained import load_pretrained

    return load_pretrained(spec, scaling=scaling, bands=bands, device=resolve_device(device))


def encoder_version(spec: str) -> str:
    """Changes with a local model's files. It fetches no weights, but refuses a model that cannot be had."""
    if spec in BASELINES:
        return spec
    name = split_pooling(spec)[0]
    if not (Path(name).expanduser() / MANIFEST).exists():
        from fewsight.encoders.hub.source import find_source

        find_source(name)
    files = sorted(Path(name).expanduser().glob("*.safetensors"))
    return " ".join(_digest(file, file.stat().st_mtime_ns) for file in files) or spec


@cache
def _digest(file: Path, modified: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
