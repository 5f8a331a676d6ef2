"""Takes stock of the data, the budget and this machine, for the policy to plan with."""

import numpy as np

from fewsight.core.extras import has_extra
from fewsight.data import splits_0_1
from fewsight.training.cost_model import Throughput, core_slowness, int8_speed
from fewsight.workflows.run import policy
from fewsight.workflows.run.candidates.base import FitContext
from fewsight.workflows.run.inputs import RunSettings
from fewsight.workflows.run.plan import Plan
from fewsight.workflows.run.policy import Pace, Resources


def resources_of(context: FitContext, plan: Plan) -> Resources:
    """Return what the run has to work with. All that is measured is recorded in the plan."""
    data = context.data
    settings = context.settings
    pace = None
    if settings.budget.is_time:
        exposures = None
        seconds = settings.budget.amount
        throughput = Throughput(*plan.recall("speed", lambda: Throughput.measure(settings.device)))
        if not splits_0_1.in_force():
            pace = Pace(*plan.recall("pace", lambda: _pace(settings, throughput, plan)))
    else:
        exposures, seconds = policy.count_as_time(settings.budget, len(data.pool))
        throughput = Throughput.nominal(settings.device, settings.budget)
    return Resources(
        seconds=seconds,
        throughput=throughput,
        target=data.target,
        pool=len(data.pool),
        labelled=len(data.labelled),
        validation=len(data.validation),
        test=data.test_count,
        bands=data.pool.bands,
        max_parameters=settings.max_parameters,
        exposures=exposures,
        has_recipe=settings.has_recipe,
        has_new_labels=data.has_new_labels,
        pace=pace,
        unlabelled=len(data.unlabelled),
        is_scored_by_folds=data.is_scored_by_folds,
        has_named_models=bool(settings.named_models),
        has_min_recall=bool(data.min_recall),
        are_channels=data.scaling.are_channels,
        has_named_bands=settings.bands is not None,
        may_fuse=not splits_0_1.in_force(),
        may_train=context.may_train and settings.fit != "windows",
        may_enlarge=settings.fit not in ("stretch", "crop"),
        has_windows=settings.fit == "windows",
        image_side=float(np.sqrt(np.median(data.pool.sizes.prod(axis=1)))),
        most_labels=context.most_labels,
        most_unlabelled=context.most_unlabelled,
    )


def _pace(settings: RunSettings, throughput: Throughput, plan: Plan) -> Pace:
    usual = throughput.fp32 if settings.precision in ("fp32", "int8") else throughput.fastest
    may_quantise = settings.precision in ("auto", "int8") and settings.device.type == "cpu"
    quantised = max(usual, int8_speed(throughput)) if may_quantise and has_extra("onnx") else usual
    return Pace(plan.spent(), core_slowness(throughput, settings.device), usual, quantised)
