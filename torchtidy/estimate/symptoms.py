"""Symptoms that are worth more than what explains them."""

from collections.abc import Callable, Sequence

import numpy as np

from torchtidy.costs.work import own_rows
from torchtidy.estimate.unreplayed import unreplayed
from torchtidy.model.match import Match
from torchtidy.rules.causes import Cause, Estimate

_TAKEN_OVER = 0.5  # of a symptom's saving; estimates of different kinds are seldom closer than that


def with_costly_symptoms(
    reported: dict[Cause, Estimate],
    everything: Sequence[Cause],
    silenced: set[Match],
    estimate: Callable[[Cause], Estimate | None],
    least_s: float,
) -> dict[Cause, Estimate]:
    """Add each of `everything` whose saving the findings over the same work do not take over."""
    shown = {cause.matches for cause in reported}
    priors = {cause: unreplayed(cause).saving_s for cause in everything if cause.matches not in shown}
    result = dict(reported)
    for symptom in sorted(priors, key=priors.__getitem__, reverse=True):
        if priors[symptom] < least_s or not priors[symptom]:
            break
        is_its_work = np.zeros(len(symptom.run.trace.host), np.bool_)
        is_its_work[symptom.work.all_rows] = True
        is_its_work = symptom.run.trace.host.containing(is_its_work)
        if is_its_work[own_rows(silenced)].any():
            continue
        sharing = [cause for cause in result if is_its_work[cause.work.rows].any()]
        needed_s = sum(result[cause].saving_s for cause in sharing) / _TAKEN_OVER
        own = estimate(symptom) if priors[symptom] > needed_s else None
        if own is None or own.saving_s <= needed_s:
            continue
        # A bound says only what the work costs, which is nothing new where another finding holds that work.
        if own.estimate == "upper-bound" and _share_held(symptom, sharing) >= _TAKEN_OVER:
            continue
        # Some of its matches may have been reported already.
        result = {cause: it for cause, it in result.items() if cause.matches[0] not in symptom.matches}
        result[symptom] = own
    return result


def _share_held(symptom: Cause, causes: list[Cause]) -> float:
    held = np.zeros(len(symptom.run.trace.host), np.bool_)
    for cause in causes:
        held[cause.work.all_rows] = True
    weights = symptom.work.weights
    return float(weights[held[symptom.work.all_rows]].sum() / max(weights.sum(), 1))
