"""The matched ops against those of them that the edit keeps, which are the match's details."""

import torch

from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import exercise_of, module_of
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run


def build(run: Run, match: Match) -> Trial:
    kept = match.details or ()
    recipe = Recipe.of(match.ops, run.dataflow(), match.assumed)
    before = exercise_of(recipe).callable(module_of(recipe))
    if not kept:
        basis = "the matched ops were replayed at the recorded shapes, and the edit leaves none of them"
        return Trial(before=before, after=lambda: None, device=recipe.device, basis=basis)

    smaller = Recipe.of(kept, run.dataflow(), match.assumed)
    once = exercise_of(smaller).callable(module_of(smaller))
    # Each reader still sends its gradient, and those are now added up at the one result.
    dropped = set(match.ops).difference(kept)
    shared = [
        v for op in dropped if op.backward for v in op.outputs if not set(match.ops).issuperset(v.users)
    ]
    gradients = {
        v.shape: torch.zeros(v.shape, dtype=getattr(torch, v.dtype), device=v.device) for v in shared
    }

    def after() -> object:
        for value in shared:
            gradients[value.shape].add_(gradients[value.shape])
        return once()

    basis = f"{len(match.ops)} ops were replayed at the recorded shapes, against the {len(kept)} needed"
    return Trial(before=before, after=after, device=recipe.device, basis=basis)
