"""Forward and backward with gradients for some weights, against with those weights frozen."""

from collections.abc import Callable
from dataclasses import replace

from torchtidy.estimate.subgraph import Subgraph
from torchtidy.graph.ops import Op, Value
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run


def build(run: Run, match: Match) -> Trial:
    ops, unused = match.details
    frozen = {value: replace(value, requires_grad=False) for value in unused}

    def freeze(op: Op) -> dict[str, object]:
        return {name: _swapped(given, frozen.get) for name, given in op.args.items()}

    subgraph = Subgraph(ops, run.dataflow())
    return Trial(
        before=subgraph.callable(),
        after=subgraph.callable(freeze),
        device=unused[0].device,
        basis=f"{len(ops):,} ops and their backward, with {len(unused)} parameters trained and frozen",
    )


def _swapped(given: object, twin_of: Callable[[Value], Value | None]) -> object:
    if isinstance(given, list):
        return [_swapped(item, twin_of) for item in given]
    return twin_of(given) or given if isinstance(given, Value) else given
