"""``compare``: a cross-validated ranking of encoders for a small labelled set.

The protocol is that of "Pretraining Objective Matters in Extreme Low-Data FGVC". ``docs/compare.md``
lists where it departs from the paper.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.config import Overrides, build_config, identity
from fewsight.core.messages import collect_notices, notify, say
from fewsight.core.results import ResultRow
from fewsight.core.run_folder import check_claimable, claim, format_of
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.loading import Data, GroupColumns, load_data
from fewsight.encoders import gaussian
from fewsight.evaluation.comparison import Comparison, Trial, adjusted_floors, pick_winner
from fewsight.workflows.compare.encoders import (
    PAPER_ENCODERS,
    Embedded,
    EncoderLoader,
    encoder_specs,
    given_features,
)
from fewsight.workflows.compare.inputs import fairly_scorable, labelled_training_part, task_for
from fewsight.workflows.compare.result import CompareResult, EncoderFacts
from fewsight.workflows.compare.rows import LEVEL, RowMaker, judge
from fewsight.workflows.compare.settings import CompareSettings, chosen_probes
from fewsight.workflows.compare.summary import summarise


def compare(
    data: Data,
    encoder: str | Path | Sequence[str | Path] | None = None,
    *,
    probe: str | Sequence[str] | None = None,
    permutations: int | None = None,
    order: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    group: GroupColumns = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> CompareResult:
    """Rank encoders on labelled ``data``, and say whether the ranking is more than luck.

    Args:
        data: Labelled images, or an ``.npz`` of features.
        encoder: One or several. By default the paper's four families and its two controls.
        probe: Any of ``logistic``, ``svm``, ``forest`` and ``xgboost``. By default the first two.
        permutations: Label shuffles for each test. By default 1,000 on a small set, and 99 for trees.
        order: The classes from the lowest grade to the highest, which adds a weighted kappa.
        out: A folder for the report, and for the classifier that :func:`predict` uses.
        settings: The keys listed in ``docs/compare.md``.
    """
    config = build_config(CompareSettings, settings)
    probes, specs = chosen_probes(probe), encoder_specs(encoder)
    if out is not None:
        check_claimable(out, "compare")
    with collect_notices() as notices, ExitStack() as stack:
        loaded = load_data(data, group=group)
        given = labelled_training_part(loaded)
        items = fairly_scorable(given, loaded, specs)
        keeps_old_folds = False
        if out is not None and format_of(out) == 1:
            given = splits_0_1.as_first_read(given, out, "data")
            keeps_old_folds = splits_0_1.is_sound_for(items)
        stack.enter_context(splits_0_1.applied(keeps_old_folds))
        task = task_for(items, seed, order)
        counts = config.permutations(len(given), probes, permutations)
        loader = EncoderLoader(items, seed, device, parse_bands(bands))
        embedded, with_noise = _embed(loader, specs)
        request = {
            "data": given.fingerprint(),
            "encoders": specs,
            "permutations": counts,
            "order": None if task.grades is None else task.grades.tolist(),
            "bands": loader.bands,
            "seed": seed,
            "settings": identity(config),
        }
        with nullcontext() if out is None else claim(out, "compare", request) as folder:
            comparison = Comparison(task, config.scheme(task), config)
            say(f"Scoring {len(items):,} images of {task.classes} classes by {comparison.scheme}.")
            floors = adjusted_floors(counts, len(embedded))
            _notify_of_floors(floors, counts)
            trials = comparison.trials({name: each.representation for name, each in embedded.items()}, counts)
            maker = RowMaker(items.name, task)
            rows = [
                row for trial in trials for row in maker.of_trial(trial, comparison.auc_within_folds(trial))
            ]
            facts = [each.facts for each in embedded.values()]
            if with_noise:
                rows += _noise_rows(
                    items, comparison, maker, {name: config.draws(task, name) for name in probes}
                )
                facts.append(EncoderFacts(name="gaussian", features=gaussian.WIDTH))
            winner, findings = _findings(maker, trials, floors)
            result = CompareResult(
                **findings,
                results=rows,
                dataset=items.name,
                classes=dict(zip(items.classes, np.bincount(task.labels).tolist(), strict=True)),
                units=len(np.unique(task.groups)),
                scheme=str(comparison.scheme),
                majority_rate=task.baselines()["accuracy"],
                permutations=counts,
                p_floor={name: 1 / (1 + count) for name, count in counts.items() if count},
                encoders=facts,
                unavailable=loader.unavailable,
                skipped=list(items.skipped),
                notices=notices,
            )
            if folder is None:
                return result
            # Drawing and refitting need Matplotlib and scikit-learn, which are slow to import.
            from fewsight.workflows.compare.output import CompareOutput

            CompareOutput(folder.path, loader, trials).write(
                result, winner, embedded[winner.encoder] if winner else None
            )
            return result.model_copy(update={"out": folder.path, "report": folder.path / "report.html"})


def _embed(loader: EncoderLoader, specs: list[str]) -> tuple[dict[str, Embedded], bool]:
    """The candidates, and whether the gaussian control is wanted beside them."""
    data, candidates = loader.data, [spec for spec in specs if spec != "gaussian"]
    if isinstance(data, FeatureDataset):
        embedded = {data.name: given_features(data.name, data.features, data.encoder)}
        embedded |= {spec: loader.embed(spec) for spec in candidates}
    else:
        embedded = loader.each(
            candidates if specs else [*PAPER_ENCODERS, "classical"], loader.embed, not specs
        )
    for name, each in embedded.items():
        if not np.ptp(each.representation.features, axis=0).any():
            notify(
                f"{name} gives every image the same features, so its scores say nothing about the images.",
                kind="an encoder gives every image the same features",
            )
    return embedded, "gaussian" in specs or not (specs or isinstance(data, FeatureDataset))


def _notify_of_floors(floors: Mapping[str, float], counts: Mapping[str, int]) -> None:
    for probe, floor in floors.items():
        if floor >= LEVEL:
            needed = int(floor * (1 + counts[probe]) / LEVEL + 1e-6)
            notify(
                f"With {counts[probe]:,} permutations, the {probe} probe's adjusted p cannot go below "
                f"{min(floor, 1):.2g}. It takes --permutations {needed} or more to pass {LEVEL}.",
                kind="too few permutations for a finding",
            )


def _noise_rows(
    items: Dataset, comparison: Comparison, maker: RowMaker, draws: Mapping[str, int]
) -> list[ResultRow]:
    def draw(seed: int) -> np.ndarray:
        return gaussian.GaussianEncoder(seed).embed(items)

    scored = {probe: comparison.noise_scores(draw, count, probe) for probe, count in draws.items()}
    return [row for probe, values in scored.items() for row in maker.of_noise(probe, values)]


def _findings(
    maker: RowMaker, trials: Sequence[Trial], floors: Mapping[str, float]
) -> tuple[Trial | None, dict[str, Any]]:
    images = len(maker.task.labels)
    if not trials:
        return None, {
            "chosen": None,
            "verdict": "untested",
            "summary": summarise("untested", None, None, images, False),
        }
    winner, corrected = pick_winner(trials)
    differences = maker.differences(trials)
    chosen = maker.choice(winner, corrected, trials, differences)
    verdict, p = judge(winner, corrected["auc"], trials, floors)
    summary = summarise(verdict, chosen, p, images, was_picked=len(trials) > 1)
    return winner, {"chosen": chosen, "verdict": verdict, "summary": summary, "differences": differences}
