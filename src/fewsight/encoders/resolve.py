"""From what follows ``--encoder`` to an encoder. Each kind is imported only when it is asked for."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fewsight.core.run_folder import MANIFEST
from fewsight.data.scaling import PixelScaling
from fewsight.encoders.base import Encoder
from fewsight.encoders.gaussian import GaussianEncoder
from fewsight.encoders.pixels import PixelEncoder

if TYPE_CHECKING:
    from fewsight.nn.backbone import BackboneConfig

CONTROLS = ("pixels", "random", "gaussian", "classical")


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

    from fewsight.encoders.pretrained import load_pretrained

    return load_pretrained(spec, scaling=scaling, bands=bands, device=resolve_device(device))
