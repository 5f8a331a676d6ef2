"""The precision in which each candidate embeds, and whether its labels would survive without it.

A head is fitted, validated and tested on the arithmetic that it will predict with. Where that is not to be
had, a stored model falls back to float32, which should leave 99% of its labels as they were.
"""

from dataclasses import replace

import numpy as np

from fewsight.core.messages import notify, without_progress
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder
from fewsight.encoders.precision import at_precision, sample_of
from fewsight.evaluation.held_out import HeldOut
from fewsight.heads.base import Head
from fewsight.workflows.run.candidates.base import FitContext
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.plan import Plan

MOST_CHANGED_LABELS = 0.01
SAFELY_FEW_CHANGED_LABELS = 0.0075
"""Lower, as the share is only estimated."""


def in_chosen_precision(
    fitted: FittedEncoder, key: str, images: int, context: FitContext, plan: Plan
) -> FittedEncoder:
    """Return a candidate in the precision that the plan records, or choose one for so many ``images``."""
    settings = context.settings
    # Only the pooled features have every precision, and a folder of release 0.1.0 stores none.
    if splits_0_1.in_force() or context.data.target.layer != "pooled":
        return fitted
    if f"precision/{key}" not in plan:
        encoder = at_precision(
            fitted.encoder, settings.precision, context.data.pool.sample(images), settings.budget.is_time
        )
        plan.record(f"precision/{key}", encoder.precision)
        return replace(fitted, encoder=encoder)
    recorded = plan[f"precision/{key}"]
    encoder = fitted.encoder.with_precision(recorded)
    if encoder.precision != recorded:
        notify(
            f"The plan has {encoder.name} in {recorded}, which is not available here, so it runs in fp32.",
            kind="the plan's precision was not available",
        )
    return replace(fitted, encoder=encoder)


@without_progress()
def share_changed_by_fp32(encoder: Encoder, head: Head, held_out: HeldOut, pool: ImageDataset) -> float:
    """Estimate the share of new images whose label would change if the encoder ran in float32.

    Counting them would take hundreds of images in both precisions. Instead, the change in each of a few
    images' scores is added to every held-out score.
    """
    target = held_out.target
    if encoder.precision == "fp32" or not target.labels_are_names or not len(held_out):
        return 0.0
    sample = sample_of(pool)
    changes = head.scores(encoder.with_precision("fp32").features(sample)) - head.scores(
        encoder.features(sample)
    )
    before = held_out.scores.argmax(axis=1)
    shifted = [held_out.scores + sign * change for change in changes for sign in (1, -1)]
    return float(np.mean([scores.argmax(axis=1) != before for scores in shifted]))
