"""``embed``: features of every image, in one ``.npz``."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import ConfigDict, Field

from fewsight.core import distributed
from fewsight.core.config import Overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import collect_notices, notify
from fewsight.core.results import Result, Skipped
from fewsight.core.run_folder import claim_files
from fewsight.data.bands import parse_bands
from fewsight.data.feature_dataset import write_features
from fewsight.data.loading import Data, GroupColumns, load_images
from fewsight.encoders.cache import features_in_pieces
from fewsight.encoders.stamp import stamp_of
from fewsight.training.recipe import UserSettings
from fewsight.workflows.fitted_encoder import fitted_encoder


class Embedding(Result):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    encoder: str
    images: int
    width: int
    out: Path | None
    skipped: list[Skipped]
    features: np.ndarray = Field(exclude=True, repr=False)
    """[images, width] float32."""
    paths: list[str] = Field(exclude=True, repr=False)


def embed(
    data: Data,
    encoder: str | Path,
    out: str | Path | None = None,
    *,
    precision: str = "fp32",
    recipe: str | Path | None = None,
    group: GroupColumns = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> Embedding:
    """Features of ``data``, also written to the ``.npz`` file ``out`` if given.

    ``precision`` ``bf16`` is faster where the hardware has it, and a few percent off.
    ``recipe`` and ``settings`` give the backbone of ``random``.
    """
    if precision not in ("fp32", "bf16"):
        raise unknown_name("precision", precision, ("fp32", "bf16"))
    path = None if out is None else _checked_output(Path(out).expanduser())
    request, chosen_bands = UserSettings.read(recipe=recipe, overrides=settings), parse_bands(bands)
    with (
        collect_notices() as notices,
        distributed.process_group(resolve_device(device)),
        claim_files("embed", None if distributed.rank() else path),
    ):
        images = load_images(data, group=group)
        loaded, scaling = fitted_encoder(encoder, images, request, chosen_bands, seed, device)
        # Taken first, as features in bf16 are still this encoder's.
        stamp = None if path is None else stamp_of(loaded, images)
        if precision == "bf16":
            exact, loaded = loaded, getattr(loaded, "quick", lambda: loaded)()
            if loaded is exact:
                notify(
                    f"{loaded.name} gains nothing from bf16 on this device, so it runs in fp32.",
                    kind="bf16 not used",
                )
        shard = images.subset(np.arange(len(images))[distributed.own_rows(len(images))])
        shards = distributed.all_gather_objects(features_in_pieces(loaded, shard) if len(shard) else None)
        embedded = (
            shards[0] if len(shards) == 1 else np.concatenate([part for part in shards if part is not None])
        )
        if encoder == "random" or (getattr(loaded, "scaling", None) is scaling and not scaling.is_identity):
            notify(
                f"{encoder} takes its pixel statistics from {images.name}, so these features cannot be mixed "
                "with those of other data. Embed everything in one command.",
                kind="features depend on their own set",
            )
        if path is not None and not distributed.rank():
            write_features(path, images, embedded, stamp)
    return Embedding(
        encoder=loaded.name,
        images=len(images),
        width=embedded.shape[1],
        out=path,
        skipped=list(images.skipped),
        features=embedded,
        paths=list(images.paths),
        notices=notices,
    )


def _checked_output(path: Path) -> Path:
    if path.suffix.lower() != ".npz" or path.is_dir():
        raise FewsightError(
            f"Features are written as an .npz file, and {path} is not one. Try --out features.npz."
        )
    return path
