"""Any encoder, with whatever it has to take from the images: what ``embed`` and the Python wrappers share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.wording import counted, examples
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import Encoder
from fewsight.encoders.loading import load_encoder
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import untrained_backbone


def fitted_encoder(
    encoder: str | Path,
    images: ImageDataset,
    request: UserSettings,
    bands: Sequence[int] | None,
    seed: int,
    device: str,
) -> tuple[Encoder, PixelScaling]:
    """Also the scaling that was fitted, on the training images. ``request`` shapes ``random``."""
    training = images.subset([row for row, split in enumerate(images.splits) if split in (None, "train")])
    scaling = PixelScaling.fit(training if len(training) else images)
    backbone = (
        untrained_backbone(request, images, scaling, resolve_device(device)) if encoder == "random" else None
    )
    loaded = load_encoder(encoder, scaling=scaling, seed=seed, device=device, bands=bands, backbone=backbone)
    return loaded, scaling


def every_image(data: Any) -> ImageDataset:
    """For callers that pair rows with labels of their own, where leaving an image out would shift them."""
    if tuple(getattr(data, "shape", ()))[1:] == (1,):
        data = (data.to_numpy() if hasattr(data, "to_numpy") else data)[:, 0]
    images = load_images(data)
    if images.skipped and not isinstance(data, str | Path):
        reasons = [f"{skip.path} ({skip.reason})" for skip in images.skipped]
        raise FewsightError(
            f"{counted(len(reasons), 'image')} cannot be used: {examples(reasons, separator='; ')}. Every "
            "image needs its row, so leave these out, with their labels."
        )
    return images
