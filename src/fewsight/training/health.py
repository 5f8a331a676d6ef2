"""Stopping a run that has diverged, and naming a collapse early."""

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.training.checkpoint import TrainingState

_BAD_STEPS_IN_A_ROW = 5
_STEPS_TO_CONFIRM = 20


class DivergedError(FewsightError):
    pass


def record_bad_step(state: TrainingState) -> None:
    """Note that the step just taken was not finite. Too many in a row, or nothing else, end the run."""
    state.skipped.append(state.done - 1)
    in_a_row = state.skipped[-_BAD_STEPS_IN_A_ROW:] == list(
        range(state.done - _BAD_STEPS_IN_A_ROW, state.done)
    )
    if in_a_row or len(state.skipped) == state.steps:
        count = min(_BAD_STEPS_IN_A_ROW, len(state.skipped))
        raise diverged(
            f"the loss or its gradient was not finite at step {state.done}, {count} times in a row"
        )


def diverged(cause: str) -> DivergedError:
    return DivergedError(
        f"Training stopped: {cause}. The last good checkpoint is kept. Start a new run with a lower "
        "optim.lr, or with optim.precision=fp32."
    )


def watch_for_collapse(state: TrainingState, symptoms: list[str]) -> None:
    """Name each symptom once, when it has lasted; single steps can look collapsed by chance."""
    state.streaks = {symptom: state.streaks.get(symptom, 0) + 1 for symptom in symptoms}
    for symptom, streak in state.streaks.items():
        is_named = any(symptom in message for message in state.collapses)
        if streak >= min(_STEPS_TO_CONFIRM, max(3, state.steps // 2)) and not is_named:
            state.collapses.append(f"Collapse at step {state.done}: {symptom}.")
            notify(state.collapses[-1], kind="training collapsed")
