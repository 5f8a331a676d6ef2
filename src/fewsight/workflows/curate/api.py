"""``curate`` chooses a subset of a pool, and writes it as a table that every command takes as DATA."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import special

from fewsight.core.config import Overrides, build_config
from fewsight.core.devices import resolve_device
from fewsight.core.division import Work, call_followers, with_followers
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import collect_notices, counted, notify
from fewsight.core.numbers import parse_whole
from fewsight.core.parquet import is_parquet
from fewsight.core.recipe_files import read_recipe
from fewsight.core.run_folder import claim_files
from fewsight.core.seeds import derive_seed
from fewsight.curation.features import pool_encoder, pool_features
from fewsight.curation.hierarchy import CurationConfig
from fewsight.curation.kmeans import ASSIGN, assign_share
from fewsight.curation.sampling import random_sample, stratified_sample
from fewsight.curation.vendi import vendi
from fewsight.data.bands import parse_bands
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.large_arrays import nonzero_rows
from fewsight.data.io.text_column import taken
from fewsight.data.loading import Data, load_data
from fewsight.data.structure import OFF, GroupColumns, Structure
from fewsight.encoders.divided import EMBED, features_of_share
from fewsight.encoders.preprocessing import checked_fit
from fewsight.stats.intervals import prediction_interval
from fewsight.workflows.curate.curator import Curator
from fewsight.workflows.curate.result import CurateResult, Subset, VersusRandom
from fewsight.workflows.curate.subset_table import check_subset_path, write_subset
from fewsight.workflows.curate.to_label import next_to_label

METHODS = ("balanced", "random", "stratified")
_RANDOM_SUBSETS = 10
_MOST_MEASURED = 20_000


def curate(
    data: Data,
    size: int | str | Sequence[int | str],
    out: str | Path | None = None,
    *,
    encoder: str | Path | None = None,
    method: str = "balanced",
    to_label: bool = False,
    recipe: str | Path | None = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    precision: str | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> CurateResult:
    """Choose ``size`` of the training images of ``data``, and compare them with a random choice.

    Args:
        size: A count such as ``750k``. Several share one hierarchy, and each gets a table ``OUT-size.csv``.
        out: A ``.csv`` or ``.parquet`` table, or an ``.npz`` of its features. A report is written beside it.
        encoder: Whose features are clustered; by default DINOv2-small's.
        method: ``balanced`` over a k-means hierarchy; or the nested baselines ``random`` and ``stratified``.
        to_label: Choose the unlabelled images that :func:`label` would ask about next. No report is written.
        precision: As in :func:`embed`. By default a named encoder runs in fp32, and DINOv2-small in bf16
            where the hardware has it.
    """
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if to_label and method != "balanced":
        raise FewsightError("--to-label chooses as `fewsight label` does. Leave out --method.")
    given_sizes = [size] if isinstance(size, str) else np.ravel(size).tolist()
    sizes = sorted({parse_whole("size", each) for each in given_sizes})
    config = build_config(
        CurationConfig, None if recipe is None else read_recipe(recipe, "curation"), settings
    )
    outs = _outputs(out, sizes, data)
    if to_label and out is not None and is_parquet(Path(out)):
        raise FewsightError("--to-label writes a table for you to fill in. Give --out a .csv file.")
    chosen_bands = parse_bands(bands)
    structure = Structure.of(group, group_pattern, OFF, channel_pattern, z)
    checked_fit(fit)
    report = None if out is None or to_label else Path(out).expanduser().with_suffix(".html")

    def read_pool() -> ImageDataset | FeatureDataset:
        return _training_pool(
            load_data(data, structure, encoding=encoding, only_passes_labels_on=True), sizes[-1]
        )

    def follow() -> dict[str, Work]:
        pool = read_pool()
        if isinstance(pool, FeatureDataset):
            return {ASSIGN: partial(assign_share, pool.features, resolve_device(device))}
        loaded = cache(partial(pool_encoder, pool, encoder, chosen_bands, seed, device, fit, precision))
        return {EMBED: lambda rows: features_of_share(loaded(), pool, rows)}

    def lead() -> CurateResult:
        with collect_notices() as notices, claim_files("curate", *outs, report):
            call_followers()
            pool = read_pool()
            if method == "stratified" and not pool.classes:
                raise FewsightError(
                    f"{pool.name} has no labels to stratify by. Use --method random or balanced."
                )
            wants_features = isinstance(pool, FeatureDataset) or (
                out is not None and str(out).lower().endswith(".npz")
            )
            features = None
            if wants_features or (not to_label and (method == "balanced" or encoder is not None)):
                features = pool_features(pool, encoder, chosen_bands, seed, device, fit, precision)
            matrix = None if features is None else features.matrix
            seen_by = None if features is None else features.encoder
            curator = None
            if to_label:
                seen_by, ranked = next_to_label(
                    pool, sizes[-1], encoder, chosen_bands, seed, device, fit, precision
                )
                draws = [np.sort(ranked[:count]) for count in sizes]
            else:
                if method == "balanced" and matrix is not None:
                    curator = Curator.of(pool, matrix, config, seed, resolve_device(device))
                draws = [_draw(pool, curator, method, count, seed) for count in sizes]
            scorer = _SubsetScorer(pool, matrix, seed)
            subsets = [scorer.subset(rows, path) for rows, path in zip(draws, outs, strict=True)]
            for rows, path in zip(draws, outs, strict=True):
                if path is not None:
                    write_subset(path, pool, rows, features, with_empty_labels=to_label)
            result = CurateResult(
                method="to-label" if to_label else method,
                encoder=seen_by,
                pool=len(pool),
                duplicates=len(pool) - len(pool.distinct_rows()),
                near_duplicates=_near_duplicates(pool, curator, to_label),
                levels=[] if curator is None else curator.hierarchy.levels,
                classes=_class_counts(pool, range(len(pool))),
                subsets=subsets,
                paths=list(taken(pool.paths, draws[-1])),
                summary="",
                report=report,
                skipped=list(pool.skipped),
                notices=notices,
            )
            result = result.model_copy(update={"summary": _summary(result)})
            if result.report is not None:
                from fewsight.workflows.curate.report import draw_report

                draw_report(result, pool, curator, draws[-1], chosen_bands, seed)
        return result

    return with_followers(device, lead, follow)


def _outputs(out: str | Path | None, sizes: list[int], data: Data) -> list[Path | None]:
    """Return the file of each size's subset, or ``None`` for each if nothing is to be written."""
    if not sizes:
        raise FewsightError("Give --size: how many images to choose.")
    if out is None:
        return [None] * len(sizes)
    path = Path(out).expanduser()
    paths = [path] if len(sizes) == 1 else [path.with_name(f"{path.stem}-{n}{path.suffix}") for n in sizes]
    for each in paths:
        check_subset_path(each, data if isinstance(data, str | Path) else None)
    return [*paths]


def _training_pool(items: ImageDataset | FeatureDataset, largest: int) -> ImageDataset | FeatureDataset:
    """Return the images that are in no validation or test split."""
    rows = np.flatnonzero([split in (None, "train") for split in items.splits])
    if not len(rows):
        raise FewsightError(
            f"Every image in {items.name} is in a validation or test split, so the pool is empty."
        )
    if largest > len(rows):
        raise FewsightError(
            f"--size is {largest:,}, and the pool in {items.name} has only {counted(len(rows), 'image')}. "
            f"Ask for {len(rows):,} or fewer."
        )
    if len(rows) == len(items):
        return items
    notify(
        f"The {len(items) - len(rows):,} validation and test images of {items.name} take no part, and "
        f"are not in the subset. Score on them with --test.",
        kind="validation and test images left out of the pool",
        count=len(items) - len(rows),
    )
    return items.subset(rows)


def _draw(pool: Dataset, curator: Curator | None, method: str, size: int, seed: int) -> np.ndarray:
    """Return the sorted rows of one subset."""
    if curator is not None:
        return curator.balanced(size)
    if method == "random":
        return random_sample(len(pool), size, seed)
    if unlabelled := int((~pool.is_labelled).sum()):
        notify(
            f"The {counted(unlabelled, 'image')} without a label count as one more class.",
            kind="unlabelled images taken as a class",
            count=unlabelled,
        )
    return stratified_sample(pool.target.strata(pool.y()), size, seed)


def _near_duplicates(pool: Dataset, curator: Curator | None, to_label: bool) -> int:
    if curator is not None:
        return int((curator.originals >= 0).sum())
    return len(pool.distinct_rows()) - len(np.unique(pool.copy_keys())) if to_label else 0


def _class_counts(pool: Dataset, rows: Sequence[int] | np.ndarray) -> dict[str, int]:
    if not pool.classes:
        return {}
    return dict(Counter(label for row in rows if (label := pool.labels[row]) is not None))


class _SubsetScorer:
    """Measures a subset beside random ones of the same size."""

    def __init__(self, pool: Dataset, matrix: np.ndarray | None, seed: int) -> None:
        self.pool = pool
        self.matrix = matrix
        self.seed = seed
        self.y = pool.y()
        self.has_direction = np.zeros(len(pool), bool)
        if matrix is not None:
            self.has_direction[nonzero_rows(matrix)] = True
            if zeros := int((~self.has_direction).sum()):
                notify(
                    f"Left out of the Vendi scores, as zero features have no direction: "
                    f"{counted(zeros, 'row')}.",
                    kind="zero features left out of the Vendi scores",
                    count=zeros,
                )

    def subset(self, rows: np.ndarray, out: Path | None) -> Subset:
        is_labelled = bool(self.pool.is_labelled.all()) and len(self.pool.classes) > 1
        return Subset(
            size=len(rows),
            out=out,
            vendi=self._versus(self._vendi, rows) if self.has_direction.any() else None,
            class_entropy=self._versus(self._entropy, rows) if is_labelled else None,
            classes=_class_counts(self.pool, rows),
        )

    def _vendi(self, rows: np.ndarray) -> float:
        assert self.matrix is not None
        if len(rows) > _MOST_MEASURED:
            notify(
                f"The Vendi scores of larger subsets are of a random {_MOST_MEASURED:,} of their images.",
                kind="Vendi scores taken on a sample",
            )
        rows = rows[random_sample(len(rows), _MOST_MEASURED, self.seed)]
        rows = rows[self.has_direction[rows]]
        return vendi(self.matrix, rows) if len(rows) else 1.0

    def _entropy(self, rows: np.ndarray) -> float:
        return float(special.entr(np.bincount(self.y[rows]) / len(rows)).sum())

    def _versus(self, measure: Callable[[np.ndarray], float], rows: np.ndarray) -> VersusRandom:
        seeds = (derive_seed(self.seed, "rival", draw) for draw in range(_RANDOM_SUBSETS))
        at_random = np.array([measure(random_sample(len(self.pool), len(rows), seed)) for seed in seeds])
        mean, low, high = prediction_interval(at_random)
        return VersusRandom(value=measure(rows), random=mean, random_low=max(0, low), random_high=high)


def _summary(result: CurateResult) -> str:
    largest = result.subsets[-1]
    how = {"to-label": "to label next", "random": "at random", "stratified": "evenly over the classes"}
    manner = how.get(result.method) or f"evenly over {counted(result.levels[-1], 'cluster')}"
    sentences = [f"Chose {largest.size:,} of {counted(result.pool, 'image')} {manner}."]
    if result.levels:
        sentences.append(
            f"The pool holds {counted(result.duplicates, 'duplicate')} and "
            f"{counted(result.near_duplicates, 'near-duplicate')}."
        )
    score = largest.vendi
    if result.method != "to-label" and score is not None:
        finding = "about as diverse as"
        if score.value > score.random_high + 1e-9:
            finding = "more diverse than"
        elif score.value < score.random_low - 1e-9:
            finding = "less diverse than"
        sentences.append(
            f"The subset is {finding} a random one: Vendi {score.value:.3g} against {score.random:.3g} "
            f"({score.random_low:.3g} to {score.random_high:.3g})."
        )
    return " ".join(sentences)
