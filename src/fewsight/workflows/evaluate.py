"""``evaluate``: scores of frozen encoders on a split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fewsight.core.config import Overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, notify
from fewsight.core.results import ScoredResult
from fewsight.data.bands import parse_bands
from fewsight.data.image_set import ImageSet
from fewsight.data.loading import Data, load_data
from fewsight.data.scaling import PixelScaling
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import NetworkEncoder, untrained_encoder
from fewsight.encoders.pixels import PixelEncoder
from fewsight.encoders.resolve import load_encoder
from fewsight.workflows.readouts import obstacle
from fewsight.workflows.recipe import Request
from fewsight.workflows.resolving import probe_settings, untrained_backbone
from fewsight.workflows.scoring import Scorer, checked_fractions, checked_protocols
from fewsight.workflows.splitting import split_data


def evaluate(
    data: Data,
    encoder: str | Path | Sequence[str | Path] | None = None,
    *,
    test: Data | None = None,
    protocol: str | Sequence[str] | None = None,
    label_fraction: float | Sequence[float] | None = None,
    recipe: str | Path | None = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> ScoredResult:
    """Score one or more encoders on labelled ``data``, beside raw pixels and with paired differences.

    The test set is ``test``, else the data's own test or validation split, else a held-out fifth.
    ``protocol`` is any of ``knn``, ``linear``, ``linear-sgd``, ``linear-last4`` and ``attentive``.
    ``recipe`` and ``settings`` give the probes' settings and the backbone of ``random``.
    """
    specs = [str(spec) for spec in ([encoder] if isinstance(encoder, str | Path) else encoder or [])]
    protocols, fractions = checked_protocols(protocol), checked_fractions(label_fraction)
    request = Request.read(recipe=recipe, overrides=settings)
    config, chosen_bands, where = probe_settings(request), parse_bands(bands), resolve_device(device)
    with collect_notices() as notices:
        loaded, loaded_test = load_data(data), None if test is None else load_data(test)
        if loaded_test is not None and type(loaded_test) is not type(loaded):
            raise FewsightError("DATA and --test must both be images, or both be features.")
        split = split_data(loaded, None, loaded_test, config.test_fraction, seed)
        if not len(split.test):
            raise FewsightError(
                f"{loaded.name} has too few labels to score: that takes two classes, one of them with two "
                "images or groups. Put images in a folder per class, or give a table with a label column."
            )
        scorer = Scorer(split.with_bank_limit(config.bank_limit, seed), config, seed, where)
        encoders: list[Encoder | None] = [None]
        controls: list[Encoder] = []
        if isinstance(split.pool, ImageSet):
            scaling = PixelScaling.fit(split.pool)
            backbone = untrained_backbone(request, split.pool, scaling, where) if "random" in specs else None
            options = {
                "scaling": scaling,
                "seed": seed,
                "device": device,
                "bands": chosen_bands,
                "backbone": backbone,
            }
            encoders = [*_load_all(specs, options)]
            controls = [] if "pixels" in specs else [PixelEncoder(scaling)]
        elif specs:
            notify(f"{loaded.name} already holds features, so --encoder is not used.")
        _refuse_unfit(encoders, protocols, config.crops)

        scored = [scorer.score(each, protocols, fractions) for each in encoders]
        trials, differences = [trial for group in scored for trial in group], []
        for index, (each, group) in enumerate(zip(encoders, scored, strict=True)):
            references = [trial for later in scored[index + 1 :] for trial in later]
            if isinstance(each, NetworkEncoder) and len(each.seen) and isinstance(split.pool, ImageSet):
                twin = untrained_encoder(
                    f"{each.name} (untrained)", each.backbone.config, each.scaling, seed, where
                ).whitened(split.pool, each.whitening_power)
                trials += (twin_trials := scorer.score(twin, protocols, fractions))
                references += twin_trials
            differences += scorer.differences(group, references)
        for control in controls:
            fitting = dict.fromkeys("linear" if obstacle(control, p, config.crops) else p for p in protocols)
            trials += (control_trials := scorer.score(control, list(fitting), fractions))
            differences += scorer.differences([trial for group in scored for trial in group], control_trials)
    return ScoredResult(
        summary=f"Scored on the {len(split.test)} images of {split.test.name}. "
        "The baseline is always naming its commonest class.",
        results=[scorer.row(trial) for trial in trials],
        differences=differences,
        skipped=split.skipped,
        notices=notices,
    )


def _load_all(specs: list[str], options: dict[str, Any]) -> list[Encoder]:
    """Those that load. One that does not is a notice, unless none does."""
    if not specs:
        raise FewsightError("Name what to score with --encoder: an output folder, a model name, or pixels.")
    encoders, failures = [], []
    for spec in dict.fromkeys(specs):
        try:
            encoders.append(load_encoder(spec, **options))
        except FewsightError as error:
            failures.append((spec, error))
    if not encoders:
        raise FewsightError("\n".join(str(error) for _, error in failures))
    for spec, failure in failures:
        notify(f"{spec} is left out. {failure}")
    return encoders


def _refuse_unfit(encoders: list[Encoder | None], protocols: list[str], crops: bool) -> None:
    for encoder in encoders:
        for protocol in protocols:
            if reason := obstacle(encoder, protocol, crops):
                name = "stored features" if encoder is None else encoder.name
                raise FewsightError(
                    f"The {protocol} protocol cannot score {name}: {reason}. Use knn or linear."
                )
