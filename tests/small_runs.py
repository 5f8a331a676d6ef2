"""The smallest inputs with which the training commands, studies and scaling laws work."""

import csv
import json
from pathlib import Path

SETTINGS = {
    "backbone.size": 16,
    "backbone.stages": [[4, 1], [8, 1]],
    "optim.batch_size": 6,
    "optim.precision": "fp32",
    "simclr.hidden": [8],
    "simclr.outputs": 8,
}
RUN = {"budget": "2steps", "from_scratch": True, "device": "cpu", "settings": SETTINGS}
STUDY = """
data = "images"
method = "simclr"
budget = "2steps"
seeds = [0]
backbone = { size = 16, stages = [[4, 1], [8, 1]] }
simclr = { hidden = [8], outputs = 8 }
optim = { batch_size = 6, precision = "fp32" }
axes."simclr.temperature" = [0.1, 0.5]
"""


def as_flags(settings):
    """Give ``--set`` flags whose values hold no spaces."""
    return " ".join(f"--set {key}={json.dumps(value).replace(' ', '')}" for key, value in settings.items())


def write_scaling_runs(table):
    runs = [(unique, exposures) for unique in (1e2, 1e3, 1e4, 1e5) for exposures in (1e5, 1e6, 1e7)]
    rows = "".join(f"{u:.0f},{c:.0f},{0.95 - u**-0.3 - 3 * c**-0.3:.5f}\n" for u, c in runs)
    table.write_text(f"unique,exposures,score\n{rows}")


def scored_in(folder):
    """The paths of the images that a run's scores are of."""
    with Path(folder, "predictions.csv").open(encoding="utf-8-sig") as file:
        return {row["path"] for row in csv.DictReader(file)}
