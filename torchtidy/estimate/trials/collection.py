"""A full garbage collection, against none."""

import gc

from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run


def build(run: Run, match: Match) -> Trial:
    return Trial(
        before=gc.collect,
        after=lambda: None,
        device="cpu",
        basis="the run's own collections, against none",
        per_step=match.count or 1,
        observed_s=match.modelled_s,  # the heap now holds the capture too
    )
