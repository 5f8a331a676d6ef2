"""Scoring one encoder of a cell, and what is kept of it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fewsight.core.config import build_config
from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.records import write_record
from fewsight.core.results import ResultRow
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import Encoder
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.evaluation.protocols import PROTOCOLS
from fewsight.evaluation.scoring import Scorer, Trial
from fewsight.evaluation.seen_images import NOTHING_SEEN
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import Split
from fewsight.nn.weights import read_tensors
from fewsight.workflows.compare.api import compare
from fewsight.workflows.sensitivity.api import sensitivity
from fewsight.workflows.study.cells import (
    CellFolder,
    ImageRecords,
    Job,
    Score,
    Scores,
    Scoring,
    write_image_records,
)
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.training import FACTS, HEAD, training_for, validation_images


class _Found(NamedTuple):
    score: Score
    correct: np.ndarray
    groups: np.ndarray


def score_point(
    cell: CellFolder, job: Job, point: str, scoring: Scoring, sources: StudyData, device: torch.device
) -> None:
    path, evaluation, options = cell.scores(point, scoring), scoring.evaluation, job.options
    config, found, facts = build_config(ProbeConfig, evaluation.probe), list[_Found](), {}
    records = []
    encoder: Encoder | None = None
    if options.encoder == "random":
        training = training_for(job, sources, device).training
        encoder = replace(training.start_encoder(), name="untrained", is_cached=False)
    elif not options.encoder:
        encoder = replace(NetworkEncoder.load(cell.point(point), device, "trained"), is_cached=False)
        facts = read_json(cell.point(point) / FACTS)
    for split in sources.scored_splits(evaluation, options):
        shared: dict[str, Any] = {
            "seed": job.model_seed,
            "device": str(device),
            "bands": parse_bands(options.bands or None),
        }
        own = encoder or load_encoder(
            sources.file_or_name(options.encoder), scaling=PixelScaling.fit(split.pool), **shared
        )
        # Probes draw by one fixed seed, so that every arm is tuned and scored on the same labels.
        seen = own.seen if isinstance(own, NetworkEncoder) else NOTHING_SEEN
        scorer = Scorer(split.without_seen(seen).with_bank_limit(config.bank_limit, 0), config, 0, device)
        is_scored = split.is_unseen(seen)
        for each in _scored(scorer, own, scoring, cell.point(point), job):
            correct = np.zeros((1, len(split.test)), dtype=np.float32)
            correct[:, is_scored] = each.correct
            found.append(each)
            records.append(ImageRecords(correct, is_scored, split.test.group_ids()))
    write_image_records(path, [each.score for each in found], records)
    scores = Scores(scores=[each.score for each in found], facts=facts)
    if suite := sources.suite(evaluation):
        categories = {task.name: task.category for task in suite[0].tasks}
        scores = scores.model_copy(update={"suite": suite[0].name, "categories": categories})
    write_record(path, scores)


def _scored(scorer: Scorer, encoder: Encoder, scoring: Scoring, folder: Path, job: Job) -> Iterator[_Found]:
    def found(trial: Trial, **extra: Any) -> _Found:
        correct = (trial.predicted == scorer.truth).mean(axis=0).astype(np.float32)
        return _Found(Score(row=scorer.row(trial), **extra), correct, scorer.test_groups)

    tasks = {}
    for place, protocol in enumerate(scoring.evaluation.protocol):
        validates = scoring.validates and not place
        if protocol == "head":
            assert isinstance(encoder, NetworkEncoder)
            predicted = _by_head(encoder, folder, scorer.split, scorer.split.test)
            trial = Trial(
                encoder.name, "head", predicted[None], "", job.settings.get("supervised.label_fraction", 1.0)
            )
            yield found(
                trial, validation=_head_on_validation(encoder, folder, scorer.split) if validates else None
            )
            continue
        if (reads := PROTOCOLS[protocol].reads) not in tasks:
            tasks = {reads: scorer.task(encoder, reads)}
        for k in (protocol == "knn" and scorer.config.k_choices) or [None]:
            task = replace(tasks[reads], config=scorer.config.model_copy(update={"k": k or scorer.config.k}))
            validation = scorer.validation_accuracy(encoder, protocol, task) if validates or k else None
            for fraction in scoring.evaluation.label_fractions:
                yield found(scorer.trial(encoder, protocol, task, fraction), k=k, validation=validation)


def _by_head(
    encoder: NetworkEncoder, folder: Path, split: Split[ImageDataset], images: ImageDataset
) -> np.ndarray:
    weights, described = read_tensors(
        folder / HEAD, "Only a method that learns from labels has a head to score."
    )
    if described["classes"] != split.classes:
        raise FewsightError(
            "The protocol head scores only the classes that were trained on. Leave its data unset."
        )
    return (
        encoder.whitened(images, 0).embed(images) @ weights["weight"].numpy().T + weights["bias"].numpy()
    ).argmax(axis=1)


def _head_on_validation(encoder: NetworkEncoder, folder: Path, split: Split[ImageDataset]) -> float:
    held = validation_images(split)
    return float((_by_head(encoder, folder, split, held) == held.codes(split.classes)).mean())


def run_comparison(cell: CellFolder, job: Job, sources: StudyData, device: torch.device) -> None:
    """The whole work of a ``compare`` or ``sensitivity`` cell, whose own report stays in its folder."""
    options, data = job.options, sources.path(job.options.data)
    encoders = [sources.file_or_name(name) for name in options.encoders]
    shared: dict[str, Any] = {
        "out": cell.path / options.task,
        "bands": options.bands or None,
        "seed": job.data_seed,
    }
    shared |= {"device": str(device), "settings": job.settings}
    if options.task == "compare":
        result: Any = compare(
            data, encoders, probe=options.probes, permutations=options.permutations, **shared
        )
        rows = result.results
    else:
        edited = sources.path(options.edited) if options.edited else None
        with splits_0_1.applied(False):
            result = sensitivity(data, edited, encoders, edit=options.edits, label=options.labels, **shared)
        beyond = [
            row.model_dump(exclude={"reference"}) | {"metric": "beyond_sham"} for row in result.differences
        ]
        rows = [*result.results, *(ResultRow(**row) for row in beyond)]
    scores = Scores(scores=[Score(row=row) for row in rows], facts={"warnings": result.notices})
    write_record(cell.scores(job.points[0], job.scorings[0]), scores)
