"""``sensitivity``: does an encoder respond to the cue that should decide the label, or to something else?

The diagnostic is that of "Pretraining Objective Matters in Extreme Low-Data FGVC", with each original
held out of the fit, a common scale, intervals and a sham edit added.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from fewsight.core.config import Config, Overrides, build_config, identity
from fewsight.core.errors import FewsightError, check_known
from fewsight.core.messages import collect_notices, notify
from fewsight.core.records import store_picture, write_record
from fewsight.core.results import write_rows
from fewsight.core.run_folder import check_claimable, claim, format_of
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands, preview
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, GroupColumns, load_images
from fewsight.encoders import cache
from fewsight.evaluation.cross_validation import Representation
from fewsight.evaluation.task import Task
from fewsight.heads.settings import Strength
from fewsight.workflows.compare.encoders import PAPER_ENCODERS, EncoderLoader, encoder_specs
from fewsight.workflows.compare.inputs import fairly_scorable, labelled_training_part, task_for
from fewsight.workflows.sensitivity import result as record
from fewsight.workflows.sensitivity.copies import (
    BUILT_IN,
    EditedCopies,
    Editor,
    NotApplicable,
    find_originals,
)
from fewsight.workflows.sensitivity.margins import Margins, held_out_margins, margin_rows, with_adjusted_p
from fewsight.workflows.sensitivity.report import draw
from fewsight.workflows.sensitivity.result import summarise

_EXAMPLES = 4


class SensitivitySettings(Config):
    c: Strength = 1.0
    most_edits: int = Field(200, ge=2)


def sensitivity(
    data: Data,
    edited: Data | None = None,
    encoder: str | Path | Sequence[str | Path] | None = None,
    *,
    edit: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    group: GroupColumns = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> record.SensitivityResult:
    """How much an edit lowers each encoder's margin for an image's own class.

    Args:
        data: The labelled originals.
        edited: Edited copies of some of them, under the same file names.
        encoder: One or several. By default the paper's four families.
        edit: The built-in ``spots`` or ``background``. By default both, unless ``edited`` is given.
        label: Edit only images of these classes.
        out: A folder for the report.
        settings: The keys listed in ``docs/compare.md``.
    """
    config, specs = build_config(SensitivitySettings, settings), encoder_specs(encoder)
    built_in = _known("edit", edit, BUILT_IN) or (list(BUILT_IN) if edited is None else [])
    if out is not None:
        check_claimable(out, "sensitivity")
    with collect_notices() as notices:
        loaded = load_images(data, group=group)
        given = labelled_training_part(loaded)
        originals = fairly_scorable(given, loaded, specs)
        supplied = None if edited is None else load_images(edited)
        task, labels = task_for(originals, seed), _known("class", label, originals.classes)
        loader = EncoderLoader(originals, seed, device, parse_bands(bands))
        editor = Editor(
            originals,
            task,
            loader.scaling,
            loader.bands,
            _editable(originals, task, labels),
            config.most_edits,
        )
        copies = _make_copies(editor, _edits_of(originals, given, supplied), built_in)

        def measure(spec: str) -> list[Margins]:
            model = loader.load(spec)
            training = Representation(cache.features(model, originals), needs_references=spec == "classical")
            margins = []
            for each in copies:
                # Unless they were shrunk for editing, the clean copies have been embedded already.
                unchanged = np.array_equal(each.clean.sizes, originals.sizes[each.rows])
                clean = training.features[each.rows] if unchanged else cache.features(model, each.clean)
                versions = [clean, cache.features(model, each.edited), cache.features(model, each.sham)]
                margins.append(held_out_margins(training, each.rows, versions, task, each.folds, config.c))
            return margins

        measured = loader.each(specs or PAPER_ENCODERS, measure, stand_ins=not specs)
        rows, differences, pairs = [], [], []
        for index, each in enumerate(copies):
            for name, margins in measured.items():
                names = {"encoder": name, "dataset": originals.name, "edit": each.name}
                own, beyond = margin_rows(margins[index], task.groups[each.sources], **names)
                rows += own
                differences.append(beyond)
                pairs += _pairs(name, each, margins[index], originals)
        differences = with_adjusted_p(differences)
        result = record.SensitivityResult(
            dataset=originals.name,
            summary=summarise(differences),
            results=rows,
            differences=differences,
            margins=pairs,
            examples={},
            unavailable=loader.unavailable,
            skipped=[*originals.skipped, *([] if supplied is None else supplied.skipped)],
            notices=notices,
        )
    if out is None:
        return result
    if format_of(out) == 1:
        given = splits_0_1.as_first_read(given, out, "data")
    request = {
        "data": given.fingerprint(),
        "edited": None if supplied is None else supplied.fingerprint(),
        "edits": built_in,
        "labels": labels,
        "encoders": specs,
        "bands": loader.bands,
        "seed": seed,
        "settings": identity(config),
    }
    with claim(out, "sensitivity", request) as folder:
        return _write(folder.path, result, copies, editor)


def _known(kind: str, given: str | Sequence[str] | None, known: Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))
    check_known(kind, names, known)
    return names


def _editable(originals: ImageDataset, task: Task, labels: list[str]) -> np.ndarray:
    wanted = (task.scorable & np.isin(originals.classes, labels or originals.classes))[task.labels]
    if not wanted.any():
        raise FewsightError(
            "The classes named with --label each sit in one group, so none can be tested. Name others."
        )
    return wanted


def _edits_of(
    originals: ImageDataset, given: ImageDataset, supplied: ImageDataset | None
) -> ImageDataset | None:
    """Return ``supplied`` without the edits of those ``given`` images that were left out of ``originals``."""
    if supplied is None:
        return None
    kept = set(originals.paths)
    sources = find_originals(given.paths, supplied)
    return supplied.subset([row for row, source in enumerate(sources) if given.paths[source] in kept])


def _make_copies(editor: Editor, supplied: ImageDataset | None, built_in: list[str]) -> list[EditedCopies]:
    copies = [] if supplied is None else [editor.supplied(supplied)]
    if "spots" in built_in:
        copies.append(editor.spots())
    if "background" in built_in:
        try:
            copies.append(editor.background())
        except NotApplicable as reason:
            if not copies:
                raise
            notify(f"No background swap was made. {reason}", kind="no background swap was made")
    return copies


def _pairs(
    encoder: str, copies: EditedCopies, margins: Margins, originals: ImageDataset
) -> list[record.PairMargins]:
    return [
        record.PairMargins(
            encoder=encoder,
            edit=copies.name,
            path=originals.paths[row],
            label=str(originals.labels[row]),
            original=margins.clean[index],
            edited=margins.edited[index],
            sham=margins.sham[index],
        )
        for index, row in enumerate(copies.rows)
    ]


def _write(
    folder: Path, result: record.SensitivityResult, copies: Sequence[EditedCopies], editor: Editor
) -> record.SensitivityResult:
    examples = {}
    for each in copies:
        shown = np.unique(np.linspace(0, len(each.rows) - 1, _EXAMPLES).astype(int))
        examples[each.name] = [editor.originals.paths[row] for row in each.rows[shown]]
        for example, index in enumerate(shown):
            for version, images in zip(record.VERSIONS, (each.clean, each.edited, each.sham), strict=True):
                pixels = preview(images.read(index), editor.scaling, editor.bands)
                store_picture(folder, record.picture_name(each.name, example, version), pixels)
    result = result.model_copy(update={"examples": examples})
    write_rows(folder / "results.csv", result.results)
    write_rows(folder / "margins.csv", result.margins, record.PairMargins)
    write_record(folder / record.RESULT_FILE, result)
    return result.model_copy(update={"out": folder, "report": draw(folder)})
