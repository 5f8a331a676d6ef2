"""A frozen encoder as the teacher of a method such as ``distil``."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fewsight.core.devices import on_device_or_cpu
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.splits import group_keys
from fewsight.data.transforms.tensors import unstandardise
from fewsight.encoders.base import Encoder
from fewsight.encoders.loading import is_pretrained_model, load_encoder
from fewsight.encoders.model_facts import describe_if_resizable
from fewsight.heads.base import LabelledFeatures, UnlabelledFeatures
from fewsight.heads.blocks import column_factors, mean_and_spread, principal_axes
from fewsight.heads.propagation import FEWEST_UNLABELLED, PropagationHead, soft_labels, strays
from fewsight.methods.base import Teacher, TeacherConfig
from fewsight.nn.whitening import fit_whitening
from fewsight.targets.base import Target
from fewsight.training.cost_model import TEACHER_SHARES_OF_A_BUDGET, nominal_flops
from fewsight.training.recipe import UserSettings

_WIDTH_OF_A_FUSION = 384
"""How many principal directions of a fused teacher's features are kept as targets."""


def load_teacher(
    spec: str | Path,
    user_settings: UserSettings,
    images: ImageDataset,
    scaling: PixelScaling,
    bands: Sequence[int] | None,
    fit: str | None,
    device: torch.device,
) -> tuple[Encoder, int]:
    """Return the teacher, at a size that the budget affords, and the images it has time for (0 is all)."""
    config: TeacherConfig = user_settings.method_config()
    is_limited = user_settings.is_sized_to_time and config.targets == "cached"
    affordable = nominal_flops(device, user_settings.budget) if is_limited else np.inf
    shares = TEACHER_SHARES_OF_A_BUDGET
    size = config.teacher_size or None
    model = describe_if_resizable(spec, fit)
    if model is not None:
        size = size or model.largest_size_within(shares.wanted * affordable / len(images))
    elif splits_0_1.in_force() and is_pretrained_model(spec):
        # Release 0.1.0 gave a model that it could not resize its own preprocessing.
        fit = "crop"
    teacher = load_encoder(spec, scaling=scaling, device=device, bands=bands, fit=fit, size=size)
    if size is not None and (teacher.preprocessing is None or teacher.preprocessing.size[0] != size):
        raise FewsightError(f"{spec} takes images at one size only. Leave the size unset.")
    if teacher.flops * len(images) <= shares.most * affordable:
        return teacher, 0
    return teacher, max(2, int(shares.most * affordable / teacher.flops))


def with_teacher_settings(
    user_settings: UserSettings, teacher: Encoder, images: ImageDataset, count: int
) -> UserSettings:
    """Record what follows from the teacher in the method's table, so that the stored recipe shows it."""
    table = user_settings.method_type.name
    defaults = {}
    if teacher.is_trainable and teacher.preprocessing is not None:
        defaults[f"{table}.teacher_size"] = teacher.preprocessing.size[0]
    if count:
        defaults[f"{table}.images"] = count
    widths = _teacher_width(teacher, images, user_settings.method_config())
    return user_settings.with_defaults(defaults).with_settings({f"{table}.teacher_width": widths})


def _teacher_width(teacher: Encoder, images: ImageDataset, config: TeacherConfig) -> tuple[int, int]:
    """Return the widths of the teacher's pooled features and of the tokens that the student is to match."""
    if config.targets == "cached":
        width = min(teacher.width, _WIDTH_OF_A_FUSION) if teacher.blocks else teacher.width
        return width, width
    if not teacher.takes_views:
        raise FewsightError(
            f"Online targets need a network that takes images, and {teacher.name} is none. Set "
            "distil.targets=cached."
        )
    return teacher.width, teacher.embed(images.subset([0]), "patches").shape[-1]


def images_for_teacher(images: ImageDataset, count: int) -> ImageDataset:
    """Return the ``count`` images that the teacher has time for, the labelled ones first; 0 is all."""
    if not 0 < count < len(images):
        return images
    notify(
        f"The teacher has time for {count} of the {len(images)} images, so only those are trained on.",
        kind="images left out for the teacher's time",
        count=len(images) - count,
    )
    order = np.lexsort((images.content_hashes, ~images.is_labelled))
    return images.subset(np.sort(order[:count]))


def teacher_targets(
    teacher: Encoder,
    images: ImageDataset,
    config: TeacherConfig,
    student_scaling: PixelScaling,
    is_bf16: bool,
    device: torch.device,
) -> Teacher:
    """Return what the method is given of its teacher: a table of features, or a function of its views."""
    if config.targets == "online":
        return Teacher(encode=lambda views: teacher.encode_views(unstandardise(views, student_scaling)))
    features = _features(teacher, images, is_bf16)
    if teacher.blocks:
        features = _principal_components(features, teacher, config.teacher_width[0])
    targets = fit_whitening(features, config.whiten_targets)(torch.from_numpy(features))
    return Teacher(features=on_device_or_cpu(targets.to, device, "the table of the teacher's features"))


def with_pseudo_labels(
    targets: Teacher, teacher: Encoder, images: ImageDataset, target: Target, is_bf16: bool, seed: int
) -> Teacher:
    """Add the scores that label propagation on the teacher's features gives the images without labels."""
    features = _features(teacher, images, is_bf16)
    y = images.y(target)
    groups = group_keys(images)
    labelled = np.flatnonzero(target.is_known(y))
    others = np.flatnonzero(~target.is_known(y))
    others = others[np.argsort(images.content_hashes[others], kind="stable")]
    train = LabelledFeatures(features[labelled], y[labelled], groups[labelled])
    pool = UnlabelledFeatures(features[others], groups[others])
    head = PropagationHead(blocks=teacher.blocks).fit(train, target, seed, unlabelled=pool)
    if len(pool) >= FEWEST_UNLABELLED:
        others = others[~strays(train, pool, teacher.blocks, len(target.names))]
    scores = np.full((len(images), len(target.names)), np.nan)
    scores[others] = head.scores(features[others])
    shares = np.zeros(scores.shape, np.float32)
    if len(others):
        shares[others] = soft_labels(scores[others])
    return targets._replace(scores=scores, labelled_rows=labelled, soft_labels=shares)


def _features(teacher: Encoder, images: ImageDataset, is_bf16: bool) -> np.ndarray:
    # A teacher that is already in a lower precision has its features in the cache.
    if is_bf16 and teacher.precision == "fp32":
        teacher = teacher.with_precision("bf16")
    return teacher.features(images)


def _principal_components(features: np.ndarray, fusion: Encoder, count: int) -> np.ndarray:
    """Return [n, count] of fused features, with each layer at its weight. Too few images leave zeros."""
    mean, spread = mean_and_spread(features)
    scaled = ((features - mean) * column_factors(spread, fusion.blocks)).astype(np.float32)
    axes, _ = principal_axes(scaled, count)
    return np.pad(scaled @ axes, ((0, 0), (0, count - axes.shape[1]))).astype(np.float32)
