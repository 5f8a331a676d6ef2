"""``embed``: the features of every image, in one ``.npz`` or Parquet file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ConfigDict, Field

from fewsight.core.config import Overrides
from fewsight.core.devices import resolve_device
from fewsight.core.division import call_followers, with_followers
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, counted, examples, launch_size, notify
from fewsight.core.results import Result, Skipped, import_pandas
from fewsight.core.run_folder import claim_files
from fewsight.data.bands import parse_bands
from fewsight.data.decoding.video import file_of
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.first_reading import only_reduced_jpegs
from fewsight.data.loading import Data, load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.stored_features import SUFFIXES, write_features
from fewsight.data.structure import OFF, GroupColumns, Order, Structure, Titles
from fewsight.encoders.base import BASELINES, Encoder
from fewsight.encoders.divided import EMBED, divided_features, features_of_share
from fewsight.encoders.loading import is_output_folder, load_encoder
from fewsight.encoders.precision import at_precision, checked_precision
from fewsight.encoders.preprocessing import checked_fit
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import untrained_backbone

if TYPE_CHECKING:
    import pandas


class Embedding(Result):
    """What :func:`embed` returns."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    encoder: str
    images: int
    width: int
    fit: str | None
    """How the images met the encoder, if it reads pixels."""
    precision: str
    """The arithmetic that was used."""
    out: Path | None
    skipped: list[Skipped]
    features: np.ndarray = Field(exclude=True, repr=False)
    """[images, width] float32."""
    paths: list[str] = Field(exclude=True, repr=False)
    labels: list[Any] = Field(exclude=True, repr=False)
    """In the type in which they were given. An image without one has ``None``, as in the next two."""
    groups: list[str | None] = Field(exclude=True, repr=False)
    splits: list[str | None] = Field(exclude=True, repr=False)

    def to_frame(self, table: str | None = None) -> "pandas.DataFrame":
        """Return a row for each image: what is known of it, and then ``feature_0`` and so on."""
        if table is not None:
            return super().to_frame(table)
        pandas = import_pandas()
        known = {"path": self.paths, "label": self.labels, "group": self.groups, "split": self.splits}
        filled = {title: cells for title, cells in known.items() if any(cell is not None for cell in cells)}
        return pandas.DataFrame(filled).join(pandas.DataFrame(self.features).add_prefix("feature_"))


def embed(
    data: Data,
    encoder: str | Path,
    out: str | Path | None = None,
    *,
    precision: str = "fp32",
    fit: str | None = None,
    recipe: str | Path | None = None,
    task: str | None = None,
    column: Titles = None,
    order: Order = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    batch: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    bands: str | Sequence[int] | None = None,
    encoding: str | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> Embedding:
    """Return the features of ``data``, and write them to the ``.npz`` or ``.parquet`` file ``out``.

    Under ``torchrun``, with ``out``, the result has its rows in the first process alone.

    Args:
        precision: ``auto`` takes the quickest of ``int8``, ``bf16`` and ``fp16`` that agrees with ``fp32``.
        fit: ``stretch`` (the default) shows a pretrained model the whole image, and ``crop`` uses its own
            preprocessing.
        recipe: With ``settings``, gives the backbone of ``random``.
    """
    checked_precision(precision)
    checked_fit(fit)
    path = None if out is None else _checked_output(Path(out).expanduser())
    user_settings = UserSettings.read(recipe=recipe, overrides=settings)
    chosen_bands = parse_bands(bands)
    structure = Structure.of(group, group_pattern, batch, channel_pattern, z, task, column, order)
    load = partial(
        load_images, data, structure, encoding=encoding, only_passes_labels_on=not (task or column or order)
    )

    def prepare() -> tuple[Encoder, ImageDataset]:
        # An output folder has to recognise its training images, which takes their whole pixels.
        is_reduced = fit != "crop" and isinstance(data, str | Path) and not is_output_folder(encoder)
        with only_reduced_jpegs(is_reduced):
            images = load()
        loaded = encoder_for(
            images, encoder, user_settings, bands=chosen_bands, fit=fit, seed=seed, device=device
        )
        if is_reduced and loaded.preprocessing is not None and not loaded.preprocessing.reduces_jpegs:
            images = load()
        # Several processes must come to one choice, which a timing would not promise.
        return at_precision(loaded, precision, images, may_time=launch_size() == 1), images

    def lead() -> Embedding:
        with collect_notices() as notices, claim_files("embed", path):
            resolve_device(device)
            call_followers()
            loaded, images = prepare()
            features = divided_features(loaded, images)
            _notify_of_encoder(loaded, str(encoder), fit, images)
            if path is not None:
                write_features(path, images, features, loaded.stamp(images), loaded.image_table)
        return Embedding(
            encoder=loaded.name,
            images=len(images),
            width=features.shape[1],
            fit=None if loaded.preprocessing is None else loaded.preprocessing.fit,
            precision=loaded.precision,
            out=path,
            skipped=list(images.skipped),
            features=features,
            paths=list(images.paths),
            labels=images.target.as_given(images.labels),
            groups=list(images.groups),
            splits=list(images.splits),
            notices=notices,
        )

    return with_followers(
        device, lead, lambda: {EMBED: partial(features_of_share, *prepare())}, _for_followers
    )


def _for_followers(result: Embedding) -> Embedding:
    if result.out is None:
        return result
    no_rows: dict[str, Any] = {"paths": [], "labels": [], "groups": [], "splits": []}
    return result.model_copy(update={"features": np.zeros((0, result.width), np.float32), **no_rows})


def _notify_of_encoder(encoder: Encoder, spec: str, fit: str | None, images: ImageDataset) -> None:
    if fit == "crop" and spec in BASELINES:
        notify(
            f"{spec} is a baseline, which sees the whole image, so --fit crop does not apply.",
            kind="a baseline kept its own fit",
        )
    if spec == "classical":
        notify(
            "The distances of classical need labels, so its histograms stand in their place. These features "
            "therefore score otherwise than --encoder classical does on the images.",
            kind="classical features without distances",
        )
    if _depends_on_the_images(encoder, spec):
        notify(
            f"{spec} takes its pixel statistics from {images.name}, so these features cannot be mixed "
            "with those of other data. Embed everything in one command.",
            kind="features depend on their own set",
        )


def encoder_for(
    images: ImageDataset,
    spec: str | Path,
    user_settings: UserSettings,
    *,
    bands: Sequence[int] | None,
    fit: str | None,
    seed: int,
    device: str,
) -> Encoder:
    """Load an encoder with the pixel scaling of the training split. ``user_settings`` shape ``random``."""
    training = images.subset([row for row, split in enumerate(images.splits) if split in (None, "train")])
    if not len(training):
        training = images
    scaling = PixelScaling.fit(training)
    backbone = None
    if spec == "random":
        backbone = untrained_backbone(user_settings, images, scaling, resolve_device(device))
    return load_encoder(
        spec,
        scaling=scaling,
        seed=seed,
        device=device,
        bands=bands,
        backbone=backbone,
        fit=fit,
        images=training,
    )


def every_image(data: Any) -> ImageDataset:
    """Load images for a caller that pairs them with labels of its own, so that none may be left out."""
    is_column = tuple(getattr(data, "shape", ()))[1:] == (1,)
    if is_column and not hasattr(data, "column_names"):
        data = np.asarray(data)[:, 0]
    is_path = isinstance(data, str | Path)
    images = load_images(
        data, Structure(channel_pattern=None if is_path else OFF), only_passes_labels_on=True
    )
    if not is_path and any(file_of(path) != path for path in images.paths):
        raise FewsightError("A video gives several images, and every image needs its row. Use fewsight.run.")
    if images.skipped and not is_path:
        reasons = [f"{skip.path} ({skip.reason})" for skip in images.skipped]
        raise FewsightError(
            f"{counted(len(reasons), 'image')} cannot be used: {examples(reasons, separator='; ')}. Every "
            "image needs its row, so leave these out, with their labels."
        )
    return images


def _checked_output(path: Path) -> Path:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise FewsightError(
            f"Features are written as .npz or .parquet, and {path} is neither. Try --out features.npz."
        )
    return path


def _depends_on_the_images(encoder: Encoder, spec: str) -> bool:
    """Tell whether the features of an image change with the other images that were embedded with it."""
    if encoder.preprocessing is None or is_output_folder(spec):
        return False
    scaling = encoder.preprocessing.scaling
    is_standardised_by_them = spec == "random" or (
        bool(encoder.pretrained_sources) and scaling.bands not in (1, 3)
    )
    return is_standardised_by_them or not scaling.is_identity
