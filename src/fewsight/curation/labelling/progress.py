"""How good the labels have made the model, by the random checks alone, and whether more would help.

The advice to stop never looks at the accuracy on the checks. If it did, it would stop more often where they
happen to flatter the model, and the interval at that moment would not hold. The interval is exact, as
Wilson's covers too seldom with a few dozen checks and an accuracy near 100%.
"""

import math
from collections import Counter

import numpy as np

from fewsight.core.messages import counted
from fewsight.core.results import Record
from fewsight.curation.labelling.choosing import SCREEN
from fewsight.curation.labelling.model import Examples, LabelModel
from fewsight.curation.labelling.pool import Roles
from fewsight.curation.labelling.space import LabelSpace
from fewsight.stats.intervals import exact_accuracy_interval

CHECKS_TO_STOP = 2 * SCREEN
_LABELS_A_CHECK = 2
_MANY_CHECKS = 5 * SCREEN
"""Beyond these, one answer in five is a check."""
_POINTS_OF_CURVE = 8
_EARLIER_SHARE = 2 / 3
_FEWEST_LABELS = 3 * SCREEN
_FEWEST_LABELS_A_CLASS = 5
_SETTLED_SHARE = 0.03
_IMAGES_TO_COMPARE = 2000


class CheckedAccuracy(Record):
    """The accuracy on the checks, with its 95% interval, of the model on the first so many labels."""

    labels: int
    value: float
    low: float
    high: float


class LabellingProgress(Record):
    """What the checks show of the page's model. For several labels, an image is right if all of them are."""

    checks: int
    accuracy: CheckedAccuracy | None = None
    baseline: float | None = None
    """What always giving the checks' commonest answer scores."""
    curve: tuple[CheckedAccuracy, ...] = ()
    basis: str
    """What the accuracy rests on, or why there is none."""
    changed_share: float | None = None
    """The share of the unlabelled images whose answer the last third of the labels changed."""
    can_stop: bool = False
    advice: str = ""


def are_checks_due(own_labels: int, all_labels: int, checks: int) -> bool:
    """Tell whether the next screen is one of checks. Of ``all_labels``, the user has made ``own_labels``."""
    labels = own_labels + min(all_labels - own_labels, _LABELS_A_CHECK * SCREEN)
    wanted = min(labels / _LABELS_A_CHECK, (_MANY_CHECKS + labels / _LABELS_A_CHECK) / 2)
    # A screen of checks that was begun is finished, so that nobody answers only the easy ones.
    return checks + SCREEN <= wanted or checks % SCREEN > 0


def progress_of(
    model: LabelModel | None, training: Examples, checks: Examples, groups: np.ndarray, roles: Roles
) -> LabellingProgress:
    """Score the ``model`` of ``training`` on the ``checks``, which are in these ``groups``, and advise."""
    if model is None:
        basis = "There is no model yet. It is fitted between screens, once it has seen two classes."
        return LabellingProgress(checks=len(checks.rows), basis=basis)
    changed = _changed_share(model, training, roles)
    can_stop, advice = _advice(training, len(checks.rows), changed, model.space, roles)
    advised = {"changed_share": changed, "can_stop": can_stop, "advice": advice}
    if not len(checks.rows):
        basis = "There is no accuracy yet: only random checks can give one."
        if not len(roles.to_check):
            basis = "No unlabelled group is left to draw checks from, so the accuracy comes with the model."
        return LabellingProgress(checks=0, basis=basis, **advised)

    def checked(labels: int, fitted: LabelModel) -> CheckedAccuracy:
        is_right = (fitted.answers(checks.rows) == checks.targets).all(axis=1)
        return CheckedAccuracy(labels=labels, **exact_accuracy_interval(is_right, groups)._asdict())

    count = len(training.rows)
    earlier = np.unique(np.linspace(0, count, _POINTS_OF_CURVE, endpoint=False).astype(int)).tolist()
    models = {labels: LabelModel.fit(model.space, training.take(slice(labels))) for labels in earlier}
    models[count] = model
    curve = tuple(checked(labels, fitted) for labels, fitted in models.items() if fitted is not None)
    baseline = max(Counter(row.tobytes() for row in checks.targets).values()) / len(checks.rows)
    measure = "Share with every label right," if training.are_sets else "Accuracy"
    basis = (
        f"{measure} on {counted(len(checks.rows), 'random check')}, with its 95% interval. Always giving the "
        f"commonest answer scores {baseline:.0%}."
    )
    return LabellingProgress(
        checks=len(checks.rows), accuracy=curve[-1], baseline=baseline, curve=curve, basis=basis, **advised
    )


def _changed_share(model: LabelModel, training: Examples, roles: Roles) -> float | None:
    earlier = LabelModel.fit(model.space, training.take(slice(int(_EARLIER_SHARE * len(training.rows)))))
    rows = roles.to_choose[model.space.is_placed[roles.to_choose]][:_IMAGES_TO_COMPARE]
    if earlier is None or not len(rows):
        return None
    return float((model.answers(rows) != earlier.answers(rows)).any(axis=1).mean())


def _advice(
    training: Examples, checks: int, changed: float | None, space: LabelSpace, roles: Roles
) -> tuple[bool, str]:
    """Return whether the user can stop, and why or why not."""
    if not len(roles.to_choose):
        return False, ""
    count = len(training.rows)
    was_known = training.targets[: int(_EARLIER_SHARE * count)].any(axis=0)
    is_known = training.targets.any(axis=0)
    if changed is None or count < max(_FEWEST_LABELS, _FEWEST_LABELS_A_CLASS * is_known.sum()):
        return False, "Go on: there are still few labels for each class."
    if (is_known & ~was_known).any():
        return False, "Go on: a new class turned up lately, and there may be more."
    # Rounded up, it is over the limit only where the share is.
    changed = math.ceil(round(100 * changed, 6)) / 100
    finding = (
        f"last third of the labels changed the model's answer for {changed:.0%} of the unlabelled images"
    )
    if changed > _SETTLED_SHARE:
        return False, f"Go on: the {finding}. At {_SETTLED_SHARE:.0%} it is time to stop."
    if space.is_placed[roles.to_choose].sum() < min(len(roles.to_choose), _IMAGES_TO_COMPARE):
        return False, "Little has changed lately, but the model has yet to see more of the images."
    if checks < CHECKS_TO_STOP and len(roles.to_check):
        return False, "The model has settled. Answer more checks, to learn how good it is."
    return True, f"You can stop: the {finding}, so a few more would gain little."
