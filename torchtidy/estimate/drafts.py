"""Times the edit that a finding prints against the ops that it replaces."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch.fx.node import map_aggregate

from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import harness_of, module_of
from torchtidy.fx.draft import Draft
from torchtidy.fx.lower import as_function
from torchtidy.graph.ops import Graph, Op, UnknownNumber
from torchtidy.graph.regions import in_order
from torchtidy.measure.harness import Harness
from torchtidy.measure.stand_ins import make_input
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match

Side = tuple[Harness, Callable[..., Any]]


def draft_trial(drafted: Draft, match: Match, graph: Graph, edit: str) -> Trial:
    """`edit` says in a few words what the matched ops are timed against."""
    (harness, old), (new_harness, new) = sides_of(drafted, match, graph)
    return Trial(
        before=harness.callable(old),
        after=new_harness.callable(new),
        device=harness.device,
        basis=f"the matched ops were replayed at the recorded shapes against {edit}, "
        + ("forward and backward" if harness.has_backward else "forward"),
    )


def sides_of(drafted: Draft, match: Match, graph: Graph, stored: Collection[Op] = ()) -> tuple[Side, Side]:
    """Before and after. The results of the `stored` ops are taken as inputs, since they are kept."""
    recipe = Recipe.of(match.ops, graph, match.assumed)
    made = [value for op in in_order(match.ops) for value in op.outputs]
    if len(drafted.replaced) == 1:  # what is made on the side takes no gradient
        recipe.outputs = [
            each for each in recipe.outputs if made[each.at] in drafted.replaced
        ] or recipe.outputs
    harness = harness_of(recipe)

    def known(leaf: Any) -> Any:
        return match.assumed.get(leaf, leaf.stand_in) if isinstance(leaf, UnknownNumber) else leaf

    ops = [replace(op, args=map_aggregate(op.args, known)) for op in drafted.ops if op not in stored]
    results = list(drafted.replaced.values())
    emitted = {value for op in ops for value in op.outputs}
    read = dict.fromkeys((*(value for op in ops for value in op.inputs), *results))
    inputs = [value for value in read if value not in emitted]
    written = {value.storage for op in ops for value in op.writes}
    after = Harness(
        [make_input(value, graph.hint) for value in inputs],
        harness.device,
        gets_gradient=harness.has_backward,
        written=[position for position, value in enumerate(inputs) if value.storage in written],
        grad_enabled=harness.grad_enabled,
        autocast=harness.autocast,
    )
    return (harness, module_of(recipe).forward), (after, as_function(ops, inputs, results).forward)
