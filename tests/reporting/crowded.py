"""The stored result of a run with as much to say, and names as long, as a report has to bear."""

import numpy as np

from fewsight.core.run_folder import RunFolder, writing_in
from fewsight.evaluation.confounds import BY_FILES
from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.recall import balanced_accuracy, class_precisions, class_recalls
from fewsight.evaluation.rows import Scored
from fewsight.reporting.assets import ReportAssets
from fewsight.targets.classes import Classes
from fewsight.workflows.run.result import DoubtfulLabel, RunResult
from tests.reporting.browsing import MARKUP

FUSED = "fused facebook/dinov2-small at 168 px + timm/resnet18.a1_in1k at 128 px"


def make_crowded(folder):
    """Rewrite a finished run to have 120 classes, long names, many failures and every warning."""
    names = [f"Tomato___Spider_mites_Two-spotted_spider_mite_late_stage_{index:03}" for index in range(119)]
    target = Classes([*names, MARKUP])
    y = np.repeat(np.arange(120), [30] * 10 + [10] * 110)
    predicted = np.where(y < 10, 10 + y % 4, y)
    labels = [target.names[code] for code in y]
    held_out = HeldOut(np.eye(120)[predicted], y, np.arange(len(y)), target)

    result = RunResult.load(folder)
    wordy = {
        "name": FUSED,
        "outcome": "not shown to be better",
        "scored_on": "cross-validation on 400 labels",
    }
    changes = {
        "classes": list(target.names),
        "method": "untrained",
        "caution": BY_FILES,
        "recalls": class_recalls(held_out, labels),
        "precisions": class_precisions(held_out, labels),
        "balanced_accuracy": balanced_accuracy(Scored("chosen", "classifier", "data", held_out), labels),
        "results": [row.model_copy(update={"encoder": FUSED, "low": 0.0}) for row in result.results],
        "differences": [row.model_copy(update={"reference": FUSED}) for row in result.differences],
        "candidates": [row.model_copy(update=wordy) for row in result.candidates],
        "doubtful_labels": [
            DoubtfulLabel(path=f"{name}/{MARKUP}.png", label=name, predicted=MARKUP, probability=0.9)
            for name in names[:20]
        ],
    }
    assets = ReportAssets.load(folder)
    assets.arrays["confusion"] = np.bincount(120 * y + predicted, minlength=120**2).reshape(120, 120)
    with writing_in(RunFolder.open(folder)):
        result.model_copy(update=changes).save(folder)
        assets.save(folder)
