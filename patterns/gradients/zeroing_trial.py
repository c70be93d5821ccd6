"""Zeroing gradients and adding to them, against dropping them and keeping the new ones."""

from functools import partial

import torch

from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run


def build(run: Run, match: Match) -> Trial:
    sources = [make_tensor(value) for value in match.details]

    def step(kept: list[torch.Tensor], *, zero: bool) -> None:
        if zero:
            for gradient in kept:
                gradient.zero_()
        else:
            kept.clear()
        # Both sides allocate and write each new gradient, in the order of backward.
        for position in reversed(range(len(sources))):
            fresh = sources[position].clone()
            if zero:
                kept[position].add_(fresh)
            else:
                kept.append(fresh)

    return Trial(
        before=partial(step, [source.clone() for source in sources], zero=True),
        after=partial(step, [], zero=False),
        device=str(sources[0].device),
        basis=f"{len(sources)} gradients of the recorded shapes zeroed and added to, against replaced",
    )
