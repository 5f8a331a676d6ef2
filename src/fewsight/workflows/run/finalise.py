"""After the choice: the classifier, the one look at the test split, and the files of the run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.messages import notify
from fewsight.core.outputs import write_bytes
from fewsight.curation.features import diversity_of
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import concatenate
from fewsight.encoders.baselines import PixelEncoder
from fewsight.encoders.network import untrained_encoder
from fewsight.encoders.remembering import RememberingEncoder
from fewsight.evaluation.scoring import DEFAULT_PROTOCOLS, Scorer, Trial
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import Split
from fewsight.predictor.ground_size import record_ground
from fewsight.training.checkpoint import CHECKPOINT
from fewsight.training.loop import METRICS
from fewsight.training.resolving import untrained_backbone
from fewsight.training.setup import RECIPE
from fewsight.workflows.pretrain.collecting import AssetCollector, saliency_kind
from fewsight.workflows.pretrain.result import Exposure
from fewsight.workflows.pretrain.verdict import run_verdict
from fewsight.workflows.run import explain, policy
from fewsight.workflows.run.final_head import fit_classifier
from fewsight.workflows.run.result import RunResult
from fewsight.workflows.run.search import CANDIDATES, Search
from fewsight.workflows.run.validator import Entry


@dataclass(frozen=True)
class Closing:
    search: Search
    winner: Entry
    split: Split[ImageDataset]
    probes: ProbeConfig
    bands: tuple[int, ...] | None

    def result(self, **described: Any) -> RunResult:
        search, winner, folder, stable = self.search, self.winner, self.search.folder, self.search.stable
        bank, test = self._bank(), self.split.test
        scorer = Scorer(
            replace(self.split, train=bank, validation=test.subset([])),
            self.probes,
            stable.seed,
            stable.device,
        )
        statistics, finding = explain.few_label_statistics(search, winner)
        winner.encoder.save(folder)
        if len(bank):
            classifier, how = fit_classifier(winner, search.judge, bank, self._unlabelled(bank))
            classifier.save(folder)
            record_ground(folder, bank)
        winner.features.name, untrained = "chosen", self._untrained()
        trials, rivals = list[Trial](), list[Trial]()
        if len(test):
            predicted = classifier.probabilities(winner.features.embed_exactly(test)).argmax(axis=1)
            trials = [Trial("chosen", "classifier", predicted[None], how)]
            trials += scorer.score(winner.features, DEFAULT_PROTOCOLS)
            if search.frozen is not None and search.frozen is not winner:
                search.frozen.features.embed_exactly(test)
                rivals += scorer.score(search.frozen.features, DEFAULT_PROTOCOLS)
            for control in (untrained, PixelEncoder(stable.scaling)):
                rivals += scorer.score(control, DEFAULT_PROTOCOLS)
            scorer.write_predictions(folder / "predictions.csv", trials + rivals)
        rows = [scorer.row(trial) for trial in trials + rivals]
        differences = [scorer.difference(trials[0], rival) for rival in rivals if rival.protocol == "linear"]
        differences += scorer.differences(trials, rivals)
        ranks, trained = self._exhibit(scorer, untrained, trials), winner.trained
        if trained is not None:
            for name in (METRICS, RECIPE, CHECKPOINT):
                write_bytes(folder / name, (trained.folder / name).read_bytes())
        return RunResult(
            summary=run_verdict(
                winner.name, trained is None, rows, differences, ranks, winner.encoder.backbone.width
            ),
            results=rows,
            differences=differences,
            skipped=self.split.skipped,
            out=str(folder),
            method=trained.method if trained else "frozen",
            chosen=trained.described if trained else f"{winner.name}, frozen.",
            parameters=winner.encoder.parameter_count,
            steps=trained.state.steps if trained else 0,
            images=len(trained.images) if trained else 0,
            seconds=trained.state.seconds if trained else 0,
            classes=self.split.classes,
            effective_rank=ranks,
            width=winner.encoder.backbone.width,
            saliency=saliency_kind(winner.encoder.backbone.config),
            confusion_of="chosen, classifier" if trials else "",
            winner=winner.name,
            reason=explain.reason(search, winner),
            candidates=[entry.record(search.resources) for entry in search.entries],
            outside_weights=list(winner.encoder.outside),
            outlook=explain.outlook(search, winner),
            cross_validation=statistics,
            cross_validation_summary=finding,
            **self._exposure().model_dump(),
            **described,
        )

    def _exposure(self) -> Exposure:
        if (trained := self.winner.trained) is None:
            return Exposure()
        # The winner may have gone on from a trial of its own.
        stages = [entry.trained for entry in (self.winner, self.winner.trial) if entry and entry.trained]
        exposures = sum(stage.state.steps * stage.trainer.feed.batch_size for stage in stages)
        vendi = diversity_of(
            trained.images, self.probes.diversity, self.bands, str(self.search.stable.device)
        )
        return Exposure.of(len(trained.images.distinct_rows()), exposures, vendi)

    def _bank(self) -> ImageDataset:
        """The labels that every scored encoder learns from: as many as the slowest of them has time for."""
        search, judge = self.search, self.search.judge
        if not len(judge.validation):
            return judge.labelled
        resources, compared = search.resources, [entry for entry in (self.winner, search.frozen) if entry]
        known = search.frozen.learnt_from if search.frozen else 0
        flops = sum(entry.flops for entry in dict.fromkeys(compared))
        spare = 0.6 * search.left("after choosing") + resources.embedding_seconds(
            flops, known + resources.validation
        )
        count = max(known, policy.bank_size(resources, flops, spare) if known else resources.labelled)
        count = min(count, self.probes.bank_limit or count)
        if count < resources.labelled:
            notify(
                f"For lack of time, the final probes learn from about {count + resources.validation} of the "
                f"{resources.labelled + resources.validation} labelled images.",
                kind="labelled images not used for lack of time",
                count=resources.labelled - count,
            )
        return concatenate([judge.sample(count), judge.validation])

    def _unlabelled(self, bank: ImageDataset) -> ImageDataset:
        pool, count = self.split.pool, policy.pool_sample(self.search.resources, self.winner.flops)
        rows = np.setdiff1d(
            pool.distinct_rows(), np.flatnonzero(np.isin(pool.content_hashes, bank.content_hashes))
        )
        return pool.subset(rows).sample(count)

    def _untrained(self) -> RememberingEncoder:
        """The winner before training, and whitened alike; beside released weights, the default small net."""
        stable, encoder = self.search.stable, self.winner.encoder
        config = encoder.backbone.config
        if self.winner.kind in ("frozen", "fine-tuned", "adapted"):
            config = untrained_backbone(stable.wishes, stable.pool, stable.scaling, stable.device)
        twin = untrained_encoder("untrained", config, stable.scaling, stable.seed, stable.device)
        return RememberingEncoder(
            "untrained", twin.whitened(stable.pool, encoder.whitening_power), is_quick=False
        )

    def _exhibit(
        self, scorer: Scorer, untrained: RememberingEncoder, trials: list[Trial]
    ) -> dict[str, float]:
        stable, split, winner = self.search.stable, scorer.split, self.winner
        gallery = split.train
        if not len(gallery):
            gallery = split.pool.sample(policy.SHOWN_WITHOUT_LABELS)
        collector = AssetCollector(
            gallery, split.test, split.classes, stable.scaling, self.bands, stable.seed
        )
        collector.add_encoder(untrained)
        collector.add_encoder(winner.features)
        collector.add_saliency(winner.encoder)
        if winner.trained is not None:
            collector.add_task(winner.trained.trainer)
        if trials:
            collector.add_confusion(scorer.truth, trials[0].predicted[0])
        collector.assets.save(self.search.folder)
        return collector.effective_ranks


def drop_checkpoints(folder: Path) -> None:
    """The candidates' checkpoints serve only to carry on; their recipes and logs stay."""
    for checkpoint in (folder / CANDIDATES).glob(f"*/{CHECKPOINT}"):
        checkpoint.unlink()
