"""The baselines that the winner of a comparison is set against, whether or not they were named."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fewsight.core.results import ResultRow
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.evaluation.file_baseline import FileEncoder, warn_of_confound
from fewsight.evaluation.ranking import Compared, Entrant, Ranking
from fewsight.evaluation.rows import paired_differences, result_rows
from fewsight.heads.transforms import head_for
from fewsight.workflows.compare.encoders import Embedded, EncoderLoader
from fewsight.workflows.compare.result import StrongestBaseline
from fewsight.workflows.compare.settings import CompareSettings


@dataclass(frozen=True)
class Baselines:
    """Baselines under the same probes and folds as the encoders of ``ranking``."""

    ranking: Ranking
    named: list[Compared]
    """Those that are among the encoders."""
    unnamed: Ranking | None
    """Raw pixels, and the untrained forms of trained encoders."""
    files: Ranking | None
    """The files' properties, with a permutation test of their own."""

    @classmethod
    def of(
        cls,
        ranking: Ranking,
        embedded: Mapping[str, Embedded],
        untrained: Sequence[Embedded],
        loader: EncoderLoader,
        config: CompareSettings,
    ) -> Self:
        """Score the baselines that ``ranking`` lacks."""
        unnamed = list(untrained)
        if isinstance(loader.data, ImageDataset) and "pixels" not in embedded:
            unnamed.append(Embedded.of("pixels", loader.load("pixels"), loader))
        entrants = [
            Entrant(each.facts.name, head_for(each.stand_in, config.head(probe)), each.features)
            for each in unnamed
            for probe in _shuffles(ranking)
        ]
        files = _files(ranking, loader.data, config)
        named = [result for result in ranking.results if embedded[result.encoder].stand_in.is_baseline]
        return cls(ranking, named, ranking.comparison.rank(entrants) if entrants else None, files)

    def rows(self) -> list[ResultRow]:
        """Return the scores of those that are not among the encoders."""
        metrics = list(self.ranking.comparison.metrics)
        return [row for each in (self.unnamed, self.files) if each for row in each.rows(metrics)]

    def strongest(self) -> StrongestBaseline | None:
        """Return the one with the highest AUC under any probe, unless the winner is the only one."""
        winner = self.ranking.winner
        rivals = [result for result in self.named if result.encoder != winner.encoder]
        rivals += [each.winner for each in (self.unnamed, self.files) if each]
        if not rivals:
            return None
        best = max(rivals, key=lambda result: self.ranking.estimate(result).value)
        auc = [self.ranking.comparison.auc]
        return StrongestBaseline(result_rows(best, auc)[0], paired_differences(winner, best, auc)[0])

    def confound(self) -> str:
        """Return a warning if the files' properties predict the labels, and the winner does no better."""
        if self.files is None or self.files.verdict()[0] != "signal":
            return ""
        # The pooled AUC runs lowest for features with few distinct values, which would favour the winner.
        comparison = self.ranking.comparison
        by_files = comparison.auc_within_folds(self.files.winner)
        if comparison.auc_within_folds(self.ranking.winner).exceeds(by_files):
            return ""
        return warn_of_confound([self.ranking.winner.encoder], f"AUC within folds {by_files.value:.2f}")


def _shuffles(ranking: Ranking) -> dict[str, int]:
    """Return the number of permutations for each of the ranking's probes."""
    return {result.protocol: result.entrant.permutations for result in ranking.results}


def _files(ranking: Ranking, labelled: Dataset, config: CompareSettings) -> Ranking | None:
    """Score and test the form of the files' properties that does best under the winner's probe."""
    comparison = ranking.comparison
    head = config.head(ranking.winner.protocol)
    forms = [Entrant(form.name, head, form.features(labelled)) for form in FileEncoder.forms(labelled)]
    if not forms:
        return None
    best = max(forms, key=lambda form: comparison.held_out(form).value(comparison.auc))
    return comparison.rank(
        [
            best._replace(head=config.head(probe), permutations=count)
            for probe, count in _shuffles(ranking).items()
        ]
    )
