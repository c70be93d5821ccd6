"""Linears on one input whose outputs differ in width, as the heads of several tasks do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from torchtidy.graph.families import CATS
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.similarity import Similarity, are_in_layers

from .lanes.cost import LaneCost, uneven_cost
from .lanes.search import Lanes, lanes_of_kind

_FEWEST_LINEARS = 5
_MOSTLY = 0.75  # with this share at one width, batching those as lanes takes in what follows them too


@dataclass(eq=False)
class UnevenLinears:
    linears: list[Op]
    join: Op | None  # a `cat` of just their results, in order, which one wide linear gives as it is
    cost: LaneCost

    @property
    def ops(self) -> list[Op]:
        return [*self.linears, self.join] if self.join else self.linears

    @property
    def widths(self) -> list[int]:
        return [op.output.shape[-1] for op in self.linears]

    @property
    def parameters(self) -> list[tuple[Value, ...]]:
        """The weights, and the biases if there are any."""
        names = ("weight",) if self.linears[0].args["bias"] is None else ("weight", "bias")
        return [tuple(op.args[name] for op in self.linears) for name in names]


def find_uneven_linears(graph: Graph) -> list[UnevenLinears]:
    similar: Similarity = graph.shared(Similarity)
    groups: dict[Hashable, list[Op]] = defaultdict(list)
    for op in graph.named("linear"):
        if op.phase == "forward" and similar.can_batch(op) and _is_layer(op):
            kinds = tuple((value.dtype, value.requires_grad) for value in op.inputs)
            groups[similar.first_equal[op.args["input"]], kinds, op.grad_enabled, op.autocast].append(op)
    found = []
    for linears in groups.values():
        results = [op.output for op in linears]
        commonest = max(Counter(result.shape for result in results).values())
        if len(linears) < _FEWEST_LINEARS or commonest >= _MOSTLY * len(linears):
            continue
        inputs = {value for op in linears for value in op.inputs}
        if not are_in_layers(results, similar) and not any(
            graph.writers(v, linears[0], linears[-1]) for v in inputs
        ):
            join = _join(results)
            found.append(
                UnevenLinears(linears, join, uneven_cost(linears, graph, is_joined=join is not None))
            )
    return found


def even_linears(graph: Graph) -> list[Lanes]:
    """The siblings that run as lanes, less those that only happen to have one width among many."""
    uneven = {op for group in graph.shared(find_uneven_linears) for op in group.linears}
    return [lanes for lanes in lanes_of_kind(graph, "linears") if uneven.isdisjoint(lanes.body)]


def _is_layer(op: Op) -> bool:
    weight, bias = op.args["weight"], op.args["bias"]
    is_whole = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return (
        is_whole and isinstance(weight.shape[0], int) and not any(value.producer for value in op.inputs[1:])
    )


def _join(results: list[Value]) -> Op | None:
    join = next(iter(results[0].users), None)
    if join is None or join.name not in CATS or join.args["tensors"] != results:
        return None
    is_only_user = all(result.users == [join] and not result.escapes for result in results)
    return join if is_only_user and join.args["dim"] in (-1, join.output.ndim - 1) else None
