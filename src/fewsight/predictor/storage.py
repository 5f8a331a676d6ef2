"""How a predictor lies in an output folder, today and in release 0.1.0. ``docs/formats.md`` lists the files.

``run`` stores a classifier beside its encoder. ``compare`` stores a classifier, and only names the encoder.
A study stores an encoder, and the linear layer that it was trained with.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.outputs import write_bytes, write_json
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.core.run_folder import (
    CHOSEN_ENCODER_FILE,
    CLASSIFIER_ARRAYS_FILE,
    CLASSIFIER_FILE,
    RESULT,
    TRAINED_LAYER_FILE,
)
from fewsight.data.feature_dataset import EncoderStamp
from fewsight.encoders.base import Encoder
from fewsight.encoders.given import GivenFeatures
from fewsight.encoders.loading import EncoderReference, load_stored
from fewsight.heads.base import Head
from fewsight.heads.registry import head_from_arrays
from fewsight.predictor.decision import DecisionRule, OutOfDistribution
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.targets.registry import target_from_json

# The names of the arrays.
_HEAD_PREFIX = "probe."
_FAMILIAR = "novelty.bank"
_LIMITS = "novelty.limits"


class PredictorParts(NamedTuple):
    """What a folder holds of a predictor."""

    encoder: Encoder
    head: Head
    rule: DecisionRule
    target: Target
    caution: str | None


class _ChosenEncoder(Record):
    recipe: EncoderReference | None
    """``None`` where the features came from a file."""
    features_from: EncoderStamp | None = None
    """What a file of this encoder's features records of it, if that is known."""
    caution: str | None = None
    """Format 1 kept the predictor's caution here."""


def write_classifier(
    folder: Path, head: Head, rule: DecisionRule, target: Target, caution: str | None
) -> None:
    """Write all of a predictor but its encoder."""
    arrays = {_HEAD_PREFIX + name: array for name, array in head.arrays().items()}
    if rule.out_of_distribution is not None:
        arrays[_FAMILIAR] = rule.out_of_distribution.familiar
        arrays[_LIMITS] = rule.out_of_distribution.limits
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(folder / CLASSIFIER_ARRAYS_FILE, safetensors.numpy.save(contiguous))
    description = {
        "target": target.to_json(),
        "head": head.kind,
        "calibration": dict(rule.calibration),
        "caution": caution,
    }
    write_json(folder / CLASSIFIER_FILE, description)


def write_chosen_encoder(folder: Path, encoder: Encoder, reference: EncoderReference | None) -> None:
    """Write how to load ``encoder`` again, and how to know a file of its features."""
    chosen = _ChosenEncoder(recipe=reference, features_from=encoder.stamp())
    write_record(folder / CHOSEN_ENCODER_FILE, chosen)


def read_parts(folder: Path, device: str, for_features: bool) -> PredictorParts:
    """Return the parts of the predictor in ``folder``, whichever command and release wrote it."""
    if (folder / CLASSIFIER_FILE).is_file():
        return _read_classifier(folder, device, for_features)
    if (folder / TRAINED_LAYER_FILE).is_file():
        return _read_trained_layer(folder, device)
    raise FewsightError(
        f"{folder} holds no classifier. Let `fewsight run` or `fewsight compare --out` finish on "
        "labelled images, and name its folder."
    )


def _read_classifier(folder: Path, device: str, for_features: bool) -> PredictorParts:
    try:
        description = read_json(folder / CLASSIFIER_FILE)
        if "target" not in description:
            description = _from_format_1(description)
        target = target_from_json(description["target"])
        arrays = safetensors.numpy.load((folder / CLASSIFIER_ARRAYS_FILE).read_bytes())
        out_of_distribution = None
        if _FAMILIAR in arrays:
            out_of_distribution = OutOfDistribution(arrays.pop(_FAMILIAR), arrays.pop(_LIMITS))
        rule = DecisionRule(description["calibration"], out_of_distribution)
        # In format 1, the classical encoder's references have no prefix.
        head_arrays = {name.removeprefix(_HEAD_PREFIX): array for name, array in arrays.items()}
        head = head_from_arrays(description["head"], head_arrays)
        caution = description["caution"]
    except (OSError, safetensors.SafetensorError, KeyError, TypeError) as error:
        raise FewsightError(
            f"The classifier in {folder} is damaged ({error}). Restore it or run again."
        ) from error

    if not (folder / CHOSEN_ENCODER_FILE).exists():
        if caution is None and (folder / RESULT).is_file():
            caution = read_json(folder / RESULT).get("caution")
        return PredictorParts(_load_own(folder, device), head, rule, target, caution)
    chosen = read_record(folder / CHOSEN_ENCODER_FILE, _ChosenEncoder)
    encoder = _load_chosen(chosen, folder, device, rule, for_features)
    return PredictorParts(encoder, head, rule, target, caution or chosen.caution)


def _from_format_1(description: dict[str, Any]) -> dict[str, Any]:
    """Translate the description that release 0.1.0 wrote, which knew only classes."""
    return {
        "target": Classes(description["classes"]).to_json(),
        "head": description["kind"],
        "calibration": {"inverse_temperature": description["sharpness"]},
        "caution": None,
    }


def _load_own(folder: Path, device: str) -> Encoder:
    """Return the encoder that is stored with a head, provided that it gives the features that it did."""
    encoder = load_stored(folder, device)
    if encoder.has_changed:
        raise FewsightError(
            f"The backbone's code has changed since {folder} was made, and the classifier holds only for the "
            "features that it gave then. Restore the earlier plugin and its libraries, or train again."
        )
    return encoder


def _load_chosen(
    chosen: _ChosenEncoder, folder: Path, device: str, rule: DecisionRule, for_features: bool
) -> Encoder:
    """Return the encoder that a folder names, or a stand-in for it that takes only its features."""
    stamp = chosen.features_from
    is_stamp_enough = for_features and stamp is not None
    if chosen.recipe is not None and not is_stamp_enough:
        try:
            return chosen.recipe.load(device, folder)
        except FewsightError:
            if not for_features:
                raise
        # Format 1 stored no stamp. Without the encoder, its fingerprint is all that is left to check.
        stamp = EncoderStamp(name=chosen.recipe.spec, fingerprint=chosen.recipe.fingerprint or "")
    if rule.out_of_distribution is None:
        raise FewsightError(f"{folder / CLASSIFIER_ARRAYS_FILE} is damaged. Restore it or run again.")
    width = rule.out_of_distribution.familiar.shape[1]
    return GivenFeatures("features", width, stamp)


def _read_trained_layer(folder: Path, device: str) -> PredictorParts:
    # This imports PyTorch, which a predictor that takes features does without.
    from fewsight.nn.weights import read_tensors

    tensors, description = read_tensors(folder / TRAINED_LAYER_FILE, "Restore it, or train again.")
    arrays = {name: tensor.float().numpy() for name, tensor in tensors.items()}
    return PredictorParts(
        # The layer was trained before any whitening was fitted.
        encoder=_load_own(folder, device).unwhitened(),
        head=head_from_arrays("linear", arrays),
        rule=DecisionRule({"inverse_temperature": 1.0}, out_of_distribution=None),
        target=Classes(description["classes"]),
        caution=(
            "This is the layer that the encoder was trained with. Its probabilities are not calibrated, "
            "and it cannot tell which images are unfamiliar. `fewsight run` makes a model that does both."
        ),
    )
