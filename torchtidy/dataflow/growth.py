"""Tensors that grow by being joined again and again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchtidy.dataflow.graph import Graph, Op, Value
from torchtidy.dataflow.regions import in_order, operand

_CATS = ("cat", "concat", "concatenate", "vstack", "row_stack", "hstack", "dstack", "column_stack")


@dataclass(eq=False)
class Growth:
    """Joins that each hold all of the one before.

    They are "chained" where each takes the last one's result, which nothing else reads; "read" where other ops
    read those results too; and "rejoined" where each joins a longer list from scratch and only the last is read.
    """

    form: Literal["chained", "read", "rejoined"]
    joins: list[Op]
    dim: int

    @property
    def ops(self) -> list[Op]:
        return self.joins

    @property
    def result(self) -> Value:
        return self.joins[-1].output

    def pieces(self) -> list[tuple[Value, Op]]:
        """The parts of a chain's result in order, each with the join that first copied it."""
        before: list[tuple[Value, Op]] = []  # nearest first
        after: list[tuple[Value, Op]] = []
        grown: Value | None = None
        for join in self.joins:
            tensors = operand(join)
            at = -1 if grown is None else tensors.index(grown)
            before += [(piece, join) for piece in reversed(tensors[: max(at, 0)])]
            after += [(piece, join) for piece in tensors[at + 1 :]]
            grown = join.output
        return before[::-1] + after


def find_growth(graph: Graph) -> Iterator[Growth]:
    cats = [op for op in graph.named(*_CATS) if op.phase != "backward" and not op.opaque]
    private = _chains(graph, cats, is_private=True)
    yield from (Growth("chained", chain, _dim(chain[0])) for chain in private)
    taken = {op for chain in private for op in chain}
    for chain in _chains(graph, [op for op in cats if op not in taken], is_private=False):
        yield Growth("read", chain, _dim(chain[0]))
    yield from _rejoined(graph)


def _dim(op: Op) -> int:
    dim = {"vstack": 0, "row_stack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}.get(op.name)
    return int(op.args["dim"] % op.output.ndim if dim is None else min(dim, op.output.ndim - 1))


def _chains(graph: Graph, cats: list[Op], *, is_private: bool) -> list[list[Op]]:
    open_chains: dict[Value, list[Op]] = {}
    for op in cats:
        tensors = operand(op)
        grown = next((v for v in tensors if v in open_chains and _extends(graph, op, v, is_private)), None)
        chain = [] if grown is None else open_chains.pop(grown)
        chain.append(op)
        open_chains[op.output] = chain
    return sorted(
        (chain for chain in open_chains.values() if len(chain) > 1), key=lambda chain: chain[0].index
    )


def _extends(graph: Graph, op: Op, grown: Value, is_private: bool) -> bool:
    earlier = grown.producer
    assert earlier is not None
    if is_private and (grown.users != [op] or grown.escapes):
        return False
    same_kind = (grown.dtype, grown.ndim, earlier.grad_enabled) == (
        op.output.dtype,
        op.output.ndim,
        op.grad_enabled,
    )
    same_join = earlier.name == op.name or ("dim" in earlier.args and "dim" in op.args)
    is_once = operand(op).count(grown) == 1
    return (
        same_kind
        and same_join
        and is_once
        and _dim(earlier) == _dim(op)
        and not graph.writers(grown, None, op)
    )


def _rejoined(graph: Graph) -> Iterator[Growth]:
    runs: dict[tuple[str, Value], list[list[Op]]] = {}
    for op in graph.named(*_CATS, "stack"):
        if op.phase == "backward" or op.opaque:
            continue
        tensors = operand(op)
        found = runs.setdefault((op.name, tensors[0]), [])
        last = found[-1][-1] if found else None
        is_unread = last is not None and not (last.output.users or last.output.escapes)
        if (
            last
            and is_unread
            and len(operand(last)) < len(tensors)
            and tensors[: len(operand(last))] == operand(last)
        ):
            found[-1].append(op)
        else:
            found.append([op])
    for joins in (joins for found in runs.values() for joins in found if len(joins) > 1):
        yield Growth("rejoined", in_order(joins), _dim(joins[-1]))
