import numpy as np

from fewsight.workflows.scaling.fitting import LawProblem
from fewsight.workflows.scaling.laws import LAWS


def test_a_law_with_as_many_parameters_as_settings_is_not_taken_as_certain():
    exposures = np.repeat([6e3, 12e3, 24e3], 20)
    scores = 0.62 - 500 / exposures + np.random.default_rng(0).normal(0, 0.012, len(exposures))
    problem = LawProblem(LAWS["compute"], {"exposures": exposures, "score": scores})
    alphas = [fit["alpha"] for fit in problem.resampled([problem.best(4, 0)], 30, 0)]
    assert min(alphas) < 1 < max(alphas) and np.subtract(*np.quantile(alphas, [0.75, 0.25])) > 0.1
