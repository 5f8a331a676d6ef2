"""The model that users keep: an encoder, a head, a decision rule and a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.messages import counted, examples, notify
from fewsight.core.outputs import write_bytes, write_json
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.core.run_folder import RunFolder
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import EncoderStamp
from fewsight.encoders.base import Encoder
from fewsight.encoders.given import GivenFeatures
from fewsight.encoders.loading import EncoderReference, load_stored
from fewsight.heads.base import Head
from fewsight.heads.registry import head_from_arrays
from fewsight.predictor.decision import DecisionRule, OutOfDistribution
from fewsight.predictor.ground_size import GroundSize
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.targets.registry import target_from_json

DESCRIPTION_FILE = "classifier.json"
ARRAYS_FILE = "classifier.safetensors"
CHOSEN_ENCODER_FILE = "chosen_encoder.json"
"""Names the encoder, in a folder that holds no copy of it."""
TRAINED_LAYER_FILE = "head.safetensors"
"""The linear layer that a study's encoder was trained with."""

_HEAD_PREFIX = "probe."
_FAMILIAR = "novelty.bank"
_LIMITS = "novelty.limits"


class Predictions(NamedTuple):
    """What a predictor says of n images."""

    scores: np.ndarray
    """[n, ...] as the head gives them."""
    columns: dict[str, Sequence[Any]]
    """The target's own columns and then ``unfamiliar``, each with a JSON value for every image."""


class _ChosenEncoder(Record):
    recipe: EncoderReference | None
    """``None`` where the features came from a file."""
    features_from: EncoderStamp | None = None
    """What a file of this encoder's features records of it, if that is known."""
    caution: str | None = None
    """Format 1 kept the predictor's caution here."""


@dataclass(frozen=True, eq=False)
class Predictor:
    """Takes images to the columns that its target decides on."""

    encoder: Encoder
    head: Head
    """Fitted on the layer of the encoder that the target names."""
    rule: DecisionRule
    target: Target
    caution: str | None = None
    """What users should know of its predictions. It is said whenever they are made."""
    ground_size: GroundSize | None = None
    """How much ground a training image covered, if they were georeferenced."""

    def features(self, dataset: Dataset) -> np.ndarray:
        """Return what the head reads, for images or for a file of their features."""
        features = self.encoder.features(dataset, self.target.layer)
        if self.target.layer == "pooled" and features.shape[1] != self.encoder.width:
            raise FewsightError(
                f"The model was fitted on {self.encoder.width} features an image, and these have "
                f"{features.shape[1]}. Embed the new images with the same encoder."
            )
        return features

    def scores(self, dataset: Dataset) -> np.ndarray:
        """Return the head's scores [n, ...], which the target's metrics read."""
        return self.head.scores(self.features(dataset))

    def predict(self, dataset: Dataset) -> Predictions:
        """Return the answers for new images, and give notice of any reason not to trust them."""
        if self.ground_size is not None:
            self.ground_size.check(dataset)
        if self.caution:
            notify(self.caution, kind="the model carries a caution")
        features = self.features(dataset)
        scores = self.head.scores(features)
        flags = self.rule.unfamiliar(features)
        unfamiliar = [path for path, flag in zip(dataset.paths, flags, strict=True) if flag]
        if unfamiliar:
            notify(
                "Unlike anything seen in training, so that their labels cannot be trusted: "
                f"{counted(len(unfamiliar), 'image')} ({examples(unfamiliar)}).",
                kind="images unlike anything seen in training",
                count=len(unfamiliar),
            )
        return Predictions(scores, {**self.target.decide(scores, self.rule.calibration), "unfamiliar": flags})

    def save(self, folder: Path, training_images: Dataset | None = None) -> None:
        """Write the predictor, with a copy of its encoder, into an output folder.

        Args:
            training_images: If they are georeferenced, their ground size is stored.
        """
        self.encoder.save(folder)
        self._save_all_but_encoder(folder, training_images, self.encoder.kind)

    def save_by_reference(
        self, folder: Path, reference: EncoderReference | None, training_images: Dataset | None = None
    ) -> None:
        """Write what :meth:`save` does, but name the encoder and copy no weights.

        Without a ``reference``, the stored predictor takes only files of features.
        """
        chosen = _ChosenEncoder(recipe=reference, features_from=self.encoder.stamp())
        write_record(folder / CHOSEN_ENCODER_FILE, chosen)
        self._save_all_but_encoder(folder, training_images, encoder_kind=None)

    def _save_all_but_encoder(
        self, folder: Path, training_images: Dataset | None, encoder_kind: str | None
    ) -> None:
        ground_size = self.ground_size if training_images is None else GroundSize.of(training_images)
        if ground_size is not None:
            ground_size.save(folder)
        arrays = {_HEAD_PREFIX + name: array for name, array in self.head.arrays().items()}
        if self.rule.out_of_distribution is not None:
            arrays[_FAMILIAR] = self.rule.out_of_distribution.familiar
            arrays[_LIMITS] = self.rule.out_of_distribution.limits
        # safetensors writes an array's memory as it lies, whatever its strides.
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        write_bytes(folder / ARRAYS_FILE, safetensors.numpy.save(contiguous))
        description = {
            "target": self.target.to_json(),
            "encoder": encoder_kind,
            "head": self.head.kind,
            "calibration": dict(self.rule.calibration),
            "caution": self.caution,
        }
        write_json(folder / DESCRIPTION_FILE, description)

    @classmethod
    def load(cls, folder: str | Path, device: str = "auto", *, for_features: bool = False) -> Self:
        """Return the predictor in an output of ``run`` or ``compare``, or in one of a study's encoders.

        Args:
            for_features: Whether it will be given only files of features. An encoder that the folder just
                names then need not be at hand.
        """
        source = RunFolder.open(folder)
        source.check_model_files()
        if (source.path / DESCRIPTION_FILE).is_file():
            return cls._load_with_rule(source.path, device, for_features)
        if (source.path / TRAINED_LAYER_FILE).is_file():
            return cls._load_trained_layer(source.path, device)
        raise FewsightError(
            f"{source.path} holds no classifier. Let `fewsight run` or `fewsight compare --out` finish on "
            "labelled images, and name its folder."
        )

    @classmethod
    def _load_with_rule(cls, folder: Path, device: str, for_features: bool) -> Self:
        try:
            description = _in_todays_form(read_json(folder / DESCRIPTION_FILE))
            target = target_from_json(description["target"])
            arrays = safetensors.numpy.load((folder / ARRAYS_FILE).read_bytes())
            out_of_distribution = None
            if _FAMILIAR in arrays:
                out_of_distribution = OutOfDistribution(arrays.pop(_FAMILIAR), arrays.pop(_LIMITS))
            rule = DecisionRule(description["calibration"], out_of_distribution)
            # In format 1, the classical encoder's references have no prefix.
            head_arrays = {name.removeprefix(_HEAD_PREFIX): array for name, array in arrays.items()}
            head = head_from_arrays(description["head"], head_arrays)
            encoder_kind = description["encoder"]
            caution = description["caution"]
        except (OSError, safetensors.SafetensorError, KeyError, TypeError) as error:
            raise FewsightError(
                f"The classifier in {folder} is damaged ({error}). Restore it or run again."
            ) from error

        if (folder / CHOSEN_ENCODER_FILE).exists():
            chosen = read_record(folder / CHOSEN_ENCODER_FILE, _ChosenEncoder)
            encoder = _load_chosen(chosen, folder, device, rule, for_features)
            caution = caution or chosen.caution
        else:
            encoder = load_stored(folder, device, encoder_kind)
        return cls(encoder, head, rule, target, caution, GroundSize.load(folder))

    @classmethod
    def _load_trained_layer(cls, folder: Path, device: str) -> Self:
        # This imports PyTorch, which a predictor that takes features does without.
        from fewsight.nn.weights import read_tensors

        tensors, description = read_tensors(folder / TRAINED_LAYER_FILE, "Restore it, or train again.")
        arrays = {name: tensor.float().numpy() for name, tensor in tensors.items()}
        return cls(
            # The layer was trained before any whitening was fitted.
            encoder=load_stored(folder, device).unwhitened(),
            head=head_from_arrays("linear", arrays),
            rule=DecisionRule({"inverse_temperature": 1.0}, out_of_distribution=None),
            target=Classes(description["classes"]),
            caution=(
                "This is the layer that the encoder was trained with. Its probabilities are not calibrated, "
                "and it cannot tell which images are unfamiliar. `fewsight run` makes a model that does both."
            ),
        )


def _in_todays_form(description: dict[str, Any]) -> dict[str, Any]:
    """Translate a ``classifier.json`` of format 1, which knew only classes."""
    if "target" in description:
        return description
    return {
        "target": Classes(description["classes"]).to_json(),
        "encoder": None,
        "head": description["kind"],
        "calibration": {"inverse_temperature": description["sharpness"]},
        "caution": None,
    }


def _load_chosen(
    chosen: _ChosenEncoder, folder: Path, device: str, rule: DecisionRule, for_features: bool
) -> Encoder:
    """Return the encoder that a folder names, or a stand-in for it that takes only its features."""
    stamp = chosen.features_from
    if chosen.recipe is not None and not (for_features and stamp is not None):
        try:
            return chosen.recipe.load(device, folder)
        except FewsightError:
            if not for_features:
                raise
        # Format 1 stored no stamp. Without the encoder, its fingerprint is all that is left to check.
        stamp = EncoderStamp(name=chosen.recipe.spec, fingerprint=chosen.recipe.fingerprint or "")
    if rule.out_of_distribution is None:
        raise FewsightError(f"{folder / ARRAYS_FILE} is damaged. Restore it or run again.")
    return GivenFeatures("features", rule.out_of_distribution.familiar.shape[1], stamp)
