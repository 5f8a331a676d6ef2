"""The kinds of target, by name."""

from collections.abc import Mapping
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades
from fewsight.targets.masks import Masks
from fewsight.targets.multilabel import Multilabel
from fewsight.targets.numbers import Numbers

TARGETS: dict[str, type[Target]] = {
    target.kind: target for target in (Classes, Grades, Numbers, Multilabel, Masks, Anomalies)
}


def target_from_json(stored: Mapping[str, Any]) -> Target:
    """Return the target that :meth:`Target.to_json` described."""
    kind = stored["kind"]
    if kind not in TARGETS:
        raise FewsightError(
            f"This model predicts a target of the kind '{kind}', and only {', '.join(TARGETS)} is known "
            "here. Use the release of fewsight that made it."
        )
    return TARGETS[kind].from_json(stored)
