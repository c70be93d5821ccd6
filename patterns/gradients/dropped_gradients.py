"""Backward passes that go through a model whose gradients are cleared before any update reads them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

from torchtidy.graph.gradients import accumulations, parameter_ids
from torchtidy.graph.ops import Graph, Op, PassStart, Value


@dataclass(frozen=True)
class DroppedGradients:
    parameters: list[Value]
    ops: list[Op]  # the forward ops that this pass need not reach
    nodes: list[Op]  # their part of it


@dataclass(frozen=True)
class _Pass:
    span: range  # up to the next pass
    start: PassStart
    updated: set[int]  # before the next pass
    accumulations: list[Op]


def dropped_gradients(graph: Graph, candidates: Collection[Value]) -> Iterator[DroppedGradients]:
    """Among parameters whose gradients nothing but an optimizer reads."""
    passes = _passes(graph)
    updated = {parameter for each in passes for parameter in each.updated}
    by_call = defaultdict(list)
    for position, each in enumerate(passes):
        if each.start.is_plain and each.accumulations:
            by_call[each.accumulations[0].site.frames].append(position)
    # A call in a loop counts only if it is wasted each time: a step may end amid an accumulation.
    for positions in by_call.values() if len(by_call) > 1 else ():
        dropped = [
            value
            for value in candidates
            if value.object_id in updated
            and all(_is_dropped(value.object_id, at, passes) for at in positions)
        ]
        for each in (passes[at] for at in positions if dropped):
            ops = _leading_only_to(dropped, graph, each.span)
            reached = [value for value in dropped if not set(value.users).isdisjoint(ops)]
            if reached and _is_for_the_parameters(each, graph):
                nodes = [node for op in ops for node in op.backward if node.index in each.span]
                yield DroppedGradients(reached, ops, nodes)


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


def _is_dropped(parameter: int, position: int, passes: list[_Pass]) -> bool:
    for each, following in pairwise(passes[position:] + passes[: position + 1]):
        if parameter in each.updated:
            return False
        if parameter in following.start.cleared:
            return True
    return False


def _is_for_the_parameters(each: _Pass, graph: Graph) -> bool:
    """Whether it fills the gradient of each one that it reaches, and not that of an input too."""
    reached = sum(
        any(node.index in each.span for user in value.users for node in user.backward)
        for value in graph.inputs
        if value.is_parameter and value.requires_grad
    )
    return len(each.accumulations) == reached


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
