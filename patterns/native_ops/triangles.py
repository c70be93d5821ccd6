"""Proves that a mask which the graph builds is the causal one."""

from __future__ import annotations

import operator
from typing import NamedTuple

from torchtidy.graph.families import RESHAPES
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import is_plain_cast, kind, operand

_FILLS = {"ones": 1, "ones_like": 1, "new_ones": 1, "zeros": 0, "zeros_like": 0, "new_zeros": 0}
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "gt": operator.gt, "lt": operator.lt}
_MAX_DEPTH = 8


class Triangles(NamedTuple):
    """A matrix with one number on and below its diagonal, and another above."""

    past: float
    future: float


def read_triangles(graph: Graph, value: Value, reader: Op, depth: int = _MAX_DEPTH) -> Triangles | None:
    """What `reader` finds in the last two dims of the value, where that can be told."""
    op = value.producer
    if op is None or not depth or value.ndim < 2 or graph.writers(value, op, reader):
        return None
    found = _evaluate(graph, op, depth - 1)
    if found is not None and value.dtype == "bool":
        return Triangles(bool(found.past), bool(found.future))
    return found


def _evaluate(graph: Graph, op: Op, depth: int) -> Triangles | None:
    name = kind(op)
    fill = _FILLS.get(name, op.args.get("fill_value"))
    if isinstance(fill, (int, float)):
        return Triangles(fill, fill)
    source = operand(op) if op.args else None
    if not isinstance(source, Value) or source.shape[-2:] != op.output.shape[-2:]:
        return None
    before = read_triangles(graph, source, op, depth)
    if before is None:
        return None
    other = op.args.get("other")
    if name == "triu" and op.args["diagonal"] == 1:
        return Triangles(0, before.future)
    if name == "tril" and op.args["diagonal"] == 0:
        return Triangles(before.past, 0)
    if name == "logical_not" or (name == "bitwise_not" and source.dtype == "bool"):
        return Triangles(not before.past, not before.future)
    if name in _COMPARISONS and isinstance(other, (int, float)):
        return Triangles(*(_COMPARISONS[name](number, other) for number in before))
    if name == "masked_fill" and isinstance(op.args["value"], (int, float)):
        mask = op.args["mask"]
        where = read_triangles(graph, mask, op, depth) if mask.shape[-2:] == source.shape[-2:] else None
        if where is not None:
            return Triangles(
                *(op.args["value"] if hit else old for hit, old in zip(where, before, strict=True))
            )
    if name in RESHAPES or name == "expand":
        return before if op.output.dtype == source.dtype else None
    is_lossless = op.output.dtype in (source.dtype, "bool") or set(before) <= {0, 1}
    return before if is_plain_cast(op) and is_lossless else None
