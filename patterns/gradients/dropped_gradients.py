"""Backward passes that go through a model whose gradients are cleared before any update reads them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from torchtidy.graph.gradients import accumulations, parameter_ids
from torchtidy.graph.ops import Graph, Op, PassStart, Value
from torchtidy.graph.regions import in_order


@dataclass(frozen=True)
class DroppedGradients:
    parameters: list[Value]
    ops: list[Op]  # the forward ops that this pass need not reach, or else must cross
    nodes: list[Op]  # their part of it
    is_crossed: bool  # on its way to gradients that are used, as a critic is to train a generator


@dataclass(frozen=True)
class _Pass:
    span: range  # up to the next pass
    start: PassStart
    updated: set[int]  # before the next pass
    accumulations: list[Op]


def dropped_gradients(
    graph: Graph, candidates: Collection[Value], trained: Collection[int]
) -> Iterator[DroppedGradients]:
    """Among parameters whose gradients nothing but an optimizer reads. Some optimizer holds the `trained`."""
    passes = _passes(graph)
    updated = {parameter for each in passes for parameter in each.updated}
    by_call = defaultdict(list)
    for position, each in enumerate(passes):
        if each.start.is_plain and each.accumulations:
            by_call[each.accumulations[0].site.frames].append(position)
    # A call in a loop counts only if it is wasted each time: a step may end amid an accumulation.
    suspects = [
        v for v in candidates if v.object_id not in trained or (v.object_id in updated and len(by_call) > 1)
    ]
    for positions in by_call.values():
        dropped = [v for v in suspects if all(_is_dropped(v.object_id, at, passes) for at in positions)]
        for each in (passes[at] for at in positions if dropped):
            yield from _in_pass(each, dropped, updated, graph)


def _in_pass(
    each: _Pass, dropped: list[Value], updated: set[int], graph: Graph
) -> Iterator[DroppedGradients]:
    def is_reached(op: Op) -> bool:
        return any(node.index in each.span for node in op.backward)

    def versions(parameters: Iterable[Value]) -> list[Value]:
        """An update in place makes a new value of a parameter."""
        return [v for first in parameters for v in graph.aliases(first) if v.object_id == first.object_id]

    def found(ops: list[Op], weights: list[Value], *, is_crossed: bool) -> Iterator[DroppedGradients]:
        if reached := [value for value in versions(weights) if not set(value.users).isdisjoint(ops)]:
            nodes = [node for op in ops for node in op.backward if node.index in each.span]
            yield DroppedGradients(reached, ops, nodes, is_crossed)

    parameters = versions(value for value in graph.inputs if value.is_parameter and value.requires_grad)
    leaves = {value.object_id for value in parameters if any(map(is_reached, value.users))}
    inputs = len(each.accumulations) - len(leaves)  # below 0 where `backward(inputs=...)` left some out
    needless = _leading_only_to(dropped, graph, each.span) if inputs == 0 else []
    yield from found(needless, [value for value in dropped if value.object_id in updated], is_crossed=False)
    if inputs > 0 or (inputs == 0 and leaves - {value.object_id for value in dropped}):
        readers = {op for value in versions(dropped) for op in value.users if is_reached(op)}
        yield from found(in_order(readers.difference(needless)), dropped, is_crossed=True)


def _passes(graph: Graph) -> list[_Pass]:
    begun = {op.index: op.begins for op in graph.ops if op.begins is not None}
    starts = list(begun)
    nodes, passes = accumulations(graph), []
    for start, end in pairwise([*starts, len(graph.ops)]):
        # The next step is taken to be like this one.
        following = graph.ops[start:end] + (graph.ops[: starts[0]] if start == starts[-1] else [])
        updated = parameter_ids(graph, (op for op in following if op.phase == "optimizer"))
        own = [node for node in nodes if start <= node.index < end]
        passes.append(_Pass(range(start, end), begun[start], updated, own))
    return passes


def _is_dropped(parameter: int | None, position: int, passes: list[_Pass]) -> bool:
    for each, following in pairwise(passes[position:] + passes[: position + 1]):
        if parameter in each.updated:
            return False
        if parameter in following.start.cleared:
            return True
    return False


def _leading_only_to(parameters: list[Value], graph: Graph, span: range) -> list[Op]:
    """Not those that the pass must cross to reach other weights, as a critic is crossed to train an actor."""
    storages = {value.storage for value in parameters}
    freed: set[Value] = set()
    ops = []
    for op in graph.ops[: span.start]:
        spared = [value in freed or value.storage in storages for value in op.inputs if value.requires_grad]
        if spared and all(spared):
            freed.update(op.outputs)
            if any(node.index in span for node in op.backward):
                ops.append(op)
    return ops
