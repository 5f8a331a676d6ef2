"""Plates differ among themselves, whatever is on them. That alone is no finding, and it hides none.

``benchmarks/specimens.py`` measures the rates over many more seeds.
"""

import numpy as np
import pytest

import fewsight
from tests.falsification.commands import COMMANDS, Trial
from tests.falsification.data import faint_stripes, write_table
from tests.specimens import DESIGNS, plates

pytestmark = pytest.mark.usefixtures("blank_figures")


def findings(design, seeds, effect=0.0, **options):
    sets = (plates(np.random.default_rng(seed), DESIGNS[design], effect=effect) for seed in range(seeds))
    results = (fewsight.compare(data, probe="logistic", permutations=59, **options) for data in sets)
    return sum(result.verdict == "signal" for result in results)


@pytest.mark.first_case
@pytest.mark.parametrize("design", DESIGNS)
def test_plates_without_an_effect_give_findings_at_the_stated_rate(design):
    # At a rate of 5%, more than three of twenty has a chance of 1.6%.
    assert findings(design, 20) <= 3


def test_the_same_plates_do_mislead_where_they_are_not_known():
    features, columns = plates(np.random.default_rng(0), DESIGNS["one class on each plate"])
    assert fewsight.compare((features, columns["label"]), permutations=59).verdict == "signal"


@pytest.mark.first_case
@pytest.mark.parametrize("design", ["balanced", "partly confounded", "one class on each plate"])
def test_an_effect_that_is_spread_over_plates_is_found(design):
    assert findings(design, 5, effect=8.0) >= 4


@pytest.mark.first_case
@pytest.mark.parametrize("command", ["evaluate", "run", "pretrain", "compare", "study"])
def test_every_command_names_a_plate_that_gives_the_labels_away(command, tmp_path, capsys):
    images, kinds = faint_stripes(60, tint=70)
    data = write_table(tmp_path / "data", images, np.take(["ash", "beech", "cedar"], kinds), plate=kinds)
    COMMANDS[command](Trial(data, tmp_path / "out"))
    assert "confounded with the column 'plate'" in " ".join(capsys.readouterr().err.split())
