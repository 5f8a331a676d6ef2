"""The baselines that the winner of a comparison is set against, whether or not they were named."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fewsight.core.results import ResultRow
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.evaluation.column_baseline import ColumnEncoder
from fewsight.evaluation.confounds import Confound, warn_of_confound
from fewsight.evaluation.file_baseline import FileEncoder
from fewsight.evaluation.group_scores import LevelScores, group_scores
from fewsight.evaluation.new_batches import already_on_new_batches, new_batch_scores
from fewsight.evaluation.ranking import Compared, Entrant, Ranking
from fewsight.evaluation.rows import paired_differences, result_rows
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.transforms import head_for
from fewsight.reporting.tables import metric_name, shown
from fewsight.stats.classification import MacroAuc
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
    columns: list[Ranking]
    """The batch and any other column, if they go with the labels."""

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
        columns = [
            ranking.comparison.rank(
                [
                    Entrant(column.name, config.head(probe), column.features(loader.data))
                    for probe in _shuffles(ranking)
                ]
            )
            for column in ColumnEncoder.suspects(loader.data)
        ]
        entrants = [
            Entrant(each.facts.name, head_for(each.stand_in, config.head(probe)), each.features)
            for each in unnamed
            for probe in _shuffles(ranking)
        ]
        files = _files(ranking, loader.data, config)
        named = [result for result in ranking.results if embedded[result.encoder].stand_in.is_baseline]
        return cls(ranking, named, ranking.comparison.rank(entrants) if entrants else None, files, columns)

    def rows(self) -> list[ResultRow]:
        """Return the scores of those that are not among the encoders."""
        metrics = list(self.ranking.comparison.metrics)
        return [
            row for each in (self.unnamed, self.files, *self.columns) if each for row in each.rows(metrics)
        ]

    @property
    def rivals(self) -> list[Compared]:
        """Those that the winner is set against."""
        rivals = [result for result in self.named if result.encoder != self.ranking.winner.encoder]
        return rivals + [each.winner for each in (self.unnamed, self.files, *self.columns) if each]

    def strongest(self) -> StrongestBaseline | None:
        """Return the best by the criterion under any probe, unless the winner is the only one."""
        winner = self.ranking.winner
        rivals = self.rivals
        if not rivals:
            return None
        best = max(rivals, key=self.ranking.merit)
        criterion = [self.ranking.comparison.criterion]
        return StrongestBaseline(
            result_rows(best, criterion)[0], paired_differences(winner, best, criterion)[0]
        )

    def confound(self, is_signal: bool) -> Confound:
        """Say whether a column or the files' properties predict the labels, and the winner does no better."""
        comparison = self.ranking.comparison
        criterion = comparison.criterion
        _, *limits = self.ranking.corrected().interval()
        # Shuffles within pure batches change nothing, so there even a perfect score is no signal.
        is_above_chance = is_signal or all(criterion.gain(limit - comparison.chance) > 0 for limit in limits)
        suspects = list(self.columns) if is_above_chance else []
        if is_signal and self.files is not None and self.files.verdict()[0] == "signal":
            suspects.append(self.files)
        winner = self.ranking.winner
        for suspect in suspects:
            # The pooled AUC runs lowest for features with few distinct values, which would favour the winner.
            theirs = comparison.unbiased(suspect.winner)
            if criterion.gain(theirs.value - comparison.chance) > 0 and not comparison.unbiased(winner).beats(
                theirs
            ):
                score = f"{metric_name(criterion.name)} {shown(criterion, theirs.value)}"
                if criterion.name == MacroAuc.name:
                    score = f"AUC within folds {theirs.value:.2f}"
                return warn_of_confound(suspect.winner.encoder, [winner.encoder], score)
        return Confound()

    def on_groups(self, labelled: Dataset) -> LevelScores:
        """Return the winner's score with one answer for each group."""
        corrected = self.ranking.corrected_for_groups(labelled) if self.ranking.was_picked else None
        return group_scores(self.ranking.winner, self.rivals, labelled, corrected)

    def on_new_batches(self, labelled: Dataset) -> LevelScores:
        """Return the winner's score on batches that are held out whole."""
        if labelled.batch_title is None:
            return LevelScores()
        if labelled.splits_by_batch:
            return already_on_new_batches(labelled)
        comparison = self.ranking.comparison
        entrants = {
            each.encoder: (
                each.entrant.head,
                LabelledFeatures(each.entrant.features, comparison.y, comparison.groups),
            )
            for each in (self.ranking.winner, *self.rivals)
        }
        return new_batch_scores(labelled, entrants, comparison.seed)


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
    criterion = comparison.criterion
    best = max(forms, key=lambda form: criterion.gain(comparison.held_out(form).value(criterion)))
    return comparison.rank(
        [
            best._replace(head=config.head(probe), permutations=count)
            for probe, count in _shuffles(ranking).items()
        ]
    )
