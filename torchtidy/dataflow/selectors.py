"""Matrices that are nearly all zeros, built only to be multiplied: diagonals and one-hots."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchtidy.dataflow.graph import Graph, Op, Size, Value
from torchtidy.dataflow.regions import (
    MATMULS,
    TRANSPOSES,
    in_order,
    is_plain_cast,
    kind,
    operand,
    permutation,
    sole_reader,
)


@dataclass(eq=False)
class Diagonal:
    """A diagonal matrix, and the products that it is a factor of."""

    building: list[Op]
    entries: Value | None  # none for the identity
    matrix: Value

    @property
    def ops(self) -> list[Op]:
        return in_order([*self.building, *self.matrix.users])


@dataclass(eq=False)
class Selection:
    """A use of a one-hot tensor. Its last op gives the result.

    "rows" is `hot @ table`, "columns" is `linear(hot, table)`, "totals" is `hot.T @ table`, and "entries" is
    `(hot * table).sum(-1)`, or the sum of them all.
    """

    form: Literal["rows", "columns", "totals", "entries"]
    table: Value
    ops: list[Op]


@dataclass(eq=False)
class OneHot:
    building: list[Op]
    index: Value  # of the one-hot's shape without its last dim, or with a 1 there
    # What an index outside 0..classes-1 does: it is an error, it counts from the end, or its row is zero.
    outside: Literal["raises", "wraps", "misses"]
    matrix: Value
    is_negated: bool
    uses: list[Selection]

    @property
    def classes(self) -> Size:
        return self.matrix.shape[-1]

    @property
    def ops(self) -> list[Op]:
        return in_order([*self.building, *(op for use in self.uses for op in use.ops)])


def find_diagonals(graph: Graph) -> Iterator[Diagonal]:
    for op in graph.named("diag", "diagflat", "diag_embed", "eye"):
        diagonal = _read_diagonal(op) if op.phase == "forward" and not op.opaque else None
        if diagonal is None or not diagonal.matrix.users or _is_seen(graph, diagonal.building):
            continue
        if all(_scales(product, diagonal.matrix) for product in diagonal.matrix.users):
            yield diagonal


def _read_diagonal(op: Op) -> Diagonal | None:
    if op.name == "eye":
        if not _is_identity(op):
            return None
        building, entries = _with_casts([op]), None
        scaling = sole_reader(building[-1].output)
        if scaling is not None and scaling.name == "mul" and len(scaling.inputs) == 2:
            size = op.output.shape[0]
            entries = next((v for v in scaling.inputs if v.shape in ((size,), (1, size), (size, 1))), None)
            if entries is None or size == 1:
                return None
            building.append(scaling)
        return Diagonal(building, entries, building[-1].output)
    entries = operand(op)
    if op.args.get("diagonal", op.args.get("offset")) != 0 or op.output.ndim != entries.ndim + 1:
        return None
    if op.name == "diag_embed" and {op.args[dim] % op.output.ndim for dim in ("dim1", "dim2")} != {
        op.output.ndim - 2,
        op.output.ndim - 1,
    }:
        return None
    return Diagonal([op], entries, op.output)


def _is_identity(op: Op) -> bool:
    return op.name == "eye" and op.output.shape[0] == op.output.shape[1] and not op.output.requires_grad


def _scales(product: Op, matrix: Value) -> bool:
    others = [value for value in product.inputs if value is not matrix]
    if product.name not in MATMULS or len(others) != 1 or not others[0].is_plain:
        return False
    return others[0].ndim > 1 or matrix.ndim == 2


def _with_casts(ops: list[Op]) -> list[Op]:
    """The ops, and the casts that follow them, which keep a 0 and a 1 what they are."""
    while (op := sole_reader(ops[-1].output)) and is_plain_cast(op) and operand(op) is ops[-1].output:
        ops = [*ops, op]
    return ops


def _is_seen(graph: Graph, building: list[Op]) -> bool:
    values = [op.output for op in building]
    return any(value.escapes or not set(building).issuperset(graph.writers(value)) for value in values)


def find_one_hots(graph: Graph) -> Iterator[OneHot]:
    for op in graph.named("one_hot", "scatter", "scatter_", "index", "index_select", "eq"):
        hot = _read_one_hot(op) if op.phase == "forward" and not op.opaque else None
        if hot is None:
            continue
        hot.building = _with_casts(hot.building)
        negation = sole_reader(hot.building[-1].output)
        if negation is not None and negation.name == "neg" and "uint" not in negation.output.dtype:
            hot.building, hot.is_negated = [*hot.building, negation], True
        hot.matrix = hot.building[-1].output
        uses = [_read_use(reader, hot.matrix) for reader in hot.matrix.users]
        hot.uses = [use for use in uses if use is not None and use.table.is_plain]
        if uses and len(hot.uses) == len(uses) and not _is_seen(graph, hot.building):
            yield hot


def _read_one_hot(op: Op) -> OneHot | None:
    def found(index: Value, outside: Literal["raises", "wraps", "misses"], *before: Op) -> OneHot | None:
        if index.dtype not in ("int64", "int32") or not index.ndim or index.device != op.output.device:
            return None
        return OneHot([*before, op], index, outside, op.output, False, [])

    if op.name == "one_hot":
        return found(operand(op), "raises")
    if len(op.inputs) != 2:
        return None
    first, second = op.inputs
    if op.name == "eq":
        classes, index = (first, second) if first.ndim == 1 else (second, first)
        counting = classes.producer
        if counting is None or counting.name != "arange" or classes.dtype != "int64" or classes.users != [op]:
            return None
        counts_from_zero = counting.args.get("start", 0) == 0 and counting.args.get("step", 1) == 1
        is_column = index.ndim > 1 and index.shape[-1] == 1
        return found(index, "misses", counting) if counts_from_zero and is_column else None
    base = first.producer
    if base is None or sole_reader(first) is not op:
        return None
    if kind(op) == "scatter":
        is_zeros = base.name in ("zeros", "zeros_like", "new_zeros") and not first.requires_grad
        puts_ones = op.args.get("value") == 1 and "reduce" not in op.args
        is_column = first.ndim > 1 and second.shape == (*first.shape[:-1], 1)
        if is_zeros and puts_ones and is_column and op.args["dim"] in (-1, first.ndim - 1):
            return found(second, "raises", base)
    elif _is_identity(base) and op.args.get("dim", 0) == 0 and op.args.get("indices", [second]) == [second]:
        return found(second, "wraps" if op.name == "index" else "raises", base)
    return None


def _read_use(op: Op, hot: Value) -> Selection | None:
    if op.name in TRANSPOSES and permutation(op) == [1, 0]:
        product = sole_reader(op.output)
        if product is not None and product.name in MATMULS and operand(product) is op.output:
            table = operand(product, 1)
            return Selection("totals", table, [op, product]) if table.ndim == 2 else None
    if op.inputs.count(hot) != 1 or len(op.inputs) < 2:
        return None
    if op.name in (*MATMULS, "linear") and op.inputs[0] is hot and op.inputs[1].ndim == 2:
        return Selection("columns" if op.name == "linear" else "rows", op.inputs[1], [op])
    if op.name == "mul" and (total := sole_reader(op.output)) is not None and total.name == "sum":
        table = next(value for value in op.inputs if value is not hot)
        dims = total.args.get("dim")
        over_classes = not dims or hot.ndim - 1 in [dim % hot.ndim for dim in dims]
        if table.shape == hot.shape and over_classes:
            return Selection("entries", table, [op, total])
    return None
