"""The trial of a fix that only takes ops away."""

from collections.abc import Sequence

import torch

from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import harness_of, module_of
from torchtidy.graph.ops import Graph, Op
from torchtidy.measure.trial import Trial


def removal_trial(ops: Sequence[Op], graph: Graph, kept: Sequence[Op] = ()) -> Trial:
    """The ops, against those of them that the fix keeps."""
    recipe = Recipe.of(ops, graph, {})
    before = harness_of(recipe).callable(module_of(recipe))
    if not kept:
        basis = "the matched ops were replayed at the recorded shapes, and the edit leaves none of them"
        return Trial(before=before, after=lambda: None, device=recipe.device, basis=basis)

    smaller = Recipe.of(kept, graph, {})
    once = harness_of(smaller).callable(module_of(smaller))
    # Each reader still sends its gradient, and those are now added up at the one result.
    dropped = set(ops).difference(kept)
    shared = [v for op in dropped if op.backward for v in op.outputs if not set(ops).issuperset(v.users)]
    gradients = {
        v.shape: torch.zeros(v.shape, dtype=getattr(torch, v.dtype), device=v.device) for v in shared
    }

    def after() -> object:
        for value in shared:
            gradients[value.shape].add_(gradients[value.shape])
        return once()

    basis = f"{len(ops)} ops were replayed at the recorded shapes, against the {len(kept)} needed"
    return Trial(before=before, after=after, device=recipe.device, basis=basis)
