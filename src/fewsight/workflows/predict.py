"""``predict``: label new images with what ``run`` or ``compare`` chose."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.files import check_writable
from fewsight.core.messages import collect_notices, notify
from fewsight.core.outputs import is_stream
from fewsight.core.results import Record, Result, Skipped, write_rows
from fewsight.core.run_folder import RunFolder, claim_files
from fewsight.data.feature_set import FeatureSet
from fewsight.data.image_set import ImageSet
from fewsight.data.loading import Data, load_data
from fewsight.data.scaling import PixelScaling
from fewsight.data.wording import counted, examples
from fewsight.encoders import cache
from fewsight.encoders.resolve import load_encoder
from fewsight.probes.classifier import Classifier
from fewsight.reporting.stored import read_record
from fewsight.workflows.class_maps import Mapper
from fewsight.workflows.compare_encoders import RECIPE_FILE, ChosenEncoder, EncoderRecipe
from fewsight.workflows.ground_size import check_ground


class Prediction(Record):
    path: str
    label: str
    probability: float
    """Of ``label``, calibrated on held-out training images."""
    unfamiliar: bool
    """Unlike anything seen in training, so neither label nor probability can be trusted."""


class PredictResult(Result):
    predictions: list[Prediction]
    classes: list[str]
    skipped: list[Skipped]
    out: Path | None
    maps: list[Path]
    """In a map, 0 is no tile and 1 is the first of ``classes``."""


def predict(
    folder: str | Path,
    data: Data,
    *,
    out: str | Path | None = None,
    map: str | Path | None = None,
    device: str = "auto",
) -> PredictResult:
    """A label, a calibrated probability and an "unlike anything seen" flag for each image.

    Args:
        folder: What :func:`run` or :func:`compare` wrote.
        data: Images, or an ``.npz`` of their features from the same encoder.
        out: A ``.csv`` or ``.xlsx`` file to write.
        map: For the output of :func:`tile`: a GeoTIFF of classes to write, or one for each scene.
    """
    source, table = RunFolder.open(folder), None if out is None else Path(out).expanduser()
    source.check_model_files()
    if table is not None and table.suffix.lower() not in (".csv", ".xlsx") and not is_stream(table):
        raise FewsightError(
            f"Predictions are written as .csv or .xlsx, and {table} is neither. Try --out predictions.csv."
        )
    if map is not None:
        check_writable(Path(map).expanduser().parent)
    classifier, mapper = Classifier.load(source.path), None if map is None else Mapper.of(map, data)
    with collect_notices() as notices, claim_files("predict", table, *(mapper.files if mapper else ())):
        items = load_data(data, ignore_labels=True)
        if mapper:
            items = mapper.with_border_tiles(items)
        check_ground(source.path, items)
        chosen = read_record(source.path / RECIPE_FILE, ChosenEncoder) if source.kind == "compare" else None
        if chosen and chosen.caution:
            notify(chosen.caution, kind="the classifier was not shown to beat luck")
        if isinstance(items, FeatureSet):
            features = items.features
        elif chosen:
            features = _embed_as_compared(source.path, chosen.recipe, items, device)
        else:
            # An encoder of ours keeps its own scaling, so this one is only a formality.
            scaling = PixelScaling.fit(items.subset([0]))
            features = cache.features(load_encoder(str(source.path), scaling=scaling, device=device), items)
        predictions = _predictions(classifier, items.paths, features)
        maps = (
            mapper.write(items.paths, classifier.probabilities(features), classifier.classes)
            if mapper
            else []
        )
        if strange := [each.path for each in predictions if each.unfamiliar]:
            notify(
                f"Unlike anything seen in training, so that their labels cannot be trusted: "
                f"{counted(len(strange), 'image')} ({examples(strange)}).",
                kind="images unlike anything seen in training",
                count=len(strange),
            )
        if table is not None:
            write_rows(table, predictions, Prediction)
    return PredictResult(
        predictions=predictions,
        classes=classifier.classes,
        skipped=list(items.skipped),
        out=table,
        maps=maps,
        notices=notices,
    )


def _embed_as_compared(
    folder: Path, recipe: EncoderRecipe | None, images: ImageSet, device: str
) -> np.ndarray:
    if recipe is None:
        raise FewsightError(
            f"{folder} was made from a file of features, so it has no encoder for images. Embed the new "
            "images in the same way, and give their .npz."
        )
    encoder = load_encoder(
        recipe.spec, scaling=recipe.scaling, seed=recipe.seed, device=device, bands=recipe.bands
    )
    if encoder.fingerprint() != recipe.fingerprint and hasattr(encoder, "preprocessing"):
        from fewsight.core.devices import resolve_device
        from fewsight.encoders.pretrained import load_pretrained

        # A folder may hold the fingerprint of the weights as transformers lays them out.
        encoder = load_pretrained(
            recipe.spec,
            scaling=recipe.scaling,
            bands=recipe.bands,
            device=resolve_device(device),
            by_own_vit=False,
        )
    if encoder.fingerprint() != recipe.fingerprint:
        raise FewsightError(
            f"The encoder '{recipe.spec}' has changed since {folder} was made, so the classifier no longer "
            "fits it. Restore its weights, or run `fewsight compare` again."
        )
    images = images.with_bands(recipe.scaling.bands)
    recipe.scaling.notify_if_unsuited(images)
    return cache.features(encoder, images)


def _predictions(classifier: Classifier, paths: Sequence[str], features: np.ndarray) -> list[Prediction]:
    probabilities, flags = classifier.probabilities(features), classifier.unfamiliar(features).tolist()
    return [
        Prediction(path=path, label=classifier.classes[row.argmax()], probability=row.max(), unfamiliar=flag)
        for path, row, flag in zip(paths, probabilities, flags, strict=True)
    ]
