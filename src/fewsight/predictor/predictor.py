"""The model that users keep: it reads images, answers, and is saved and loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL.Image import Image

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.memory import memory_faults_explained
from fewsight.core.messages import collect_notices, counted, examples, notify, progress, without_progress
from fewsight.core.run_folder import IMAGE_TABLE_FILE, RunFolder
from fewsight.data.dataset import Dataset, joined_by
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.cache import without_cache
from fewsight.data.io.first_reading import only_reduced_jpegs
from fewsight.data.io.in_memory import are_features, is_one_image, with_alpha_understood
from fewsight.data.io.large_arrays import row_pieces
from fewsight.data.loading import Data, load_data
from fewsight.data.masks.writing import in_own_values
from fewsight.data.structure import Structure
from fewsight.encoders.loading import EncoderReference
from fewsight.encoders.precision import checked_precision
from fewsight.encoders.training_files import record_training_files
from fewsight.evaluation.group_scores import mean_by_group
from fewsight.evaluation.outputs import MapTaker, Outputs
from fewsight.evaluation.stored_models import ModelScores
from fewsight.predictor import storage
from fewsight.predictor.checking import check_models
from fewsight.predictor.drift import FEWEST_IMAGES, AnsweredBatch, Drift, DriftTest
from fewsight.predictor.ground_size import GroundSize
from fewsight.predictor.model import Model, usual_structure
from fewsight.predictor.per_group import group_names, with_groups_to_answer
from fewsight.predictor.result import PerGroupResult, PredictResult
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades
from fewsight.targets.masks import Legend, Masks

_NOTICES_REMEMBERED = 32


class Measurements(NamedTuple):
    """What a predictor works out for each of n images on its own."""

    features: np.ndarray
    scores: np.ndarray
    distances: np.ndarray | None


class Answers(NamedTuple):
    """What a predictor says of n images."""

    scores: np.ndarray
    """[n, ...] as the head gives them."""
    columns: dict[str, Sequence[Any]]
    """The target's own columns and then ``unfamiliar``, each with a JSON value for every image."""
    features: np.ndarray
    distances: np.ndarray | None
    """[n] from the nearest training image, where 1 is the limit of the familiar."""
    has_probabilities: bool = False


@dataclass(frozen=True, eq=False)
class Predictor(Model):
    """A stored model in memory: ``Predictor.load(DIR).predict(images)``. Threads may share one."""

    _said: list[str] = field(default_factory=list, init=False, repr=False)

    def predict(
        self, images: Data | bytes | Image, *, probabilities: bool = False, per_group: bool = False
    ) -> PredictResult:
        """Return what :func:`fewsight.predict` does, without reading or writing the cache.

        Args:
            images: A path, array, tensor, PIL image, open file or its bytes; or a list or stack of them.
            probabilities: Whether each row also has ``p_NAME`` for every class.
            per_group: Whether to give a row for each group, in place of one for each image.
        """
        with memory_faults_explained(), without_cache(), without_progress(), collect_notices() as said:
            # Every result holds its notices, but one that was printed lately is not printed again.
            said += self._said
            with collect_notices() as notices:
                dataset = self.read(images)
                dataset = with_groups_to_answer(dataset, self.naming_rule) if per_group else dataset
                result = self.result(dataset, self.answer(dataset, probabilities), per_group)
            self._said[:] = said[-_NOTICES_REMEMBERED:]
        return result.model_copy(update={"notices": notices})

    def read(
        self, images: Any, encoding: str | None = None, asked: Structure | None = None, whole: bool = False
    ) -> ImageDataset | FeatureDataset:
        """Return one image or many as a data set. A fault in the tables beside them stops nothing.

        Args:
            whole: Whether large JPEGs are wanted at their full size, although the encoder needs less.
        """
        ways = [part.preprocessing for part in self.encoder.parts]
        bands = max(3 if way is None else way.scaling.bands for way in ways)
        if is_one_image(images, bands) and not self._takes_as_features(images):
            images = [images]
        if bands in (1, 3):
            images = with_alpha_understood(images)
        with only_reduced_jpegs(not whole and all(way is not None and way.reduces_jpegs for way in ways)):
            dataset = load_data(
                images,
                asked or Structure(),
                ignore_labels=True,
                encoding=encoding,
                usual=self.usual_structure,
                takes_patch_tasks=self.target.reads_patches,
                legend=self.legend,
            )
        try:
            if self.legend is not None:
                dataset.y(self.target)
        except FewsightError as error:
            notify(f"The masks are not used. {error}", kind="labels not read")
            return replace(dataset, labels=[None] * len(dataset))
        return dataset

    def masks(self, images: Data | bytes | Image) -> list[np.ndarray]:
        """Return each image's mask at its own size, in the values [H, W] or colours [H, W, 3] of training."""
        legend = self.legend
        if legend is None:
            raise FewsightError(f"{self.name} is a model for {self.target.kind}, and paints no masks.")
        return [in_own_values(indices, legend) for indices in self._maps(images)]

    def heatmaps(self, images: Data | bytes | Image) -> list[np.ndarray]:
        """Return for each image [H, W] uint8, which is highest where the evidence for its answer lies."""
        self.check_heat_maps()
        return self._maps(images)

    def _maps(self, images: Data | bytes | Image) -> list[np.ndarray]:
        maps: list[np.ndarray] = []
        with memory_faults_explained(), without_cache(), without_progress():
            self.answer(self.read(images, whole=True), take_map=lambda _, found: maps.append(found))
        return maps

    def check_heat_maps(self) -> None:
        """Refuse a model that cannot show where its evidence lies."""
        from fewsight.predictor.heat_maps import has_heat_maps

        if self.legend is not None:
            raise FewsightError("A model of masks shows what it sees in its masks. Use --write-masks.")
        if not self.target.reads_patches and not has_heat_maps(self):
            raise FewsightError(
                f"{self.name} cannot show where its evidence lies, which takes a network under a linear "
                "head. Leave --heatmaps out, or make a model with fewsight run."
            )

    @property
    def legend(self) -> Legend | None:
        """The classes of its masks, if it paints any."""
        return self.target.legend if isinstance(self.target, Masks) else None

    @property
    def usual_structure(self) -> Structure:
        """The options by which new images are read."""
        order = tuple(self.target.names) if isinstance(self.target, Grades) else ()
        structure = self.structure.model_copy(update={"task": self.target.kind, "order": order})
        return usual_structure(structure, [part.preprocessing for part in self.encoder.parts])

    def _takes_as_features(self, array: Any) -> bool:
        widths = (self.encoder.width, self.encoder.single.width)
        return not self.encoder.reads_images or are_features(array, widths)

    def check_calibrated(self) -> None:
        """Refuse a study's trained layer, unless its answers need no interval and no threshold."""
        needs_none = self.target.kind == Classes.kind or self.target.reads_patches
        if self.rule.out_of_distribution is None and not needs_none:
            raise FewsightError(
                f"{self.name} holds the layer that a study trained, which is not calibrated. To get a model, "
                f"use fewsight run DATA --encoder {self.name}."
            )

    def check_use(self, dataset: Dataset) -> None:
        """Give notice of whatever should be known before the answers for a data set are trusted."""
        self.check_calibrated()
        if self.ground_size is not None:
            self.ground_size.check(dataset)
        if self.caution:
            notify(self.caution, kind="the model carries a caution")
        offsets = self.rule.calibration.get("offsets", ())
        if favoured := [name for name, offset in zip(self.target.names, offsets, strict=False) if offset]:
            notify(
                "The model was made with --min-recall, so it may give these where another is likelier",
                kind="the model has a threshold",
                examples=favoured,
            )

    def answer(
        self,
        dataset: Dataset,
        probabilities: bool = False,
        take_map: MapTaker | None = None,
        measure: Callable[[Dataset, MapTaker | None], Measurements] | None = None,
    ) -> Answers:
        """Return the answers for a data set, and give notice of any reason not to trust them.

        Args:
            take_map: Is given each image's class indices or, by a model of no masks, its heat map.
            measure: Takes the place of :meth:`measure`.
        """
        self.check_use(dataset)
        if probabilities and self.target.reads_patches:
            self._probability_columns(np.empty(0))
        features, scores, distances = (measure or self.measure)(dataset, take_map)
        is_unfamiliar = [None] * len(features) if distances is None else (distances > 1).tolist()
        _notify_of_unfamiliar(dataset.paths, is_unfamiliar)
        return Answers(
            scores, self._columns(scores, is_unfamiliar, probabilities), features, distances, probabilities
        )

    def measure(self, dataset: Dataset, take_map: MapTaker | None = None) -> Measurements:
        """Do the slow part of :meth:`answer`."""
        features, scores = self._outputs_and_maps(dataset, take_map)
        familiar = self.rule.out_of_distribution
        if familiar is None:
            return Measurements(features, scores, None)
        return Measurements(
            features, scores, np.concatenate([*map(familiar.relative_distances, row_pieces(features))])
        )

    def _outputs_and_maps(self, dataset: Dataset, take_map: MapTaker | None) -> Outputs:
        if take_map is None or self.legend is not None:
            return self.outputs(dataset, take_map)
        from fewsight.predictor.heat_maps import anomaly_levels, heat_maps

        if self.target.reads_patches:
            threshold = self.rule.calibration["threshold"]
            return self.outputs(dataset, lambda row, found: take_map(row, anomaly_levels(found, threshold)))
        if not isinstance(dataset, ImageDataset):
            raise FewsightError(f"{dataset.name} holds features, and heat maps need the images.")
        outputs = self.outputs(dataset)
        with progress("Drawing heat maps", len(dataset)) as advance:
            for row, levels in enumerate(heat_maps(self, dataset, outputs.features)):
                take_map(row, levels)
                advance(1)
        return outputs

    def rows(self, dataset: Dataset, answers: Answers, per_group: bool) -> dict[str, Sequence[Any]]:
        """Return the table's columns: ``path`` and each image's answers, or ``group`` and each group's."""
        if not per_group:
            return {"path": dataset.paths, **answers.columns}
        ids = joined_by(dataset.groups)
        names = group_names(dataset, np.unique(ids, return_index=True)[1])
        is_unfamiliar: list[bool | None] = [None] * len(names)
        if answers.distances is not None:
            is_unfamiliar = (mean_by_group(answers.distances > 1, ids) >= 0.5).tolist()
        scores = mean_by_group(answers.scores, ids)
        if isinstance(self.target, Anomalies):
            # A defect may show in one view alone.
            np.maximum.at(scores, ids, answers.scores)
            notify(
                "A group is flagged if any of its images is, so good groups are flagged more often than good "
                "images.",
                kind="groups flagged by their worst image",
            )
        return {"group": names, **self._columns(scores, is_unfamiliar, answers.has_probabilities)}

    def _columns(
        self, scores: np.ndarray, is_unfamiliar: Sequence[bool | None], probabilities: bool
    ) -> dict[str, Sequence[Any]]:
        further = self._probability_columns(scores) if probabilities else {}
        return {**self.target.decide(scores, self.rule.calibration), "unfamiliar": is_unfamiliar, **further}

    def result(
        self, dataset: Dataset, answers: Answers, per_group: bool = False, with_rows: bool = True
    ) -> PredictResult:
        """Return the answers as rows, with their score if there are labels, and the verdict on drift."""
        scores = ModelScores(skipped=list(dataset.skipped))
        if dataset.is_labelled.any():
            try:
                scores = check_models([self], dataset, [Outputs(answers.features, answers.scores)])
            except MachineFault:
                raise
            except FewsightError as error:
                notify(f"No score is given. {error}", kind="the predictions were not scored")
        drift = self._drift(dataset, answers) if len(dataset) >= FEWEST_IMAGES else None
        kind = PerGroupResult if per_group else PredictResult
        return kind.of(
            self.rows(dataset, answers, per_group) if with_rows else {}, self.target, scores, drift
        )

    def _drift(self, dataset: Dataset, answers: Answers) -> Drift | None:
        if self.reference is None and self.target.reads_patches:
            return None  # It learned from a single picture.
        if self.reference is None or answers.distances is None:
            notify(
                "The batch is not tested for drift, as this model keeps nothing to compare it with. One that "
                "fewsight run makes today does.",
                kind="the model cannot test for drift",
            )
            return None
        target = self.target
        probabilities = None
        if target.labels_are_names:
            probabilities = target.probabilities(answers.scores, self.rule.calibration)
        inverse = self.encoder.inverse_whitening() if target.layer == "pooled" else None
        test = DriftTest(self.reference, self.image_table, target.names, inverse)
        return test.of(AnsweredBatch(dataset, answers.features, answers.distances, probabilities))

    def _probability_columns(self, scores: np.ndarray) -> dict[str, list[float]]:
        probabilities = self.target.probabilities(scores, self.rule.calibration)
        if probabilities is None or probabilities.ndim != 2:
            raise FewsightError(
                f"A model whose target is '{self.target.kind}' gives an image no probability for each class. "
                "Leave --probabilities out."
            )
        return {
            f"p_{name}": column.tolist()
            for name, column in zip(self.target.names, probabilities.T, strict=True)
        }

    def save(self, folder: Path, training_images: Dataset | None = None) -> None:
        """Write the predictor, with a copy of its encoder, into an output folder.

        Args:
            training_images: How their files hold pixels is recorded, and how much ground they cover.
        """
        storage.write_encoder(folder, self.encoder)
        self._save_all_but_encoder(folder, training_images)

    def save_by_reference(
        self, folder: Path, reference: EncoderReference | None, training_images: Dataset | None = None
    ) -> None:
        """Write what :meth:`save` does, but name the encoder and copy no weights.

        Without a ``reference``, the stored predictor takes only files of features.
        """
        storage.write_chosen_encoder(folder, self.encoder, reference)
        self._save_all_but_encoder(folder, training_images)

    def _save_all_but_encoder(self, folder: Path, training_images: Dataset | None) -> None:
        ground_size = self.ground_size if training_images is None else GroundSize.of(training_images)
        if ground_size is not None:
            ground_size.save(folder)
        if training_images is not None:
            record_training_files(folder, self.encoder, training_images)
        self.save_classifier(folder)

    def save_classifier(self, folder: Path) -> None:
        """Write the head, the decision rule and the target alone."""
        parts = {name: getattr(self, name) for name in storage.PredictorParts._fields}
        storage.write_classifier(folder, storage.PredictorParts(**parts))

    @classmethod
    def load(cls, folder: str | Path, device: str = "auto", *, precision: str = "auto") -> Self:
        """Return the predictor in an output of ``run`` or ``compare``, or in one of a study's encoders.

        Args:
            precision: The arithmetic of its encoder. ``auto`` is the one that its head was fitted on.
        """
        return cls.open(folder, storage.Opening(device, checked_precision(precision)))

    @classmethod
    def open(cls, folder: str | Path, opening: storage.Opening) -> Self:
        """Do as :meth:`load`, for a command that knows what the predictor will be given."""
        source = RunFolder.open(folder)
        if source.kind == "export":
            raise FewsightError(
                f"{source.path} is an export for other tools. Name the folder that it came from."
            )
        source.check_model_files()
        parts = storage.read_parts(source.path, opening)
        has_table = (source.path / IMAGE_TABLE_FILE).exists()
        return cls(
            **parts._asdict(),
            ground_size=GroundSize.load(source.path),
            name=str(folder),
            image_table=ImageTable.load(source.path) if has_table else parts.encoder.image_table,
            stored_score=storage.stored_score(source, opening),
            lists_its_images=source.format > 1,
        )


def _notify_of_unfamiliar(paths: Sequence[str], is_unfamiliar: Sequence[bool | None]) -> None:
    unfamiliar = [path for path, flag in zip(paths, is_unfamiliar, strict=True) if flag]
    if unfamiliar:
        notify(
            "Unlike anything seen in training, so that their labels cannot be trusted: "
            f"{counted(len(unfamiliar), 'image')} ({examples(unfamiliar)}).",
            kind="images unlike anything seen in training",
            count=len(unfamiliar),
        )
