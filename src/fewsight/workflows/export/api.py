"""``export``: write a stored encoder or predictor for other tools, and check it."""

from dataclasses import replace
from pathlib import Path

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.extras import require_extra
from fewsight.core.messages import collect_notices, examples, notify
from fewsight.core.outputs import file_hash, write_text
from fewsight.core.results import Result
from fewsight.core.run_folder import CLASSIFIER_ARRAYS_FILE, MANIFEST, TRAINED_LAYER_FILE, RunFolder, claim
from fewsight.data.loading import Data
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.predictor.export import transformers
from fewsight.predictor.export.check import CheckResult, ExportCheck
from fewsight.predictor.export.onnx import PredictorNetwork, export_onnx, export_predictor
from fewsight.predictor.export.plain_torch import export_torch
from fewsight.predictor.export.snippet import Loading, snippet_for, write_settings
from fewsight.predictor.export.timm import export_timm
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.storage import stored_precision
from fewsight.workflows.export.card import ModelCard

_FORMATS = {
    "timm": export_timm,
    "transformers": transformers.export_transformers,
    "torch": export_torch,
    "onnx": export_onnx,
}
_PRECISIONS = ("auto", "fp32", "int8")
_KINDS_WITH_A_MODEL = ("run", "pretrain", "compare", "encoder")


class Exported(Result):
    """The result of ``export``."""

    out: Path
    format: str
    snippet: str
    """Python that loads the model without fewsight. It defines ``embed(images)``, or ``predict(images)``."""
    largest_difference: float
    """Between the snippet's features, or its probabilities, and ours."""
    checked_images: int
    """How many of the user's images that holds for, besides made-up ones."""


def export(
    folder: str | Path,
    out: str | Path,
    *,
    format: str | None = None,
    with_head: bool = False,
    data: Data | None = None,
    precision: str = "auto",
) -> Exported:
    """Write the model in ``folder`` to the new folder ``out``, and check that it gives our results.

    The new folder also gets the preprocessing, a model card and ``load.py``.

    Args:
        folder: An output of ``run``, ``pretrain`` or ``compare``, or one of a study's encoders.
        format: ``timm``, ``transformers``, ``torch`` or ``onnx``. For an encoder, the default is ``timm`` or,
            for a ``patchnet``, ``torch``.
        with_head: Write the whole predictor as ONNX, from raw pixels to answers, and not the encoder alone.
        data: Images like those that it will be given, to check it on in place of the training images.
        precision: ``fp32`` or ``int8``. ``auto`` is int8 for a whole predictor that was fitted on it.
    """
    format = format or ("onnx" if with_head else None)
    if format is not None and format not in _FORMATS:
        raise unknown_name("format", format, _FORMATS)
    if with_head and format != "onnx":
        raise FewsightError(
            "Only ONNX holds a whole predictor. Leave out --format, or --with-head for the encoder in "
            f"{format}."
        )
    if precision not in _PRECISIONS:
        raise FewsightError(f"A model cannot be exported in '{precision}'. Choose {', '.join(_PRECISIONS)}.")
    if precision == "int8" and format != "onnx":
        raise FewsightError("Only ONNX holds a model in int8. Add --format onnx or --with-head.")
    if format == "onnx":
        require_extra("onnx", "ONNX export")
    source = _open(folder)
    with collect_notices() as notices:
        if with_head:
            exported = _export_predictor(source, out, data, precision, notices)
        else:
            exported = _export_encoder(source, out, format, data, precision, notices)
    return exported.model_copy(update={"notices": notices})


def _open(folder: str | Path) -> RunFolder:
    source = RunFolder.open(folder)
    if source.kind in _KINDS_WITH_A_MODEL:
        return source
    fix = "Name an output of run, pretrain or compare."
    encoders = sorted(file.parent for file in source.path.glob(f"cells/*/encoders/*/{MANIFEST}"))
    if encoders:
        fix = f"Name one of its encoders: {examples(encoders)}."
    raise FewsightError(f"{source.path} holds the output of `fewsight {source.kind}`. {fix}")


def _export_predictor(
    source: RunFolder, out: str | Path, data: Data | None, precision: str, notices: list[str]
) -> Exported:
    predictor = Predictor.load(source.path, "cpu", precision="fp32")
    check = ExportCheck.of(source.path, PredictorNetwork(predictor).preprocessings[0], data)
    is_its_own = stored_precision(source.path) == "int8"
    if precision == "int8" or (precision == "auto" and is_its_own):
        predictor = replace(predictor, encoder=check.in_int8(predictor.encoder, is_its_own))
    network = PredictorNetwork(predictor)
    card = ModelCard.of(source, predictor.encoder)
    head_files = [source.path / name for name in (CLASSIFIER_ARRAYS_FILE, TRAINED_LAYER_FILE)]
    head = file_hash(next(filter(Path.exists, head_files)))
    request = {"format": "onnx", "encoder": predictor.encoder.fingerprint(), "head": head}
    with claim(out, "export", request) as target:
        loading = export_predictor(network, check.form, target.path)
        snippet = _prepare_snippet(target.path, check, loading)
        agreement = check.of_predictor(predictor, snippet, loading.library)
        text = card.of_predictor(predictor, network.output_names, check.form, agreement, notices)
        # The card has the caution's own words.
        if predictor.caution:
            notify(predictor.caution, kind="the model carries a caution")
        return _finish(target.path, "onnx", check, loading, agreement, text)


def _export_encoder(
    source: RunFolder,
    out: str | Path,
    format: str | None,
    data: Data | None,
    precision: str,
    notices: list[str],
) -> Exported:
    encoder = load_encoder(source.path.absolute(), device="cpu")
    if not isinstance(encoder, NetworkEncoder) or not encoder.is_trainable:
        names = ", ".join(encoder.pretrained_sources)
        fix = f"Load {names} with its own library." if names else "Use fewsight embed for its features."
        raise FewsightError(f"The encoder of {source.path} is not one network that fewsight holds. {fix}")
    format = _checked_format(encoder, format)
    check = ExportCheck.of(source.path, encoder.preprocessing, data)
    if precision == "int8":
        encoder = check.in_int8(encoder)
    card = ModelCard.of(source, encoder)
    with claim(out, "export", {"format": format, "encoder": encoder.fingerprint()}) as target:
        loading = _FORMATS[format](encoder, target.path)
        snippet = _prepare_snippet(target.path, check, loading)
        agreement = check.of_encoder(encoder, snippet, loading.library)
        text = card.of_encoder(format, check.form, agreement, notices)
        return _finish(target.path, format, check, loading, agreement, text)


def _checked_format(encoder: NetworkEncoder, format: str | None) -> str:
    config = encoder.backbone.config
    fit = encoder.preprocessing.fit
    if fit == "windows" or (fit == "pad" and format == "transformers"):
        fix = (
            "Add --with-head, which exports the whole model"
            if fit == "windows"
            else "Use --format timm or onnx"
        )
        raise FewsightError(f"This export cannot prepare images by --fit {fit}. {fix}.")
    is_patch_net = config.kind == "patchnet"
    format = format or ("torch" if is_patch_net else "timm")
    if is_patch_net and format in ("timm", "transformers"):
        raise FewsightError(
            f"{format} does not have this network. Leave out --format, or use onnx. For a network that timm "
            "has, train with --set backbone.kind=conv."
        )
    if format == "torch" and not is_patch_net:
        raise FewsightError("The format torch is only for a patchnet. Leave out --format.")
    if config.is_plugin and format != "onnx":
        raise FewsightError(f"{format} does not know the backbone {config.kind}. Use --format onnx.")
    if format == "transformers" and (reason := transformers.refusal(config)):
        raise FewsightError(f"This encoder has no form in transformers: {reason}. Use --format timm or onnx.")
    return format


def _prepare_snippet(folder: Path, check: ExportCheck, loading: Loading) -> str:
    """Write the settings that the code reads, and return that code."""
    write_settings(folder, check.preprocessing, check.form)
    return snippet_for(check.preprocessing, loading, folder)


def _finish(
    folder: Path, format: str, check: ExportCheck, loading: Loading, agreement: CheckResult, card: str
) -> Exported:
    """Write the code and the card, which only an export that has passed its check gets."""
    write_text(folder / "load.py", snippet_for(check.preprocessing, loading, None))
    write_text(folder / "README.md", card)
    return Exported(
        out=folder,
        format=format,
        snippet=snippet_for(check.preprocessing, loading, folder),
        largest_difference=agreement.largest_difference,
        checked_images=agreement.images,
    )
