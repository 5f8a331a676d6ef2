"""Stops a training that has diverged, and names a collapse early."""

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.training.checkpoint import TrainingState

_BAD_STEPS_IN_A_ROW = 5
_STEPS_TO_CONFIRM_A_COLLAPSE = 20


class DivergedError(FewsightError):
    """A training's loss, gradient or weights stopped being finite."""


def diverged(cause: str) -> DivergedError:
    """Return the error for a training that cannot go on, with what to change."""
    return DivergedError(
        f"Training stopped: {cause}. The last good checkpoint is kept. Start a new run with a lower "
        "optim.lr, or with optim.precision=fp32."
    )


def record_bad_step(state: TrainingState) -> None:
    """Note that the step just taken was not finite. Raise after several in a row, or if no step was good."""
    state.skipped.append(state.done - 1)
    latest_steps = list(range(state.done - _BAD_STEPS_IN_A_ROW, state.done))
    if state.skipped[-_BAD_STEPS_IN_A_ROW:] == latest_steps or len(state.skipped) == state.steps:
        count = min(_BAD_STEPS_IN_A_ROW, len(state.skipped))
        raise diverged(
            f"the loss or its gradient was not finite at step {state.done}, {count} times in a row"
        )


def check_for_collapse(state: TrainingState, signs: list[str]) -> None:
    """Name each sign of collapse once, when it has lasted. A single step can look collapsed by chance."""
    state.streaks = {sign: state.streaks.get(sign, 0) + 1 for sign in signs}
    steps_to_confirm = min(_STEPS_TO_CONFIRM_A_COLLAPSE, max(3, state.steps // 2))
    for sign, streak in state.streaks.items():
        is_named = any(sign in message for message in state.collapses)
        if streak >= steps_to_confirm and not is_named:
            state.collapses.append(f"Collapse at step {state.done}: {sign}.")
            notify(state.collapses[-1], kind="training collapsed")
