"""The model card of an export. It holds counts and class names, and no file name, path, group or pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, shareable_lines
from fewsight.core.records import read_record
from fewsight.core.results import Record, ScoredResult
from fewsight.core.run_folder import COMPARISON, RunFolder
from fewsight.encoders.base import Encoder
from fewsight.encoders.training_files import RawForm
from fewsight.predictor.export.check import CheckResult
from fewsight.predictor.predictor import Predictor
from fewsight.reporting.old_verdicts import old_verdict_notices
from fewsight.reporting.privacy import for_sharing
from fewsight.reporting.table_files import markdown_table, markdown_text
from fewsight.reporting.tables import score_table
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.base import Target
from fewsight.targets.masks import Masks
from fewsight.targets.multilabel import Multilabel
from fewsight.targets.numbers import Numbers
from fewsight.targets.registry import TARGETS
from fewsight.workflows.compare.result import CompareResult
from fewsight.workflows.pretrain.result import TrainingResult
from fewsight.workflows.run.result import RunResult

_RUNNING = """\
import json

import numpy as np
import onnxruntime
{library}

session = onnxruntime.InferenceSession("model.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
image = {image}
{outputs} = session.run(None, {{"image": np.atleast_3d(image)[None]}})"""


class _CardFacts(Record):
    """The parts of a model card that could hold a path, for :func:`for_sharing` to clean."""

    result: ScoredResult
    outside_weights: list[str]


@dataclass(frozen=True)
class ModelCard:
    """Describes a stored model for others."""

    encoder: Encoder
    result: ScoredResult
    outside_weights: list[str]

    @classmethod
    def of(cls, source: RunFolder, encoder: Encoder) -> Self:
        """Read the scores of the model in ``source``, which has to be finished."""
        result = _result_of(source)
        if isinstance(result, RunResult) and TARGETS[result.task].reads_patches and encoder.single is encoder:
            result = ScoredResult(
                summary="It is the network under a head on patches, whose score does not hold for it."
            )
        if isinstance(result, RunResult) and result.single_encoder and encoder.single is encoder:
            result = _of_single_encoder(result)
        facts = _CardFacts(result=result, outside_weights=list(encoder.pretrained_sources))
        facts = for_sharing(facts)
        return cls(encoder, facts.result, facts.outside_weights)

    def of_encoder(self, library: str, form: RawForm, agreement: CheckResult, notices: Sequence[str]) -> str:
        """Return the card of the encoder alone."""
        use = [
            "`load.py` defines `embed(images)`, and needs nothing of fewsight. "
            f"{_checked('features', agreement)}",
            '```python\nfrom load import embed\n\nfeatures = embed(["picture.jpg"])\n```',
            f"It takes paths, PIL pictures or arrays. The training files held {_pixels(form)}. Each band's "
            "`low` to `high` in `preprocessing.json` is mapped to 0 to 1, then standardised with its "
            "`mean` and `std`. Eight-bit values count in 255ths and 16-bit values in 65535ths, unless "
            "`files` gives another scale.",
        ]
        return self._text(library, "image-feature-extraction", "Image encoder", use, [], notices)

    def of_predictor(
        self,
        predictor: Predictor,
        outputs: Sequence[str],
        form: RawForm,
        agreement: CheckResult,
        notices: Sequence[str],
    ) -> str:
        """Return the card of the whole predictor."""
        use = [
            "`model.onnx` takes `image`: raw pixels [images, height, width, bands] of any size, with "
            f"{_pixels(form)}, in the units of the training files. Resizing and scaling are inside the "
            f"graph. It gives {', '.join(f'`{name}`' for name in outputs)}.",
            _of_outputs(predictor.target),
            f"```python\n{_running(form, outputs)}\n```",
            "`load.py` defines `predict(images)` for paths, PIL pictures or arrays. It also applies a file's "
            "rotation, colour profile and transparency, and decodes a large JPEG, as in training. "
            f"{_checked('answers', agreement)}",
        ]
        limits = [] if predictor.caution is None else [markdown_text(predictor.caution)]
        if any(predictor.rule.calibration.get("offsets", ())):
            limits.append(
                "`label` applies a threshold for a minimum recall, so it may not be the likeliest class."
            )
        test = predictor.rule.out_of_distribution
        if test is None:
            limits.append("`unfamiliar` is always false, as this model cannot tell.")
        else:
            limits.append(
                "Where `unfamiliar` is true, the other outputs cannot be trusted. To tell that, the graph "
                f"holds the features of {counted(len(test.familiar), 'training image')}, which may reveal "
                "something of them."
            )
        if predictor.ground_size is not None:
            size = predictor.ground_size
            limits.append(
                f"The training images were {size.usual:,.4g} {size.unit} across. The graph cannot check that "
                "yours are, and at another ground size its answers are wrong."
            )
        task = "image-classification" if predictor.legend is None else "image-segmentation"
        return self._text("onnx", task, "Image model", use, limits, notices)

    def _text(
        self, library: str, task: str, title: str, use: list[str], limits: list[str], notices: Sequence[str]
    ) -> str:
        encoder = self.encoder
        result = self.result
        training = f"{markdown_text(result.chosen)} " if isinstance(result, TrainingResult) else ""
        origin = "No outside weights were used."
        if self.outside_weights:
            sources = markdown_text(", ".join(self.outside_weights))
            origin = f"It derives from {sources}, whose licence and biases carry over."
        if encoder.precision == "int8":
            origin += " It computes in int8, with operators that only ONNX Runtime has."
        scores = [markdown_table(score_table(result.results)).rstrip()] if result.results else []
        sections = [
            f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags:\n- fewsight\n---",
            f"# {title}",
            f"{training}The encoder has {encoder.parameter_count:,} parameters and gives {encoder.width} "
            f"features an image. It sees {encoder.view}. {origin}",
            "## Use",
            *use,
            "## Scores",
            markdown_text(result.summary),
            *scores,
            "## Limits",
            "The scores hold for images like those tested. Other cameras, scenes or classes need a new test.",
            *limits,
            *(
                f"- {markdown_text(line)}"
                for line in dict.fromkeys([*result.notices, *shareable_lines(notices)])
            ),
        ]
        return "\n\n".join(sections) + "\n"


def _result_of(source: RunFolder) -> ScoredResult:
    if source.kind == "encoder":
        return ScoredResult(summary="It was trained in a study, whose report has its scores.")
    if source.kind != "compare":
        return (RunResult if source.kind == "run" else TrainingResult).load(source.path)
    if not (source.path / COMPARISON).exists():
        raise FewsightError(f"The comparison in {source.path} has not finished. Repeat its command.")
    result = read_record(source.path / COMPARISON, CompareResult)
    chosen = [] if result.chosen is None else result.chosen.results
    notices = [*result.notices, *old_verdict_notices(source.path)]
    return result.model_copy(update={"results": chosen, "notices": notices})


def _of_single_encoder(result: RunResult) -> ScoredResult:
    """Return the scores of the part that stands for a fused model, without any of the whole's."""
    own = [row for row in result.results if row.encoder == result.single_encoder]
    rivals = [row for row in result.results if row.encoder in ("untrained", "pixels", "file properties")]
    summary = "This is one part of a fused model, whose score does not hold for it."
    if own:
        summary += f" Probes on it alone score as follows on {own[0].n:,} {result.scored_on}."
    return ScoredResult(summary=" ".join(filter(None, [summary, result.caution])), results=own + rivals)


def _of_outputs(target: Target) -> str:
    if isinstance(target, Numbers):
        return "`low` and `high` are the limits of a 95% prediction interval around `value`."
    if isinstance(target, Masks):
        return (
            "`mask` [images, height, width] holds each pixel's place in the `classes` of its metadata: "
            f"{markdown_text(', '.join(target.names))}. `values` there lists what each is in the training "
            "masks."
        )
    if isinstance(target, Anomalies):
        return (
            "`label` is 1, for an anomaly, where `score` is above 1. The graph holds features of thousands "
            "of patches of the good images, which may reveal something of them."
        )
    several = " `label` is true for each of them that passes its threshold." * isinstance(target, Multilabel)
    return f"Its metadata list the `classes`: {markdown_text(', '.join(target.names))}.{several}"


def _pixels(form: RawForm) -> str:
    return f"{counted(form.bands, 'band')} of {form.type}"


def _checked(what: str, agreement: CheckResult) -> str:
    images = counted(agreement.images, "real image") if agreement.images else "made-up images alone"
    return f"On export its {what} were within {agreement.largest_difference:.0e} of fewsight's, on {images}."


def _running(form: RawForm, outputs: Sequence[str]) -> str:
    if form.type == "uint8" and form.bands in (1, 3):
        library = "from PIL import Image"
        image = f'np.asarray(Image.open("picture.jpg").convert("{"RGB" if form.bands == 3 else "L"}"))'
    else:
        library = "import tifffile"
        image = 'tifffile.imread("tile.tif")  # If the bands come first, move them last.'
    return _RUNNING.format(library=library, image=image, outputs=", ".join(outputs))
