"""From what follows ``--encoder``, ``--init`` or ``--teacher`` to an encoder.

PyTorch is imported only when a network is asked for.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from pydantic import ConfigDict

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import notify
from fewsight.core.records import read_record
from fewsight.core.results import Record, Skipped
from fewsight.core.run_folder import (
    CHOSEN_ENCODER_FILE,
    ENCODER_FILE,
    ENCODER_WEIGHTS_FILE,
    FUSION_FILE,
    MANIFEST,
    RunFolder,
)
from fewsight.data import splits_0_1
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders import given  # noqa: F401  # It adds its kind to ENCODERS.
from fewsight.encoders.base import (
    BASELINES,
    EACH_CHANNEL,
    ENCODERS,
    POOLED_PATCHES,
    Encoder,
    absolute_spec,
    pools_patches,
    sees_each_channel,
    split_pooling,
)
from fewsight.encoders.baselines import ClassicalEncoder, GaussianEncoder, PixelEncoder
from fewsight.encoders.channels import NETWORK_FOLDER, EachChannel
from fewsight.encoders.preprocessing import EIGHT_BIT_COLOUR, checked_fit

if TYPE_CHECKING:
    import torch

    from fewsight.data.image_dataset import ImageDataset
    from fewsight.encoders.network import NetworkEncoder
    from fewsight.nn.backbone import BackboneConfig

T = TypeVar("T")


def load_encoder(
    spec: str | Path,
    *,
    scaling: PixelScaling | None = None,
    seed: int = 0,
    device: "str | torch.device" = "auto",
    bands: Sequence[int] | None = None,
    backbone: "BackboneConfig | None" = None,
    fit: str | None = None,
    size: int | None = None,
    images: "ImageDataset | None" = None,
) -> Encoder:
    """Return the encoder that ``spec`` names: a baseline, one of our output folders, or a pretrained model.

    Args:
        scaling: Fitted on the training images. An output folder has its own, and needs none.
        bands: Red, green and blue, for an encoder of colour pictures.
        backbone: The shape of ``random``.
        fit: How images meet a pretrained model. Baselines see the whole image, and an output folder
            keeps its own.
        size: The side of a pretrained model's input, if not its usual one.
        images: The training images, on which ``@patches`` and the batch norm of ``random`` are fitted.
    """
    spec = str(spec)
    chosen_fit = checked_fit(fit)
    if spec == "gaussian":
        return GaussianEncoder(seed)
    if is_output_folder(spec):
        encoder = _load_folder(spec, device)
        _check_own_preprocessing(encoder, fit, size)
        return encoder
    if scaling is None:
        raise ValueError(f"{spec} needs the scaling of the training images")
    if spec == "pixels":
        return PixelEncoder(scaling)
    if spec == "classical":
        return ClassicalEncoder(scaling, bands)

    from fewsight.core.devices import resolve_device

    if spec == "random":
        from fewsight.encoders.network import untrained_encoder
        from fewsight.nn.backbone import BackboneConfig

        config = backbone or BackboneConfig(kind="conv")
        untrained = untrained_encoder(spec, config, scaling, seed, resolve_device(str(device)))
        # A folder of release 0.1.0 keeps the features that it was made with.
        if images is None or splits_0_1.in_force():
            return untrained
        return untrained.with_fitted_statistics(images)

    from fewsight.encoders.hub.model import HubModel

    chosen_device = resolve_device(str(device))
    if pools_patches(spec):
        from fewsight.encoders.pooled_patches import PooledPatches

        model = HubModel.open(spec.removesuffix(POOLED_PATCHES))
        return PooledPatches.fitted(
            spec, model.encoder(scaling, bands, chosen_device, chosen_fit, size), images
        )
    if sees_each_channel(spec):
        model = HubModel.open(spec.removesuffix(EACH_CHANNEL))
        network = model.encoder(EIGHT_BIT_COLOUR, None, chosen_device, "stretch", size)
        return EachChannel(spec, network, scaling, chosen_fit)
    return HubModel.open(spec).encoder(scaling, bands, chosen_device, chosen_fit, size)


def load_trainable(
    spec: str | Path,
    *,
    scaling: PixelScaling | None = None,
    device: "str | torch.device" = "auto",
    bands: Sequence[int] | None = None,
    fit: str | None = None,
    size: int | None = None,
) -> "NetworkEncoder":
    """Return what :func:`load_encoder` does, if training can start from its weights."""
    from fewsight.encoders.hub.model import HubModel
    from fewsight.encoders.network import NetworkEncoder

    spec = str(spec)
    if spec in BASELINES:
        raise FewsightError(f"'{spec}' has no weights to start from. Leave out --init to train from scratch.")
    if sees_each_channel(spec) or pools_patches(spec):
        raise FewsightError(
            f"{spec} can only be used frozen. To train it, leave out @{spec.rpartition('@')[2]}."
        )
    # Refused before any weights are fetched.
    refusal = "" if is_output_folder(spec) else HubModel.open(spec).refusal
    if refusal:
        raise FewsightError(refusal)
    encoder = load_encoder(spec, scaling=scaling, device=device, bands=bands, fit=fit, size=size)
    if isinstance(encoder, NetworkEncoder) and encoder.is_trainable:
        return encoder
    if is_output_folder(spec):
        raise FewsightError(
            f"The encoder of {spec} can only be used frozen. Name a pretrained model instead."
        )
    raise FewsightError(
        f"With --fit crop and these bands, {spec} can only be used frozen. Use --fit stretch."
    )


def is_output_folder(spec: str | Path) -> bool:
    """Tell whether ``spec`` names a folder in which fewsight stored a model, such as one of a study's."""
    folder = Path(spec).expanduser()
    return str(spec) not in BASELINES and (folder / MANIFEST).exists()


def is_pretrained_model(spec: str | Path) -> bool:
    """Tell whether ``spec`` can only name a model of transformers or timm."""
    return str(spec) not in BASELINES and not is_output_folder(spec)


def with_channel_forms(specs: Sequence[str], scaling: PixelScaling, most: int | None = None) -> list[str]:
    """Add, for images of channels, the forms in which the first pretrained models see each by itself."""
    models = [
        spec
        for spec in specs
        if is_pretrained_model(spec) and not spec.endswith((EACH_CHANNEL, POOLED_PATCHES, ".npz", ".parquet"))
    ]
    forms = [spec + EACH_CHANNEL for spec in models[:most]] if scaling.are_channels else []
    return list(dict.fromkeys([*specs, *forms]))


def _load_folder(spec: str, device: "str | torch.device") -> Encoder:
    folder = RunFolder.open(spec)
    if folder.kind == "export":
        raise FewsightError(f"{folder.path} is an export for other tools. Name the folder that it came from.")
    folder.check_model_files()
    if not any(
        (folder.path / name).exists() for name in (ENCODER_WEIGHTS_FILE, ENCODER_FILE, CHOSEN_ENCODER_FILE)
    ):
        can_hold_one = folder.kind in ("run", "pretrain", "compare")
        fix = "Repeat its command to finish it." if can_hold_one else "Name an output of run or pretrain."
        raise FewsightError(f"{folder.path} holds no trained encoder. {fix}")
    encoder = load_stored(folder.path, device)
    if not encoder.reads_images:
        raise _made_from_features(folder.path)
    if (folder.path / FUSION_FILE).exists():
        notify(
            f"{spec} holds a fused model. As an encoder it stands for one part of that, "
            f"{', '.join(encoder.pretrained_sources) or 'the best'}, for which its score does not hold.",
            kind="one part of a fused model was used",
        )
    return encoder.renamed(spec)


def _check_own_preprocessing(encoder: Encoder, fit: str | None, size: int | None) -> None:
    own = encoder.preprocessing
    if own is None:
        return
    if size is not None and size != own.size[0]:
        raise FewsightError(
            f"{encoder.name} takes images at one size only, {own.size[0]} pixels. Leave the size unset."
        )
    if fit is not None and fit != own.fit:
        notify(
            f"{encoder.name} keeps the fit that it was made with, {own.fit}, so --fit {fit} does not apply.",
            kind="a stored encoder kept its own fit",
        )


def _made_from_features(folder: Path) -> FewsightError:
    return FewsightError(
        f"{folder} was made from a file of features, so it has no encoder for images. Name the encoder that "
        "made those features."
    )


class EncoderReference(Record):
    """All that it takes to load the same encoder again by its name, from any working directory."""

    spec: str
    fingerprint: str | None
    """``None`` where release 0.1.0 stored a baseline that has no weights."""
    scaling: PixelScaling
    bands: tuple[int, ...] | None
    seed: int = 0
    fit: Fit = "crop"
    """Release 0.1.0 did not record it, and gave pretrained models their own preprocessing."""
    statistics: Sequence[float] = ()
    """The batch-norm statistics of ``random``. Release 0.1.0 fitted none."""

    @classmethod
    def of(
        cls, encoder: Encoder, spec: str, scaling: PixelScaling, bands: Sequence[int] | None, seed: int
    ) -> Self:
        """Return the reference to ``encoder``, which :func:`load_encoder` gave for these arguments."""
        return cls(
            spec=absolute_spec(spec),
            fingerprint=encoder.with_precision("fp32").fingerprint(),
            scaling=scaling,
            bands=None if bands is None else tuple(bands),
            seed=seed,
            fit="stretch" if encoder.preprocessing is None else encoder.preprocessing.fit,
            statistics=encoder.fitted_statistics(),
        )

    def places(self, folder: Path) -> list[str]:
        """Return where the encoder may be: where it was, and near a ``folder`` that was moved with it."""
        name = split_pooling(self.spec)[0]
        path = Path(name)
        if not path.is_absolute():
            return [self.spec]
        endings = [Path(*path.parts[start:]) for start in range(1, len(path.parts))]
        nearby = [parent / ending for parent in folder.resolve().parents for ending in endings]
        nearby = [place for place in nearby if place != folder.resolve()]
        # Unlike Path.is_dir, this passes over a place that may not be read.
        found = dict.fromkeys(filter(os.path.isdir, (path, *nearby)))
        return [f"{place}{self.spec.removeprefix(name)}" for place in found] or [self.spec]

    def load(self, device: "str | torch.device", folder: Path) -> Encoder:
        """Return the encoder, provided that it is still the one that ``folder`` was made with."""
        errors = []
        for spec in self.places(folder):
            try:
                return self._load_from(spec, device, folder)
            except MachineFault:
                raise
            except FewsightError as error:
                errors.append(error)
        raise errors[0]

    def _load_from(self, spec: str, device: "str | torch.device", folder: Path) -> Encoder:
        encoder = load_encoder(
            spec,
            scaling=self.scaling,
            seed=self.seed,
            device=device,
            bands=self.bands,
            fit=None if is_output_folder(spec) else self.fit,
        )
        if self.statistics:
            encoder = encoder.with_statistics(self.statistics)
        if self.fingerprint not in (None, encoder.fingerprint()):
            raise FewsightError(
                f"The encoder '{spec}' has changed since {folder} was made, so the model no longer fits "
                "it. Restore its weights, or run the command again with another --out."
            )
        return encoder


class _Description(Record):
    """What :func:`load_stored` reads of ``ENCODER_FILE`` and ``CHOSEN_ENCODER_FILE``."""

    model_config = ConfigDict(extra="ignore")

    kind: str | None = None
    recipe: EncoderReference | None = None


def chosen_reference(folder: Path) -> EncoderReference | None:
    """Return the encoder that a ``compare`` folder chose, if it is such a folder and names one."""
    if not (folder / CHOSEN_ENCODER_FILE).exists():
        return None
    return read_record(folder / CHOSEN_ENCODER_FILE, _Description).recipe


def load_stored(folder: Path, device: "str | torch.device") -> Encoder:
    """Return the encoder that was saved in ``folder``, or that a ``compare`` folder chose."""
    kind = None
    if (folder / ENCODER_FILE).exists():
        description = read_record(folder / ENCODER_FILE, _Description)
        if description.recipe is not None:
            return description.recipe.load(device, folder)
        kind = description.kind
    elif (folder / CHOSEN_ENCODER_FILE).exists():
        reference = chosen_reference(folder)
        if reference is None:
            raise _made_from_features(folder)
        return reference.load(device, folder)
    if kind in (None, "network"):
        from fewsight.encoders.network import NetworkEncoder

        return NetworkEncoder.load(folder, device)
    if kind == EachChannel.kind:
        return EachChannel.around(load_stored(folder / NETWORK_FOLDER, device), folder)
    if kind == "pooled patches":
        from fewsight.encoders.pooled_patches import PooledPatches

        return PooledPatches.around(load_stored(folder / NETWORK_FOLDER, device), folder)
    if kind not in ENCODERS:
        raise FewsightError(
            f"The encoder in {folder} is of the kind '{kind}', which this fewsight does not know. Upgrade it."
        )
    return ENCODERS[kind].load(folder, device)


def load_each(specs: Iterable[str], load: Callable[[str], T]) -> tuple[dict[str, T], list[Skipped]]:
    """Return ``load(spec)`` for the encoders that can be used, and the others, each named in a notice.

    It is an error if all fail. A fault of the machine, such as a full disk, always stops the command.
    """
    distinct = list(dict.fromkeys(specs))
    loaded = {}
    failures: list[Skipped] = []
    for spec in distinct:
        try:
            loaded[spec] = load(spec)
        except MachineFault:
            raise
        except FewsightError as error:
            if len(distinct) == 1:
                raise
            failures.append(Skipped(path=spec, reason=str(error)))
            if len(failures) == len(distinct):
                reasons = "\n".join(failure.reason for failure in failures)
                raise FewsightError(f"None of the encoders could be used. {reasons}") from error
            notify(f"{spec} is left out. {error}", kind="an encoder was left out")
    return loaded, failures


def encoder_version(spec: str) -> str:
    """Return text that changes with a local model's files. It refuses a model that cannot be had."""
    if spec in BASELINES:
        return spec
    name = split_pooling(spec)[0]
    folder = Path(name).expanduser()
    if not is_output_folder(name):
        from fewsight.encoders.hub.source import find_source

        find_source(name)
    files = sorted(folder.glob("*.safetensors"))
    return " ".join(_digest(file, file.stat().st_mtime_ns) for file in files) or spec


@cache
def _digest(file: Path, modified: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]


def check_apart(specs: Iterable[str | Path | None], out: str | Path | None) -> None:
    """Refuse to write into the folder of an encoder that the command reads."""
    for spec in filter(None, specs):
        folder = Path(spec).expanduser()
        if (
            out is not None
            and is_output_folder(spec)
            and folder.resolve() == Path(out).expanduser().resolve()
        ):
            raise FewsightError(
                f"{out} holds the encoder that this command starts from. Give --out another folder."
            )
