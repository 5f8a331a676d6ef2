"""Checks what a study's figures and claims name, before any cell runs."""

from fewsight.core.errors import FewsightError, check_known
from fewsight.core.messages import examples, notify
from fewsight.workflows.study.grid import axis_value
from fewsight.workflows.study.result import CLAIMS, COSTS, SCORED
from fewsight.workflows.study.spec import Study

_KEYS_BY_COLUMN = {"encoder": "encoders", "protocol": "probes"}


def check_figures(study: Study) -> None:
    """Refuse a figure that names an unknown experiment or column."""
    names = [experiment.name for experiment in study.experiments]
    columns = [*study.axes, "experiment", *SCORED, *COSTS]
    for figure in study.figures:
        named_columns = (figure.x, *figure.series, *figure.panels, *figure.where)
        check_known(f"experiment in the figure {figure.name}:", figure.experiments, names)
        check_known(f"column in the figure {figure.name}:", named_columns, columns)
        if study.claims and figure.name == CLAIMS:
            raise FewsightError(
                f"The name {CLAIMS} is that of the claims' own figure. Give the figure another."
            )


def check_claims(study: Study) -> None:
    """Refuse a claim that names an unknown experiment, column or value of an axis.

    An encoder or a probe that is not compared only gets a notice, as ``--set`` may have taken it out.
    """
    experiments = {experiment.name: experiment for experiment in study.experiments}
    for claim in study.claims:
        within = f"in the claim “{claim.text}”:"
        check_known(f"experiment {within}", [claim.experiment], experiments)
        experiment = experiments[claim.experiment]
        for column, value in (pair for rule in claim.rules for pair in rule.items()):
            check_known(f"column {within}", [column], [*experiment.axes, *SCORED])
            if column in experiment.axes:
                known = [axis_value(each) for each in experiment.axes[column]]
                check_known(f"value of {column} {within}", [axis_value(value)], known)
                continue
            compared = experiment.settings.get(_KEYS_BY_COLUMN.get(column, ""))
            if isinstance(compared, list) and compared and value not in compared:
                notify(
                    f"The claim “{claim.text}” cannot be measured: it names {value}, and the study compares "
                    f"{examples(compared)}.",
                    kind="a claim cannot be measured",
                )
                break
