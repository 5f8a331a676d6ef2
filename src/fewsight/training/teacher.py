"""A frozen encoder as the teacher of ``distil``."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from fewsight.core.devices import on_device_or_cpu
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.run_folder import MANIFEST
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.tensors import standardise, unstandardise
from fewsight.encoders.base import Encoder
from fewsight.encoders.cache import features_in_pieces
from fewsight.encoders.hub.parts import pool
from fewsight.encoders.hub.pretrained import PretrainedEncoder
from fewsight.encoders.hub.released import NotTrainableError, Released
from fewsight.encoders.loading import BASELINES, load_encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.methods.base import Teacher, TeacherConfig
from fewsight.nn.backbone import Encoded
from fewsight.nn.flops import inference_flops
from fewsight.nn.whitening import fit_whitening
from fewsight.training.cost_model import TEACHER_SHARES_OF_A_BUDGET, nominal_flops
from fewsight.training.recipe import UserSettings

_USUAL_TOKENS = 200


def load_teacher(
    spec: str | Path,
    request: UserSettings,
    images: ImageDataset,
    bands: Sequence[int] | None,
    device: torch.device,
) -> tuple[Encoder, int]:
    """Return the teacher, at a size that the budget affords, and the images it has time for (0 is all)."""
    config: TeacherConfig = request.method_config()
    is_limited = request.is_sized_to_time and config.targets == "cached"
    affordable = nominal_flops(device, request.budget) if is_limited else np.inf
    wanted_share, largest_share = TEACHER_SHARES_OF_A_BUDGET
    each = wanted_share * affordable / len(images)
    teacher = _load(str(spec), config.teacher_size, each, PixelScaling.fit(images), bands, device)
    if isinstance(teacher, NetworkEncoder):
        flops = inference_flops(teacher.backbone.config, teacher.backbone.bands)
    else:
        flops = 2 * _USUAL_TOKENS * teacher.parameter_count
    if config.teacher_size not in (
        0,
        teacher.backbone.config.size if isinstance(teacher, NetworkEncoder) else 0,
    ):
        raise FewsightError(f"{spec} takes images at one size only. Leave distil.teacher_size unset.")
    if flops * len(images) <= largest_share * affordable:
        return teacher, 0
    return teacher, max(2, int(largest_share * affordable / flops))


def with_teacher_settings(
    request: UserSettings, teacher: Encoder, images: ImageDataset, count: int
) -> UserSettings:
    """Record what follows from the teacher in the method's table, so that the stored recipe shows it."""
    table = request.method_type.name
    defaults = {}
    if isinstance(teacher, NetworkEncoder):
        defaults[f"{table}.teacher_size"] = teacher.backbone.config.size
    if count:
        defaults[f"{table}.images"] = count
    widths = teacher_width(teacher, images, request.method_config())
    return request.with_defaults(defaults).with_settings({f"{table}.teacher_width": widths})


def with_teacher(
    request: UserSettings,
    spec: str | Path,
    images: ImageDataset,
    scaling: PixelScaling,
    bands: Sequence[int] | None,
    device: torch.device,
) -> tuple[UserSettings, Encoder]:  # OLD
    teacher, count = load_teacher(spec, request, images, bands, device)
    return with_teacher_settings(request, teacher, images, count), teacher


def _load(
    spec: str,
    size: int,
    flops_for_each: float,
    scaling: PixelScaling,
    bands: Sequence[int] | None,
    device: torch.device,
) -> Encoder:
    if spec not in BASELINES and not (Path(spec).expanduser() / MANIFEST).exists():
        try:
            released = Released.open(spec)
        except NotTrainableError:
            return load_encoder(spec, scaling=scaling, device=str(device), bands=bands)
        return released.encoder(size or released.largest_size_within(flops_for_each), scaling, bands, device)
    return load_encoder(spec, scaling=scaling, device=str(device), bands=bands)


def teacher_width(teacher: Encoder, images: ImageDataset, config: TeacherConfig) -> tuple[int, int]:
    first = images.subset([0])
    width = teacher.embed(first).shape[1]
    if config.targets == "cached":
        return width, width
    if not isinstance(teacher, NetworkEncoder | PretrainedEncoder):
        raise FewsightError(
            f"Online targets need a network, and {teacher.name} is none. Set distil.targets=cached."
        )
    return width, teacher.tokens(first).shape[-1]


def outside_weights(encoder: Encoder) -> tuple[str, ...]:
    if isinstance(encoder, NetworkEncoder):
        return encoder.outside
    return (encoder.name,) if isinstance(encoder, PretrainedEncoder) else ()


def images_for_teacher(images: ImageDataset, count: int) -> ImageDataset:
    if not 0 < count < len(images):
        return images
    notify(
        f"The teacher has time for {count} of the {len(images)} images, so only those are trained on.",
        kind="images left out for the teacher's time",
        count=len(images) - count,
    )
    is_unlabelled = images.codes(images.classes) < 0
    return images.subset(np.sort(np.lexsort((images.content_hashes, is_unlabelled))[:count]))


def teacher_targets(
    teacher: Encoder,
    images: ImageDataset,
    config: TeacherConfig,
    student_scaling: PixelScaling,
    is_bf16: bool,
    device: torch.device,
) -> Teacher:
    if config.targets == "online":
        return Teacher(encode=lambda views: _encode(teacher, unstandardise(views, student_scaling)))
    quick = teacher.quick() if is_bf16 and isinstance(teacher, NetworkEncoder) else teacher
    found = features_in_pieces(quick, images)
    targets = fit_whitening(found, config.whiten_targets)(torch.from_numpy(found))
    return Teacher(features=on_device_or_cpu(targets.to, device, "the table of the teacher's features"))


@torch.no_grad()
def _encode(teacher: Encoder, views: torch.Tensor) -> Encoded:
    """``views`` is [B, bands, S, S] in 0..1."""
    if isinstance(teacher, NetworkEncoder):
        views = _resized(views, teacher.backbone.config.size, teacher.backbone.bands)
        pooled, tokens = teacher.backbone(standardise(views, teacher.scaling))
        return Encoded(pooled if teacher.whitening is None else teacher.whitening(pooled), tokens)
    assert isinstance(teacher, PretrainedEncoder)
    preparation, shape = teacher.preprocessing, teacher.input_shape
    if len(shape) != 4 or (views.shape[1] not in (1, 3) and teacher.bands is None):
        raise FewsightError(
            f"{teacher.name} cannot take these views. Give --bands, or set distil.targets=cached."
        )
    views = _resized(views[:, list(teacher.bands)] if teacher.bands else views, shape[-1], 3)
    statistics = teacher.scaling.model_copy(update={"mean": preparation.mean, "std": preparation.std})
    hidden = teacher.backbone(pixel_values=standardise(views, statistics))
    return Encoded(pool(hidden, teacher.pooling), hidden.patches)


def _resized(views: torch.Tensor, size: int, bands: int) -> torch.Tensor:
    views = functional.interpolate(views, size=size, mode="bicubic", antialias=True).clamp(0, 1)
    return views.mean(dim=1, keepdim=True) if bands == 1 else views.expand(-1, bands, -1, -1)
