"""The file in which an output folder stores a network: its weights, and the settings that rebuild it."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.plugins import HOW_TO_LOAD
from fewsight.core.run_folder import ENCODER_WEIGHTS_FILE
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.preprocessing import Crop, Preprocessing, checked_fit
from fewsight.nn.backbone import BUILT_IN_KINDS, NETWORKS, Backbone, BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.weights import load_strictly, read_tensors, write_tensors
from fewsight.nn.whitening import blank_whitening

_WHITENING = "whitening."


class StoredNetwork(NamedTuple):
    """All that the file holds."""

    backbone: Backbone
    preprocessing: Preprocessing
    pretrained_sources: tuple[str, ...]
    whitening: nn.Linear | None
    whitening_power: float


def write_network(folder: Path, network: StoredNetwork) -> None:
    """Write the file into an output folder."""
    backbone = network.backbone
    preprocessing = network.preprocessing
    description: dict[str, Any] = {
        "backbone": backbone.config.model_dump(),
        "scaling": preprocessing.scaling.model_dump(),
        "fit": preprocessing.fit,
        "crop": preprocessing.crop and preprocessing.crop.model_dump(),
        "outside": network.pretrained_sources,
        "whiten": network.whitening_power,
    }
    if backbone.code:
        description["code"] = dict(backbone.code)
    tensors = backbone.state_dict()
    if network.whitening is not None:
        tensors |= network.whitening.state_dict(prefix=_WHITENING)
    write_tensors(folder / ENCODER_WEIGHTS_FILE, tensors, description)


def read_network(folder: Path) -> StoredNetwork:
    """Read the file of an output folder. That of release 0.1.0 names no fit, and stretched its images."""
    file = folder / ENCODER_WEIGHTS_FILE
    fix = "Restore it, or train again."
    tensors, description = read_tensors(file, fix)
    try:
        _check_is_registered(description["backbone"]["kind"], folder)
        config = BackboneConfig.model_validate(description["backbone"])
        crop = description.get("crop")
        preprocessing = Preprocessing(
            size=(config.size, config.size),
            scaling=PixelScaling.model_validate(description["scaling"]),
            fit=checked_fit(description.get("fit")),
            crop=crop and Crop.model_validate(crop),
        )
        pretrained_sources = tuple(description["outside"])
        whitening_power = description["whiten"]
    except (KeyError, TypeError, ValidationError) as error:
        raise FewsightError(f"The settings in {file} are damaged. {fix}") from error
    backbone = build_backbone(config, preprocessing.scaling.bands, seed=0)
    if description.get("code", {}) != backbone.code:
        notify(
            f"The code of {config.kind} has changed since {folder} was trained, so its features may have "
            "too.",
            kind="a plugin's code has changed",
        )
    whitening = None
    whitening_keys = [key for key in tensors if key.startswith(_WHITENING)]
    if whitening_keys:
        whitening = blank_whitening(backbone.width)
        load_strictly(
            whitening, {key.removeprefix(_WHITENING): tensors.pop(key) for key in whitening_keys}, file
        )
    load_strictly(backbone, tensors, file)
    return StoredNetwork(backbone, preprocessing, pretrained_sources, whitening, whitening_power)


def _check_is_registered(kind: str, folder: Path) -> None:
    if kind not in BUILT_IN_KINDS and kind not in NETWORKS:
        raise FewsightError(
            f"The encoder in {folder} has the backbone '{kind}', which is not registered. An output folder "
            f"holds no code: {HOW_TO_LOAD}."
        )
