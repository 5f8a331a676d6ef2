"""How a predictor lies in an output folder, today and in release 0.1.0. ``docs/formats.md`` lists the files.

``run`` stores a classifier beside its encoder, or beside the main part of a fused one.
``compare`` stores a classifier, and only names the encoder.
A study stores an encoder, and the linear layer that it was trained with.
"""

import platform
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors.numpy

from fewsight.core.errors import FewsightError
from fewsight.core.extras import has_extra, install_command
from fewsight.core.files import read_json
from fewsight.core.messages import notify
from fewsight.core.outputs import write_bytes, write_json
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record, ResultRow
from fewsight.core.run_folder import (
    CHOSEN_ENCODER_FILE,
    CLASSIFIER_ARRAYS_FILE,
    CLASSIFIER_FILE,
    COMPARISON,
    FUSION_FILE,
    RESULT,
    SINGLE_FOLDER,
    TRAINED_LAYER_FILE,
    RunFolder,
)
from fewsight.data.feature_dataset import EncoderStamp
from fewsight.data.structure import Structure
from fewsight.encoders.base import Encoder, Precision
from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.given import GivenFeatures
from fewsight.encoders.loading import EncoderReference, load_stored
from fewsight.encoders.runtime.stored import GraphEncoder, save_graph_beside
from fewsight.heads.base import Head
from fewsight.heads.registry import head_from_arrays
from fewsight.predictor.decision import DecisionRule, OutOfDistribution
from fewsight.predictor.drift import Reference
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.targets.registry import TARGETS, target_from_json

# The names of the arrays.
_HEAD_PREFIX = "probe."
_FAMILIAR = "novelty.bank"
_LIMITS = "novelty.limits"
_REFERENCE_PREFIX = "reference."


class PredictorParts(NamedTuple):
    """What a folder holds of a predictor."""

    encoder: Encoder
    head: Head
    rule: DecisionRule
    target: Target
    caution: str | None
    reference: Reference | None = None
    structure: Structure = Structure()
    naming_rule: str | None = None


class Opening(NamedTuple):
    """How a stored predictor is to be loaded."""

    device: str = "auto"
    precision: str = "auto"
    """``auto`` is the one that its head was fitted on."""
    for_features: bool = False
    """Whether it will be given only files of features."""
    for_few_images: bool = False
    """Whether a quick start matters more than the speed that follows."""


class _ChosenEncoder(Record):
    recipe: EncoderReference | None
    """``None`` where the features came from a file."""
    features_from: EncoderStamp | None = None
    """What a file of this encoder's features records of it, if that is known."""
    caution: str | None = None
    """Format 1 kept the predictor's caution here."""


def write_encoder(folder: Path, encoder: Encoder) -> None:
    """Write an encoder, and beside each of its networks the graph with which ``predict`` starts quickly."""
    encoder.save(folder)
    places = encoder.folders_in(folder) if isinstance(encoder, FusedEncoder) else [folder]
    for part, place in zip(encoder.parts, places, strict=False):
        save_graph_beside(part, place)


def write_classifier(folder: Path, parts: PredictorParts) -> None:
    """Write all of a predictor but its encoder."""
    head = parts.head
    rule = parts.rule
    arrays = {_HEAD_PREFIX + name: array for name, array in head.arrays().items()}
    if rule.out_of_distribution is not None:
        arrays[_FAMILIAR] = rule.out_of_distribution.familiar
        arrays[_LIMITS] = rule.out_of_distribution.limits
    if parts.reference is not None:
        arrays |= {_REFERENCE_PREFIX + name: array for name, array in parts.reference.arrays().items()}
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(folder / CLASSIFIER_ARRAYS_FILE, safetensors.numpy.save(contiguous))
    description = {
        "target": parts.target.to_json(),
        "head": head.kind,
        "calibration": dict(rule.calibration),
        "caution": parts.caution,
        "structure": parts.structure.model_dump(mode="json", exclude_defaults=True),
        "naming_rule": parts.naming_rule,
        "precision": parts.encoder.precision,
        "processor": _processor_kind(),
    }
    write_json(folder / CLASSIFIER_FILE, description)


def _processor_kind() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)


def write_chosen_encoder(folder: Path, encoder: Encoder, reference: EncoderReference | None) -> None:
    """Write how to load ``encoder`` again, and how to know a file of its features."""
    chosen = _ChosenEncoder(recipe=reference, features_from=encoder.stamp())
    write_record(folder / CHOSEN_ENCODER_FILE, chosen)


def read_parts(folder: Path, opening: Opening) -> PredictorParts:
    """Return the parts of the predictor in ``folder``, whichever command and release wrote it."""
    if (folder / CLASSIFIER_FILE).is_file():
        return _read_classifier(folder, opening)
    if (folder / TRAINED_LAYER_FILE).is_file():
        return _read_trained_layer(folder, opening)
    raise FewsightError(
        f"{folder} holds no classifier. Let `fewsight run` or `fewsight compare --out` finish on "
        "labelled images, and name its folder."
    )


def _read_classifier(folder: Path, opening: Opening) -> PredictorParts:
    is_fused = (folder / FUSION_FILE).exists()
    home = folder
    if is_fused and opening.for_features:
        # embed gives the features of the folder's own encoder, which is one part of the fusion.
        home = folder / SINGLE_FOLDER
        is_fused = False
    try:
        description = read_json(home / CLASSIFIER_FILE)
        if "target" not in description:
            description = _from_format_1(description)
        target = target_from_json(description["target"])
        arrays = safetensors.numpy.load((home / CLASSIFIER_ARRAYS_FILE).read_bytes())
        out_of_distribution = None
        if _FAMILIAR in arrays:
            out_of_distribution = OutOfDistribution(arrays.pop(_FAMILIAR), arrays.pop(_LIMITS))
        rule = DecisionRule(description["calibration"], out_of_distribution)
        of_reference = [name for name in arrays if name.startswith(_REFERENCE_PREFIX)]
        reference = Reference.from_arrays(
            {name.removeprefix(_REFERENCE_PREFIX): arrays.pop(name) for name in of_reference}
        )
        # In format 1, the classical encoder's references have no prefix.
        head_arrays = {name.removeprefix(_HEAD_PREFIX): array for name, array in arrays.items()}
        head = head_from_arrays(description["head"], head_arrays)
        caution = description["caution"]
    except (OSError, safetensors.SafetensorError, KeyError, TypeError) as error:
        raise FewsightError(
            f"The classifier in {folder} is damaged ({error}). Restore it or run again."
        ) from error

    precision = _precision_to_use(description, opening)
    if (folder / CHOSEN_ENCODER_FILE).exists():
        chosen = read_record(folder / CHOSEN_ENCODER_FILE, _ChosenEncoder)
        encoder = _load_chosen(chosen, folder, opening.device, rule, opening.for_features)
        caution = caution or chosen.caution
    else:
        if is_fused:
            encoder = _load_fused(folder, precision, opening)
        elif target.reads_patches:
            encoder = _load_patches(folder, opening.device)
        else:
            graph = _quick_graph(folder, precision, opening) if target.layer == "pooled" else None
            encoder = graph or _load_own(folder, opening.device)
        if (caution is None or home != folder) and (folder / RESULT).is_file():
            caution = " ".join(filter(None, [caution, read_json(folder / RESULT).get("caution")])) or None
    return PredictorParts(
        _computing_in(precision, encoder),
        head,
        rule,
        target,
        caution,
        reference,
        stored_structure(folder),
        description.get("naming_rule"),
    )


def _quick_graph(folder: Path, precision: Precision, opening: Opening) -> GraphEncoder | None:
    may_use_graph = opening.for_few_images and opening.device in ("auto", "cpu")
    return GraphEncoder.find(folder, precision) if may_use_graph else None


def _load_fused(folder: Path, precision: Precision, opening: Opening) -> FusedEncoder:
    """Return the fusion, with a part as its graph where that computes as the part would."""
    is_as_fitted = precision == stored_precision(folder)

    def load_part(place: Path) -> Encoder:
        graph = _quick_graph(place, precision, opening)
        if graph is None and is_as_fitted:
            # The part was left in float32 when the head was fitted.
            graph = _quick_graph(place, "fp32", opening)
        return graph or _load_own(place, opening.device)

    return FusedEncoder.stored_in(folder, load_part)


def _load_patches(folder: Path, device: str) -> Encoder:
    # These import PyTorch, which other predictors can do without.
    from fewsight.core.devices import resolve_device
    from fewsight.encoders.patches import PatchEncoder

    return PatchEncoder.stored_in(folder, lambda place: _load_own(place, device), resolve_device(device))


def stored_precision(folder: Path) -> Precision:
    """Return the arithmetic of the features that the folder's head was fitted on."""
    file = folder / CLASSIFIER_FILE
    return read_json(file).get("precision", "fp32") if file.is_file() else "fp32"


def stored_structure(folder: Path) -> Structure:
    """Return the options by which the data of the folder's head were read."""
    file = folder / CLASSIFIER_FILE
    try:
        options = read_json(file).get("structure", {}) if file.is_file() else {}
        unit = str(options.pop("unit", ""))
        return Structure.of(**options).model_copy(update={"unit": unit})
    except (TypeError, AttributeError) as error:
        raise FewsightError(f"{file} is damaged ({error}). Restore it or run again.") from error


def stored_score(folder: RunFolder, opening: Opening) -> ResultRow | None:
    """Return the headline score with which the predictor was stored, if it has one."""
    if opening.for_features and (folder.path / FUSION_FILE).exists():
        return None
    try:
        if folder.kind == "run" and (folder.path / RESULT).is_file():
            rows = read_json(folder.path / RESULT)["results"]
        elif folder.kind == "compare" and (folder.path / COMPARISON).is_file():
            rows = read_json(folder.path / COMPARISON)["chosen"]["results"]
            headlines = {target.metrics[0].name for target in TARGETS.values()}
            rows = [row for row in rows if row["metric"] in headlines]
        else:
            return None
        return ResultRow.model_validate(rows[0]) if rows else None
    except (KeyError, TypeError, ValueError) as error:
        raise FewsightError(f"The result in {folder.path} is damaged. Restore it or run again.") from error


def _precision_to_use(description: dict[str, Any], opening: Opening) -> Precision:
    stored = description.get("precision", "fp32")
    if opening.for_features:
        if stored != "fp32":
            notify(
                f"The model was fitted on features in {stored}. Unless these were embedded with --precision "
                f"{stored}, images that lie between two classes may get the other one.",
                kind="the features may be of another precision",
            )
        return "fp32"
    if opening.precision != "auto":
        return cast(Precision, opening.precision)
    # The last digits differ there, and int8 blows those up to errors as large as its own.
    if stored == "int8" and description.get("processor") != _processor_kind():
        _notify_of_fp32(stored, "on this kind of processor")
        return "fp32"
    return stored


def _computing_in(precision: Precision, encoder: Encoder) -> Encoder:
    rough = encoder.with_precision(precision)
    if rough.precision != precision:
        lacks_extra = precision == "int8" and not has_extra("onnx")
        _notify_of_fp32(precision, f"without {install_command('onnx')}" if lacks_extra else "here")
    return rough


def _notify_of_fp32(precision: str, where: str) -> None:
    notify(
        f"The model runs in fp32, as {precision} is not available {where}. Images that lie between two "
        "classes may get the other one.",
        kind="the model fell back to fp32",
    )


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


def _read_trained_layer(folder: Path, opening: Opening) -> PredictorParts:
    # This imports PyTorch, which a predictor that takes features does without.
    from fewsight.nn.weights import read_tensors

    tensors, description = read_tensors(folder / TRAINED_LAYER_FILE, "Restore it, or train again.")
    arrays = {name: tensor.float().numpy() for name, tensor in tensors.items()}
    target = (
        target_from_json(description["target"])
        if "target" in description
        else Classes(description["classes"])
    )
    return PredictorParts(
        # The layer was trained before any whitening was fitted.
        encoder=_computing_in(_precision_to_use({}, opening), _load_own(folder, opening.device).unwhitened()),
        head=head_from_arrays(target.head, arrays),
        rule=DecisionRule({"inverse_temperature": 1.0}, out_of_distribution=None),
        target=target,
        caution=(
            "This is the layer that the encoder was trained with. Its probabilities are not calibrated, "
            "and it cannot tell which images are unfamiliar. `fewsight run` makes a model that does both."
        ),
    )
