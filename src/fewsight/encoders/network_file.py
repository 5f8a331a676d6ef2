"""The file in which an output folder stores a network: its weights, and the settings that rebuild it."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.core.messages import notify
from fewsight.core.plugins import HOW_TO_LOAD
from fewsight.core.run_folder import ENCODER_WEIGHTS_FILE
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.preprocessing import Crop, Preprocessing, checked_fit
from fewsight.nn.backbone import BUILT_IN_KINDS, NETWORKS, Backbone, BackboneConfig
from fewsight.nn.build import empty_backbone
from fewsight.nn.weights import load_strictly, read_tensors, write_tensors
from fewsight.nn.whitening import blank_whitening

_WHITENING = "whitening."
_REFERENCE_CONTRASTS = (0.25, 1.0, 4.0)
# Far above what another processor's rounding does, as a share of the largest feature.
_REFERENCE_TOLERANCE = 1e-4


class StoredNetwork(NamedTuple):
    """All that the file holds."""

    backbone: Backbone
    preprocessing: Preprocessing
    pretrained_sources: tuple[str, ...]
    whitening: nn.Linear | None
    whitening_power: float
    has_changed: bool = False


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
        description["reference_features"] = _reference_features(backbone).tolist()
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
    backbone = empty_backbone(config, preprocessing.scaling.bands)
    whitening = None
    whitening_keys = [key for key in tensors if key.startswith(_WHITENING)]
    if whitening_keys:
        whitening = blank_whitening(backbone.width)
        load_strictly(
            whitening, {key.removeprefix(_WHITENING): tensors.pop(key) for key in whitening_keys}, file
        )
    load_strictly(backbone, tensors, file)
    has_changed = _has_changed(backbone, description)
    if has_changed:
        certainty = "have" if "reference_features" in description else "may have"
        notify(
            f"The code of {config.kind} has changed since {folder} was trained, and its features "
            f"{certainty} too.",
            kind="a plugin's code has changed",
        )
    else:
        # An edit that leaves the features alone leaves the fingerprint too, by which other folders know it.
        backbone.code = description.get("code", {})
    return StoredNetwork(backbone, preprocessing, pretrained_sources, whitening, whitening_power, has_changed)


def _has_changed(backbone: Backbone, description: dict[str, Any]) -> bool:
    """Judge a plugin by its features, which also rest on libraries. Release 0.1.0 stored only a hash."""
    if "reference_features" not in description:
        return description.get("code", {}) != backbone.code
    then = np.array(description["reference_features"])
    now = _reference_features(backbone)
    margins = _REFERENCE_TOLERANCE * np.abs(then).max(axis=1, keepdims=True)
    return now.shape != then.shape or bool((np.abs(np.nan_to_num(now) - then) > margins).any())


@torch.no_grad()
def _reference_features(backbone: Backbone) -> np.ndarray:
    """Return the features of a few fixed inputs. Stored models hold them, so the inputs must not change."""
    side = backbone.config.size
    places = np.arange(backbone.bands * side * side, dtype=np.float64).reshape(-1, side, side)
    # One term is like noise, and the other a slope across the rows and bands.
    pattern = np.sin(places**2 % 1009) + np.cos(places * 5 / places.size)
    inputs = torch.tensor(np.multiply.outer(_REFERENCE_CONTRASTS, pattern), dtype=torch.float32)
    with seeded(0, "reference features"):
        return copy.deepcopy(backbone).cpu().eval().pooled(inputs).numpy()


def _check_is_registered(kind: str, folder: Path) -> None:
    if kind not in BUILT_IN_KINDS and kind not in NETWORKS:
        raise FewsightError(
            f"The encoder in {folder} has the backbone '{kind}', which is not registered. An output folder "
            f"holds no code: {HOW_TO_LOAD}."
        )
