"""Where the gradients of a tensor and of its views come from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import count

from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.views import source_of


def gradient_sources(graph: Graph) -> dict[Value, int]:
    """For each value, a bit for every place from which a gradient can come back to it."""
    sources: dict[Value, int] = defaultdict(int)
    bits = (1 << position for position in count())
    for op in reversed(graph.ops):
        reached = 0
        for value in op.outputs:
            if value.escapes and value.requires_grad:
                sources[value] |= next(bits)
            reached |= sources[value] if value.requires_grad else 0
        if op.writes:
            reached |= next(bits)
        # The second argument of `view_as` and its like gives only a size or a dtype.
        for value in op.inputs[:1] if op.name.endswith("_as") else op.inputs:
            sources[value] |= next(bits) if op.opaque else reached
    return sources


def addends(base: Value, joins: Mapping[Op, Iterable[Collection[Value]]]) -> int:
    """At most how many gradients are summed for one element of `base`. The parts of one run never overlap."""
    family = [base]
    for value in family:
        readers = (op for op in value.users if op.outputs and source_of(op.output) is value)
        family += [view for op in readers for view in op.outputs]
    members = set(family)
    total = sum(value.escapes for value in family)
    for op in {op for value in family for op in value.users if members.isdisjoint(op.outputs)}:
        runs = joins[op] if op in joins else [[value] for value in op.inputs]
        total += sum(not members.isdisjoint(run) for run in runs)
    return total
