"""``predict``: apply the model that ``run``, ``compare`` or a study stored to new images."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.division import Work, call_followers, with_followers
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, notify
from fewsight.core.run_folder import claim_files
from fewsight.data import limits
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data
from fewsight.data.masks.writing import map_legend
from fewsight.data.stored_features import names_features
from fewsight.data.structure import GroupColumns, Structure, Values
from fewsight.encoders.precision import checked_precision
from fewsight.encoders.runtime.stored import GraphEncoder
from fewsight.evaluation.stored_models import ModelScores
from fewsight.predictor.per_group import with_groups_to_answer
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.result import PredictResult
from fewsight.predictor.storage import Opening
from fewsight.reporting.tables import TextTable, percent
from fewsight.targets.label_sets import EMPTY
from fewsight.workflows.predict.image_files import ImageFiles, claim_folder
from fewsight.workflows.predict.maps import MapWriter, legend_of, map_path
from fewsight.workflows.predict.scenes import scenes_in
from fewsight.workflows.predict.shares import MEASURE, measure_share, measured_by_all
from fewsight.workflows.predict.wanted import Wanted

_WIDEST_CELL = 40
# For more, it pays to import PyTorch, which has the cache of features and any GPU.
_FEW_IMAGES = 16


def predict(
    folder: str | Path,
    data: Data,
    *,
    out: str | Path | None = None,
    write_masks: str | Path | None = None,
    heatmaps: str | Path | None = None,
    map: str | Path | None = None,
    reference: str | Path | None = None,
    points_to_label: str | Path | None = None,
    probabilities: bool = False,
    per_group: bool = False,
    masks: str | Path | None = None,
    normal: Values = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    channel_pattern: str | None = None,
    encoding: str | None = None,
    precision: str = "auto",
    device: str = "auto",
) -> PredictResult:
    """Give each image its answer, and a flag if it is unlike anything seen.

    A batch of 20 images or more is also tested for drift, and labelled images that are new give a score.

    Args:
        folder: What :func:`run` or :func:`compare` wrote, or a study's encoder that was trained on labels.
        data: Images, or a file of their features from the same encoder. For masks, also whole scenes.
        out: A ``.csv``, ``.xlsx`` or ``.parquet`` file to write.
        write_masks: A folder for each image's mask.
        heatmaps: A folder for each image's map of where the evidence lies.
        map: For scenes, or the output of :func:`tile`: a GeoTIFF of classes to write, or one for each scene.
        reference: Random points with their true classes, by which the map's areas are corrected.
        points_to_label: A ``.csv`` file to write, with random points that can become the ``reference``.
        probabilities: Whether to add a column ``p_NAME`` for each class.
        per_group: Whether to give a row for each group, from the mean of its images' scores.
        masks: The true masks to score against, where the layout does not show them.
        normal: With the next three, as in :func:`run`. By default the images are read as in training.
        encoding: The text encoding of a table or of an archive's names, where the guess is wrong.
        precision: The arithmetic of the encoder. ``auto`` is the one that the head was fitted on.
    """
    structure = Structure.of(group, group_pattern, channel_pattern=channel_pattern, normal=normal)
    structure = structure.model_copy(update={"masks": masks and str(masks)})
    is_features = names_features(data)
    opening = Opening(
        device, checked_precision(precision), is_features, for_few_images=not (is_features or heatmaps)
    )

    def read(
        predictor: Predictor, map_writer: MapWriter | None
    ) -> tuple[Predictor, ImageDataset | FeatureDataset]:
        dataset = predictor.read(data, encoding, structure, whole=heatmaps is not None)
        predictor = _suited_to(dataset, predictor, folder, opening)
        return predictor, dataset if map_writer is None else map_writer.with_border_tiles(dataset)

    def follow() -> dict[str, Work]:
        map_writer = None if map is None else MapWriter.of(map_path(map), data)
        return {MEASURE: partial(measure_share, *read(Predictor.open(folder, opening), map_writer))}

    def answer(predictor: Predictor, wanted: Wanted) -> PredictResult:
        if scenes := scenes_in(data, predictor, is_map_asked=map is not None):
            if probabilities or per_group or masks:
                raise FewsightError(
                    "A scene is mapped in windows. Leave out --probabilities, --per-group and --masks."
                )
            return _of_scenes(predictor, scenes, wanted)
        map_writer = None if wanted.map is None else MapWriter.of(wanted.map, data)
        with claim_files("predict", *([] if map_writer is None else map_writer.files)):
            call_followers()
            predictor, dataset = read(predictor, map_writer)
            if per_group:
                dataset = with_groups_to_answer(dataset, predictor.naming_rule)
            return _of_images(predictor, dataset, wanted, map_writer, probabilities, per_group)

    def lead() -> PredictResult:
        with collect_notices() as notices:
            wanted = Wanted.of(out, write_masks, heatmaps, map, reference, points_to_label, encoding)
            with claim_files("predict", wanted.table, wanted.points):
                predictor = Predictor.open(folder, opening)
                wanted.check(predictor)
                result = answer(predictor, wanted)
                areas = wanted.areas_of(result.maps, result.legend)
        return result.model_copy(update={"out": wanted.table, "areas": areas, "notices": notices})

    return with_followers(device, lead, follow)


def _suited_to(dataset: Dataset, predictor: Predictor, folder: str | Path, opening: Opening) -> Predictor:
    """Open the predictor again, if it was opened for a few images and these are features or many."""
    if isinstance(dataset, FeatureDataset) and not opening.for_features:
        return Predictor.open(folder, opening._replace(for_features=True, for_few_images=False))
    if len(dataset) > _FEW_IMAGES and any(isinstance(part, GraphEncoder) for part in predictor.encoder.parts):
        return Predictor.open(folder, opening._replace(for_few_images=False))
    return predictor


def _of_images(
    predictor: Predictor,
    dataset: ImageDataset | FeatureDataset,
    wanted: Wanted,
    map_writer: MapWriter | None,
    probabilities: bool,
    per_group: bool,
) -> PredictResult:
    written: dict[str, Any] = {}
    measure = partial(measured_by_all, predictor)
    if wanted.folder is None:
        answers = predictor.answer(dataset, probabilities, measure=measure)
    elif isinstance(dataset, ImageDataset):
        files = ImageFiles.of(wanted.folder, dataset, predictor)
        with claim_folder(wanted.folder, wanted.option, files.files):
            answers = predictor.answer(dataset, probabilities, files.write, measure)
        written["heatmaps" if predictor.legend is None else "masks"] = files.files
    else:
        raise FewsightError(f"{dataset.name} holds features, and {wanted.option} needs the images.")
    if map_writer is not None and predictor.legend is not None:
        written |= {
            "maps": map_writer.write_pixels(dataset, predictor),
            "legend": map_legend(predictor.legend),
        }
    elif map_writer is not None:
        maps = map_writer.write(dataset.paths, answers, predictor)
        written |= {"maps": maps, "legend": legend_of(predictor.target.names)}
    rows = predictor.rows(dataset, answers, per_group)
    wanted.write_table(rows)
    count = len(rows["unfamiliar"])
    with_rows = wanted.table is None or count <= limits.TABLE_ROWS
    if not with_rows:
        notify(
            f"The {count:,} predictions are in {wanted.table} alone, as they are too many to return.",
            kind="predictions not returned",
            count=count,
        )
    return predictor.result(dataset, answers, per_group, with_rows).model_copy(update=written)


def _of_scenes(predictor: Predictor, scenes: Mapping[str, Path], wanted: Wanted) -> PredictResult:
    """Map each scene, and give it a row with its classes' shares."""
    from fewsight.workflows.predict.pixel_maps import SceneMap  # It imports PyTorch.

    assert predictor.legend is not None
    files = wanted.files_of_scenes(scenes)
    maps = [SceneMap(predictor, name) for name in scenes]
    with (
        claim_folder(wanted.folder, wanted.option, files) if wanted.folder else claim_files("predict", *files)
    ):
        for scene_map, scene, file in zip(maps, scenes.values(), files, strict=True):
            scene_map.of_raster(scene, file)
    columns = {
        "path": list(scenes),
        **predictor.target.decide(np.stack([each.pixels for each in maps])[:, None], {}),
        "unfamiliar": [2 * each.unfamiliar >= each.windows for each in maps],
    }
    wanted.write_table(columns)
    result = PredictResult.of(columns, predictor.target, ModelScores(), None)
    written = {"maps": files, "legend": map_legend(predictor.legend), "masks": files if wanted.folder else []}
    return result.model_copy(update=written)


def prediction_table(result: PredictResult) -> TextTable:
    """Tabulate the predictions for the terminal. Where they went to a file, they are only counted."""
    rows = [dict(prediction) for prediction in result.predictions]
    if result.out is None and not result.maps:
        header = ["flag" if column == "unfamiliar" else column for column in rows[0]]
        return TextTable(header, [[_cell(column, value) for column, value in row.items()] for row in rows])
    unit = "groups" if "group" in rows[0] else "images"
    if "label" not in rows[0]:
        return TextTable([unit], [[f"{len(rows):,}"]])
    counts = Counter(str(row["label"]) or EMPTY for row in rows)
    return TextTable(["label", unit], [[label, f"{count:,}"] for label, count in counts.most_common()])


def _cell(column: str, value: Any) -> str:
    if column == "unfamiliar":
        return "unlike anything seen" if value else ""
    if column == "probability" or column.startswith("p_"):
        return percent(value)
    if isinstance(value, str):
        return value
    if isinstance(value, float) and column != "label":
        return f"{value:.4g}"
    text = "" if value is None else str(value)
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 1]}…"
