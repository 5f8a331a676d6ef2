"""What is said of a verdict of release 0.1.0, whose baselines were too weak."""

from pathlib import Path

from fewsight.core.messages import Notice
from fewsight.core.run_folder import RunFolder, format_of

_EVALUATE = (
    "run `fewsight evaluate DATA --encoder DIR --encoder random`, where DATA is the labelled images and DIR "
    "this folder. Add the same --test, if there was one"
)
_HOW_TO_SCORE_AGAIN = {
    "run": _EVALUATE,
    "pretrain": f"{_EVALUATE}, and any --init as a further --encoder",
    "compare": "repeat its command with a new --out",
    "study": 'repeat its command, with "untrained" among its baselines. Nothing is trained again',
}


def old_verdict_notices(folder: Path) -> list[Notice]:
    """Return the notice that goes with the verdict of an output folder of that release, or else none."""
    how = _HOW_TO_SCORE_AGAIN.get(RunFolder.open(folder).kind) if format_of(folder) == 1 else None
    if how is None:
        return []
    text = (
        "This verdict goes back to fewsight 0.1.0, and predates the present baselines. Its untrained "
        "network had no batch-norm statistics fitted, and the strongest baseline was not the one to beat, so "
        f"a gain may be overstated. To score it again, {how}."
    )
    return [
        Notice.of(text, kind="the verdict goes back to fewsight 0.1.0, and predates the present baselines")
    ]
