"""``compare``: a cross-validated ranking of encoders for a small labelled set.

The protocol is that of "Pretraining Objective Matters in Extreme Low-Data FGVC". ``docs/papers.md``
lists where it departs from the paper.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.config import Overrides, build_config, identity
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, notify, say, without_progress
from fewsight.core.results import LEVEL, ResultRow
from fewsight.core.run_folder import check_claimable, format_of
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.batches import batch_fingerprint
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.inventory import claim_for_data
from fewsight.data.loading import Data, load_data
from fewsight.data.stored_features import names_features
from fewsight.data.structure import GroupColumns, Order, Structure, Titles, Values
from fewsight.encoders.base import DEFAULT_BASELINES, DEFAULT_CHANNEL_FORMS, DEFAULT_MODELS
from fewsight.encoders.baselines import GaussianEncoder
from fewsight.encoders.given import GivenFeatures
from fewsight.encoders.loading import check_apart, with_channel_forms
from fewsight.encoders.precision import checked_precision
from fewsight.evaluation.amount_comparison import comparison_type
from fewsight.evaluation.chosen_labels import chosen_caution
from fewsight.evaluation.labelled_set import fairly_scorable, labelled_training_part
from fewsight.evaluation.ranking import Comparison, Entrant, Ranking, adjusted_floors
from fewsight.evaluation.recall import class_recalls, weak_classes
from fewsight.heads.transforms import head_for
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades
from fewsight.workflows.compare.baselines import Baselines
from fewsight.workflows.compare.encoders import Embedded, EncoderLoader, encoder_specs
from fewsight.workflows.compare.result import Choice, CompareResult, EncoderFacts, summarise
from fewsight.workflows.compare.settings import CompareSettings, chosen_probes, parse_grades

_NOISE = GaussianEncoder.name
_NOT_SHOWN = "`compare` did not show that this classifier beats luck."


def compare(
    data: Data,
    encoder: str | Path | Sequence[str | Path] | None = None,
    *,
    probe: str | Sequence[str] | None = None,
    permutations: int | None = None,
    order: Order = None,
    out: str | Path | None = None,
    task: str | None = None,
    column: Titles = None,
    masks: str | Path | None = None,
    void: Values = None,
    normal: Values = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    batch: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    encoding: str | None = None,
    precision: str = "fp32",
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> CompareResult:
    """Rank encoders on labelled ``data``, and say whether the ranking is more than luck.

    Args:
        data: Labelled images, or an ``.npz`` of features.
        encoder: One or several. By default the four models of :func:`run`, and the baselines.
        probe: For classes: ``logistic``, ``svm``, ``forest`` or ``xgboost``. By default the first two.
        permutations: Label shuffles for each test. By default 1,000 on a small set, and 99 for trees.
        order: The classes from the lowest grade to the highest, which adds a weighted kappa.
        task: With ``column``, says what the labels are, as in :func:`run`. ``ordinal`` ranks by that kappa.
        out: A folder for the report, and for the classifier that :func:`predict` uses.
        fit: How a model sees an image: ``stretch`` (the default), ``pad``, ``windows`` or ``crop``.
        encoding: The text encoding of a table or of an archive's names, where the guess is wrong.
        precision: The arithmetic of the encoders, as in :func:`embed`.
        settings: The keys listed in ``docs/compare.md``.
    """
    config = build_config(CompareSettings, settings)
    structure = Structure.of(
        group, group_pattern, batch, channel_pattern, z, task, column, None, masks, void, normal
    )
    if structure.task == Grades.kind or (order and structure.task not in (None, Classes.kind)):
        structure = structure.over(Structure.of(task=task, order=order))
    elif order:
        structure = structure.model_copy(update={"task": Classes.kind})
    specs = encoder_specs(encoder)
    checked_precision(precision)
    check_apart(specs, out)
    if out is not None:
        check_claimable(out, "compare")
    with collect_notices() as notices, ExitStack() as stack:
        with splits_0_1.applied(out is not None and format_of(out) == 1):
            loaded = load_data(data, structure, encoding=encoding, takes_patch_tasks=True)
        if loaded.target.reads_patches:
            # It imports PyTorch, which a comparison of features does without.
            from fewsight.workflows.compare.patches import compare_patch_models

            if out is not None or probe or permutations:
                raise FewsightError(
                    f"For {loaded.target_kind}, compare has one head, shuffles no labels and stores no "
                    "model. Leave out --probe, --permutations and --out, and give the best encoder to "
                    "fewsight run."
                )
            ranked = compare_patch_models(loaded, specs, fit, parse_bands(bands), precision, seed, device)
            return ranked.model_copy(update={"notices": notices})
        given = labelled_training_part(loaded)
        labelled = fairly_scorable(given, loaded, specs)
        keeps_old_folds = False
        if out is not None and format_of(out) == 1:
            given = splits_0_1.as_first_read(given, out, "data")
            keeps_old_folds = splits_0_1.is_sound_for(labelled)
        stack.enter_context(splits_0_1.applied(keeps_old_folds))

        target = labelled.target
        probes = chosen_probes(probe, target)
        grades = None if structure.order else parse_grades(order, labelled.classes)
        comparison = comparison_type(target).of(
            labelled, seed, config.folds, config.repeats_for(len(labelled)), grades
        )
        shuffles = config.permutations(len(given), probes, permutations)
        loader = EncoderLoader(labelled, seed, device, parse_bands(bands), fit, out, precision)
        embedded, untrained = _embed(loader, specs)
        folder = None
        if out is not None:
            request = {
                "data": given.fingerprint(),
                "encoders": specs,
                "permutations": shuffles,
                "order": None if grades is None else grades.tolist(),
                "bands": loader.bands,
                "seed": seed,
                "settings": identity(config),
                **loader.in_request(),
                **batch_fingerprint([given]),
            }
            folder = stack.enter_context(claim_for_data(out, "compare", request, {"data": given})).path

        of_classes = f" of {len(labelled.classes)} {target.noun}" if labelled.classes else ""
        say(f"Scoring {len(labelled):,} images{of_classes} by {comparison.scheme}.")
        ranking = _rank(comparison, embedded, shuffles, config)
        baselines = None if ranking is None else Baselines.of(ranking, embedded, untrained, loader, config)
        rows = [] if ranking is None else ranking.rows()
        facts = [each.facts for each in embedded.values()]
        has_default_encoders = not specs and not isinstance(labelled, FeatureDataset)
        if has_default_encoders or _NOISE in specs:
            rows += _noise_rows(comparison, labelled, probes, config)
            facts.append(EncoderFacts(name=_NOISE, features=GaussianEncoder.width))
        counts = Counter(labelled.labels)
        result = CompareResult(
            **_findings(ranking, baselines, labelled),
            results=rows,
            dataset=labelled.name,
            task=target.kind,
            images=len(labelled),
            classes={name: counts[name] for name in labelled.classes},
            units=len(np.unique(comparison.groups)),
            scheme=str(comparison.scheme),
            majority_rate=max(counts.values()) / len(labelled),
            permutations=shuffles,
            p_floor={name: 1 / (1 + count) for name, count in shuffles.items() if count},
            encoders=facts,
            unavailable=loader.unavailable,
            skipped=list(labelled.skipped),
            notices=notices,
        )
        if folder is None:
            return result
        # The report needs Matplotlib, which is slow to import.
        from fewsight.workflows.compare.output import write_output

        report = write_output(folder, result, ranking, embedded, loader, structure)
        return result.model_copy(update={"out": folder, "report": report})


def _embed(loader: EncoderLoader, specs: list[str]) -> tuple[dict[str, Embedded], list[Embedded]]:
    """Return the features under every encoder but the noise, and under the trained ones untrained."""
    data = loader.data
    untrained = []

    def embed(spec: str) -> Embedded:
        encoder = GivenFeatures.read(spec) if names_features(spec) else loader.load(spec)
        if isinstance(data, ImageDataset):
            before = encoder.untrained(data, loader.seed, f"{spec} (untrained)")
            if before is not None:
                untrained.append(Embedded.of(before.name, before, loader))
        return Embedded.of(spec, encoder, loader)

    if isinstance(data, FeatureDataset):
        embedded = {data.name: Embedded.of(data.name, GivenFeatures.of(data), loader)}
        embedded |= {spec: embed(spec) for spec in specs if spec != _NOISE}
    else:
        if loader.out is None or format_of(loader.out) > 1:
            most = None if specs else DEFAULT_CHANNEL_FORMS
            specs = with_channel_forms(specs or [*DEFAULT_MODELS, *DEFAULT_BASELINES], loader.scaling, most)
        specs = specs or loader.defaults([*DEFAULT_MODELS, *DEFAULT_BASELINES])
        embedded = loader.each([spec for spec in specs if spec != _NOISE], embed)
    for name, each in embedded.items():
        if not np.ptp(each.features, axis=0).any():
            notify(
                f"{name} gives every image the same features, so its scores say nothing about the images.",
                kind="an encoder gives every image the same features",
            )
    return embedded, untrained


def _rank(
    comparison: Comparison,
    embedded: Mapping[str, Embedded],
    shuffles: Mapping[str, int],
    config: CompareSettings,
) -> Ranking | None:
    """Score and test every encoder under every probe. There is no ranking if only noise was asked for."""
    if not embedded:
        return None
    for probe, floor in adjusted_floors(shuffles, len(embedded)).items():
        if floor >= LEVEL:
            needed = int(floor * (1 + shuffles[probe]) / LEVEL + 1e-6)
            notify(
                f"With {shuffles[probe]:,} permutations, the {probe} probe's adjusted p cannot go below "
                f"{min(floor, 1):.2g}. It takes --permutations {needed} or more to pass {LEVEL}.",
                kind="too few permutations for a finding",
            )
    if comparison.tests_by_least_squares and any(
        count and config.head(probe).is_batched for probe, count in shuffles.items()
    ):
        notify(
            "On so large a set, the linear probes share one permutation test, of a least-squares classifier.",
            kind="the linear probes were tested through least squares",
        )
    entrants = [
        Entrant(name, head_for(each.stand_in, config.head(probe)), each.features, count)
        for name, each in embedded.items()
        for probe, count in shuffles.items()
    ]
    return comparison.rank(entrants)


def _noise_rows(
    comparison: Comparison, labelled: Dataset, probes: Sequence[str], config: CompareSettings
) -> list[ResultRow]:
    def draw(seed: int) -> np.ndarray:
        with without_progress():
            return GaussianEncoder(seed).features(labelled)

    rows = []
    for probe in probes:
        draws = config.noise_draws(len(labelled), probe)
        rows += comparison.noise_rows(_NOISE, config.head(probe), draw, draws)
    return rows


def _findings(ranking: Ranking | None, baselines: Baselines | None, labelled: Dataset) -> dict[str, Any]:
    """Return the fields of the result that say which encoder to use, and how sure that is."""
    if ranking is None or baselines is None:
        return {
            "chosen": None,
            "verdict": "untested",
            "summary": "Only noise was scored, which shows what chance can do on these labels. "
            "Name an encoder too.",
        }
    winner = ranking.winner
    behind = ranking.behind_the_winner()
    encoders = dict.fromkeys(result.encoder for result in ranking.results)
    chosen = Choice(
        encoder=winner.encoder,
        probe=winner.protocol,
        results=ranking.corrected_rows(),
        indistinguishable=[name for name in encoders if name not in (winner.encoder, *behind)],
        behind=behind,
    )
    verdict, p = ranking.verdict()
    confound = baselines.confound(is_signal=verdict == "signal")
    if confound.warning:
        verdict = "confounded"
    on_groups = baselines.on_groups(labelled)
    on_batches = baselines.on_new_batches(labelled)
    summary = summarise(
        verdict,
        chosen,
        p,
        labelled,
        ranking.was_picked,
        baselines.strongest(),
        confound.warning,
        [on_groups.sentence, on_batches.sentence],
    )
    if verdict == "signal":
        # A class that lies in one group is missed whenever it is held out, and has a notice of its own.
        names = np.array(labelled.target.names)[ranking.comparison.scorable]
        recalls = [row for row in class_recalls(winner.held_out, labelled.labels) if row.label in names]
        summary = " ".join([summary, *weak_classes(recalls, winner.encoder)])
    return {
        "chosen": chosen,
        "verdict": verdict,
        "summary": " ".join(filter(None, [summary, chosen_caution(labelled)])),
        "differences": ranking.differences,
        "baselines": baselines.rows(),
        "group_scores": on_groups.rows,
        "batch_scores": on_batches.rows,
        "caution": None if verdict == "signal" else confound.caution or _NOT_SHOWN,
    }
