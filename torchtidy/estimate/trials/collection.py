"""A full garbage collection, against none."""

import gc

from torchtidy.analysis.pattern import Match
from torchtidy.analysis.run import Run
from torchtidy.estimate.trial import Trial


def build(run: Run, match: Match) -> Trial:
    return Trial(
        before=gc.collect,
        after=lambda: None,
        device="cpu",
        basis="the run's own collections, against none",
        per_step=match.count or 1,
        observed_s=match.modelled_s,  # the heap now holds the capture too
    )
