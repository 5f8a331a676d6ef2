"""``predict``: label new images with what ``run`` or ``compare`` chose."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, counted, examples, notify
from fewsight.core.outputs import is_stream
from fewsight.core.records import read_record
from fewsight.core.results import Record, Result, Skipped, write_rows
from fewsight.core.run_folder import RunFolder, claim_files
from fewsight.data.conversion import Reading
from fewsight.data.feature_dataset import EncoderStamp, FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, load_data
from fewsight.encoders import cache
from fewsight.encoders.base import Encoder
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.stamp import stamp_of
from fewsight.predictor.classifier import Classifier
from fewsight.predictor.ground_size import check_ground
from fewsight.workflows.compare.encoders import RECIPE_FILE, ChosenEncoder, EncoderRecipe
from fewsight.workflows.predict.maps import MapWriter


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
    if table is not None and table.suffix.lower() not in (".csv", ".xlsx") and not is_stream(table):
        raise FewsightError(
            f"Predictions are written as .csv or .xlsx, and {table} is neither. Try --out predictions.csv."
        )
    mapper = None if map is None else MapWriter.of(map, data)
    with collect_notices() as notices, claim_files("predict", table, *(mapper.files if mapper else ())):
        source.check_model_files()
        classifier = Classifier.load(source.path)
        items = load_data(data, ignore_labels=True)
        if mapper:
            items = mapper.with_border_tiles(items)
        check_ground(source.path, items)
        chosen = read_record(source.path / RECIPE_FILE, ChosenEncoder) if source.kind == "compare" else None
        if chosen and chosen.caution:
            notify(chosen.caution, kind="the classifier was not shown to beat luck")
        if isinstance(items, FeatureDataset):
            _check_encoder_of(items, source.path, chosen)
            features = items.features
        elif chosen:
            features = _embed_as_compared(source.path, chosen.recipe, items, device)
        else:
            features = cache.features(_stored_encoder(source.path, device), items)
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


def _stored_encoder(folder: Path, device: str) -> Encoder:
    from fewsight.core.devices import resolve_device
    from fewsight.encoders.network import NetworkEncoder

    return NetworkEncoder.load(str(folder), resolve_device(device))


def _check_encoder_of(items: FeatureDataset, folder: Path, chosen: ChosenEncoder | None) -> None:
    """Refuse features that another encoder made. On those the classifier is confident and wrong."""
    expected = None if items.encoder is None else _expected_stamp(folder, chosen, items.encoder)
    if items.encoder is None or expected is None:
        notify(
            f"It is not recorded whether {items.name} and {folder.name} come from the same encoder. If they "
            "do not, the labels mean nothing.",
            kind="the encoder of the features could not be checked",
        )
    elif difference := items.encoder.difference_from(expected):
        fix = "Give the images themselves"
        if chosen and chosen.recipe is None:
            fix = "Embed the new images with that encoder, or run `fewsight compare` on the images themselves"
        raise FewsightError(
            f"The features in {items.name} come from {difference}, which is not what the classifier in "
            f"{folder} was fitted on ('{expected.name}'). {fix}."
        )


def _expected_stamp(folder: Path, chosen: ChosenEncoder | None, given: EncoderStamp) -> EncoderStamp | None:
    if chosen is None:
        return stamp_of(_stored_encoder(folder, "cpu"))
    recipe = chosen.recipe
    if recipe is None:
        return chosen.features_from
    reading = recipe.scaling.reading or Reading()
    if given.fingerprint == recipe.fingerprint and not (reading.background is not None or reading.band_names):
        return given  # The model need not be at hand.
    _encoder_as_compared(folder, recipe, "cpu")
    # Once that has shown it to be unchanged, it is loaded as `embed` would load it.
    return stamp_of(_loaded(recipe, "cpu"))


def _loaded(recipe: EncoderRecipe, device: str) -> Encoder:
    return load_encoder(
        recipe.spec, scaling=recipe.scaling, seed=recipe.seed, device=device, bands=recipe.bands
    )


def _embed_as_compared(
    folder: Path, recipe: EncoderRecipe | None, images: ImageDataset, device: str
) -> np.ndarray:
    if recipe is None:
        raise FewsightError(
            f"{folder} was made from a file of features, so it has no encoder for images. Embed the new "
            "images in the same way, and give their .npz."
        )
    encoder = _encoder_as_compared(folder, recipe, device)
    images = getattr(encoder, "scaling", recipe.scaling).adapt(images)
    return cache.features(encoder, images.with_bands(recipe.scaling.bands))


def _encoder_as_compared(folder: Path, recipe: EncoderRecipe, device: str) -> Encoder:
    encoder = _loaded(recipe, device)
    if encoder.fingerprint() != recipe.fingerprint and hasattr(encoder, "preprocessing"):
        from fewsight.core.devices import resolve_device
        from fewsight.encoders.hub.pretrained import load_pretrained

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
    return encoder


def _predictions(classifier: Classifier, paths: Sequence[str], features: np.ndarray) -> list[Prediction]:
    probabilities, flags = classifier.probabilities(features), classifier.unfamiliar(features).tolist()
    return [
        Prediction(path=path, label=classifier.classes[row.argmax()], probability=row.max(), unfamiliar=flag)
        for path, row, flag in zip(paths, probabilities, flags, strict=True)
    ]
