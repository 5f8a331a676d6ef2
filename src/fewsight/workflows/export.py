"""``export`` writes a stored encoder for other tools, with its preprocessing and a model card."""

from pathlib import Path

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.extras import require_extra
from fewsight.core.outputs import write_text
from fewsight.core.results import Record, Result
from fewsight.core.run_folder import RunFolder, claim
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.predictor.export import transformers
from fewsight.predictor.export.onnx import export_onnx
from fewsight.predictor.export.timm import export_timm
from fewsight.reporting.privacy import for_sharing
from fewsight.reporting.table_files import markdown_table, markdown_text
from fewsight.reporting.tables import score_table
from fewsight.workflows.pretrain.result import TrainingResult
from fewsight.workflows.run.result import RunResult

_FORMATS = {"timm": export_timm, "transformers": transformers.export_transformers, "onnx": export_onnx}
_RESULTS: dict[str, type[TrainingResult]] = {"run": RunResult, "pretrain": TrainingResult}


class Exported(Result):
    """The result of ``export``."""

    out: Path
    format: str
    snippet: str
    """Python that loads the model without fewsight, and defines ``embed(images)``."""
    largest_difference: float
    """Between the snippet's features and ours, on made-up images."""


def export(folder: str | Path, out: str | Path, *, format: str = "timm") -> Exported:
    """Write the encoder in ``folder`` to the new folder ``out``, checked against our own features.

    ``format`` is ``timm``, ``transformers`` or ``onnx``. The folder also gets the preprocessing, a model
    card and ``load.py``.
    """
    if format not in _FORMATS:
        raise unknown_name("format", format, _FORMATS)
    source = RunFolder.open(folder)
    if source.kind not in _RESULTS:
        raise FewsightError(
            f"{source.path} holds the output of `fewsight {source.kind}`. Name an output of run or pretrain."
        )
    encoder = load_encoder(source.path.absolute(), device="cpu")
    result = _RESULTS[source.kind].load(source.path)
    if not isinstance(encoder, NetworkEncoder) or not encoder.is_trainable:
        names = ", ".join(encoder.pretrained_sources)
        fix = f"Load {names} with its own library." if names else "Use fewsight embed for its features."
        raise FewsightError(f"The encoder of {source.path} is not one network that fewsight holds. {fix}")
    _check_format(encoder, format)
    with claim(out, "export", {"format": format, "encoder": encoder.fingerprint()}) as target:
        snippet, difference = _FORMATS[format](encoder, target.path)
        write_text(target.path / "README.md", _model_card(result, encoder, format, difference))
    return Exported(out=target.path, format=format, snippet=snippet, largest_difference=difference)


def _check_format(encoder: NetworkEncoder, format: str) -> None:
    config = encoder.backbone.config
    if format == "onnx":
        require_extra("onnx", "ONNX export")
    elif config.is_plugin:
        raise FewsightError(f"{format} does not know the backbone {config.kind}. Use --format onnx.")
    elif format == "transformers" and (reason := transformers.refusal(config)):
        raise FewsightError(f"This encoder has no form in transformers: {reason}. Use --format timm or onnx.")


class _CardFacts(Record):
    """The parts of a model card that could hold a path, for :func:`for_sharing` to clean."""

    result: TrainingResult
    outside_weights: list[str]


def _model_card(result: TrainingResult, encoder: NetworkEncoder, library: str, difference: float) -> str:
    """Describe the model for others. The card holds counts, and no file name, path, group or pixel."""
    facts = for_sharing(_CardFacts(result=result, outside_weights=list(encoder.pretrained_sources)))
    result = facts.result
    origin = "No outside weights were used."
    if facts.outside_weights:
        sources = markdown_text(", ".join(facts.outside_weights))
        origin = f"It derives from {sources}, whose licence and biases carry over."
    height, width = encoder.preprocessing.size
    fitted = f"stretched whole to {height} × {width} pixels (bicubic)"
    if encoder.preprocessing.fit == "crop":
        fitted = f"resized and cut to its central {height} × {width} pixels"
    scores = [markdown_table(score_table(result.results)).rstrip()] if result.results else []
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: image-feature-extraction\ntags:\n- fewsight\n---",
        "# Image encoder",
        f"{markdown_text(result.chosen)} It has {result.parameters:,} parameters and gives {result.width} "
        f"features an image. {origin}",
        "## Use",
        "`load.py` defines `embed(images)`, and needs nothing of fewsight. On export its features were "
        f"within {difference:.0e} of fewsight's.",
        "```python\nfrom PIL import Image\nfrom load import embed\n\n"
        'features = embed([Image.open("picture.jpg")])\n```',
        f"Each image, with {encoder.backbone.bands} bands, is {fitted}. Each band's `low` to `high` in "
        "`preprocessing.json` is mapped to 0 to 1, then standardised with its `mean` and `std`. Eight-bit "
        "values count in 255ths and 16-bit values in 65535ths.",
        "## Scores",
        markdown_text(result.summary),
        *scores,
        "## Limits",
        "The scores hold for images like those tested. Other cameras, scenes or classes need a new test.",
        *(f"- {markdown_text(notice)}" for notice in result.notices),
    ]
    return "\n\n".join(sections) + "\n"
