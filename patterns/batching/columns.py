"""Repeated work, read across its iterations.

Each iteration is a *lane*. A *column* is one value of every lane, and its *form* says how to get them all as
one tensor with the lanes in its first dim. Forms refer to further columns, back to tensors that exist anyway.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from torchtidy.graph.names import may_vary
from torchtidy.graph.ops import Op, UnknownNumber, Value
from torchtidy.graph.pieces import Piece, whole
from torchtidy.graph.similarity import Similarity

from .joins import Accumulation, find_joins

# Lanes that read one another's values in ever new orders make ever new columns. This many per op is plenty.
_LANES_PER_OP = 8
_LAYERS = frozenset({"addmm", "einsum", "linear", "matmul", "mm"})


class Shared:
    """The same in every lane."""


class Numbers:
    """Python numbers that differ."""


class Stacked:
    """Tensors with nothing in common but their shape, such as the weights of sibling layers."""


@dataclass(eq=False)
class Indexed:
    """Pieces of one tensor, or of the lanes of another column."""

    pieces: list[Piece]
    source: LaneColumn
    rows: list[int] | None  # for each lane, its lane in the source; None where the source is shared
    indices: dict[int, LaneColumn]  # by dim, the indices that are read from tensors

    @cached_property
    def may_repeat(self) -> bool:
        return bool(self.indices) or len(set(self.pieces)) < len(self.pieces)

    @cached_property
    def varying_dims(self) -> list[int]:
        first = self.pieces[0].axes
        return [
            dim
            for dim, axis in enumerate(first)
            if axis.is_dynamic or any(piece.axes[dim] != axis for piece in self.pieces)
        ]


@dataclass(eq=False)
class Packed:
    """The same op in every lane."""

    ops: tuple[Op, ...]
    args: dict[str, Any]  # as in `Op.args`, with a column for each tensor and for numbers that differ

    @property
    def layer(self) -> tuple[LaneColumn, LaneColumn] | None:
        """For an op that applies a matrix as a linear layer does, its input and that matrix."""
        name, operands = self.ops[0].name, list(columns_in(self.args.values()))
        if name not in _LAYERS or (name == "einsum" and len(operands) != 2):
            return None
        source, weight = operands[1:3] if name == "addmm" else operands[:2]
        return (source, weight) if weight.first.ndim == 2 else None


@dataclass(eq=False)
class Joined:
    """A join in every lane: an inner loop. With one lane, it is the end of the outermost loop."""

    joins: list[Accumulation]
    parts: list[LaneColumn]  # for each group of terms: those of the first lane, then of the second, and so on


Form: TypeAlias = Shared | Numbers | Stacked | Indexed | Packed | Joined


@dataclass(eq=False)
class LaneColumn:
    items: tuple[Any, ...] = field(repr=False)
    form: Form = field(default_factory=Stacked)

    @property
    def first(self) -> Any:
        return self.items[0]

    @property
    def ops(self) -> Sequence[Op]:
        """The work that this column does, indexing aside."""
        if isinstance(self.form, Joined):
            return [op for join in self.form.joins for op in join.ops]
        return self.form.ops if isinstance(self.form, Packed) else ()

    @property
    def children(self) -> list[LaneColumn]:
        form = self.form
        if isinstance(form, Indexed):
            return [form.source, *form.indices.values()]
        if isinstance(form, Packed):
            return list(columns_in(form.args.values()))
        return form.parts if isinstance(form, Joined) else []


def columns_in(arguments: Iterable[Any]) -> Iterator[LaneColumn]:
    for argument in arguments:
        if isinstance(argument, LaneColumn):
            yield argument
        elif isinstance(argument, list):
            yield from columns_in(argument)


def in_dependency_order(roots: Iterable[LaneColumn]) -> list[LaneColumn]:
    """The roots and all that they refer to, each after its children."""
    order: list[LaneColumn] = []
    seen: set[LaneColumn] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        column, finished = pending.pop()
        if finished:
            order.append(column)
        elif column not in seen:
            seen.add(column)
            pending.append((column, True))
            pending.extend((child, False) for child in reversed(column.children))
    return order


class Columns:
    """Makes columns, each once."""

    def __init__(self, similar: Similarity) -> None:
        self.similar = similar
        self.joins = find_joins(similar)
        self._columns: dict[tuple[Any, ...], LaneColumn] = {}
        self._packs: dict[tuple[Op, ...], Packed] = {}
        self._unformed: list[LaneColumn] = []
        self._budget = _LANES_PER_OP * len(similar.group)

    def of(self, items: Iterable[Any]) -> LaneColumn:
        column = self._column(items)
        self._finish()
        return column

    def of_join(self, result: Value) -> LaneColumn:
        joined = LaneColumn((result,), self._joined([self.joins[result]]))
        self._finish()
        return joined

    def of_pieces(self, pieces: list[Piece]) -> Indexed:
        indexed = self._indexed(pieces)
        self._finish()
        return indexed

    def _finish(self) -> None:
        while self._unformed:
            column = self._unformed.pop()
            column.form = self._form(column.items)

    def _column(self, lanes: Iterable[Any]) -> LaneColumn:
        items = tuple(lanes)
        if not isinstance(items[0], Value):
            same = isinstance(items[0], UnknownNumber) or len(set(map(repr, items))) == 1
            return LaneColumn(items, Shared() if same else Numbers())
        if items not in self._columns:
            self._columns[items] = LaneColumn(items)
            self._unformed.append(self._columns[items])
        return self._columns[items]

    def _form(self, values: tuple[Value, ...]) -> Form:
        similar, first = self.similar, values[0]
        if all(similar.first_equal[value] == similar.first_equal[first] for value in values):
            return Shared()
        alike = all(similar.group[value] == similar.group[first] for value in values)
        if alike and first in similar.pieces:
            return self._indexed([similar.pieces[value] for value in values])
        if len(set(values)) < len(values):
            return self._indexed([whole(value) for value in values])
        ops = tuple(value.producer for value in values if value.producer is not None)
        self._budget -= len(values)
        if not alike or not ops or self._budget < 0 or not all(map(similar.can_batch, ops)):
            return Stacked()
        joins = [self.joins[value] for value in values if value in self.joins]
        if len(joins) == len(values) and all(_same_terms(join, joins[0]) for join in joins):
            return self._joined(joins)
        if ops not in self._packs:
            args = {name: self._argument([op.args[name] for op in ops], ops[0]) for name in ops[0].args}
            self._packs[ops] = Packed(ops, args)
        return self._packs[ops]

    def _argument(self, lanes: list[Any], op: Op) -> Any:
        first = lanes[0]
        if isinstance(first, list):
            return [self._argument(list(items), op) for items in zip(*lanes, strict=True)]
        if isinstance(first, Value) or (type(first) in (int, float) and len(set(map(repr, lanes))) > 1):
            return self._column(lanes)
        if isinstance(first, UnknownNumber) and may_vary(first, op, self.similar.graph):
            return LaneColumn(tuple(lanes), Numbers())
        return first

    def _indexed(self, pieces: list[Piece]) -> Indexed:
        positions: dict[Value, int] = {}
        rows = [positions.setdefault(piece.base, len(positions)) for piece in pieces]
        shared = len({self.similar.first_equal[base] for base in positions}) == 1
        indices = {
            dim: self._column(piece.axes[dim].start for piece in pieces)
            for dim, axis in enumerate(pieces[0].axes)
            if axis.is_dynamic
        }
        return Indexed(pieces, self._column(positions), None if shared else rows, indices)

    def _joined(self, joins: list[Accumulation]) -> Joined:
        parts = [self._column(join.terms[at] for join in joins for at in group) for group in joins[0].groups]
        return Joined(joins, parts)


def _same_terms(join: Accumulation, other: Accumulation) -> bool:
    return (join.groups, join.negated) == (other.groups, other.negated)
