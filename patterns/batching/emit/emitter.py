"""Turns columns into tensors."""

import ast
import warnings
from contextlib import suppress
from typing import Any

from torch.fx.node import map_aggregate

from torchtidy.fx.base import Declined
from torchtidy.fx.editor import Editor
from torchtidy.fx.emitting import cast, expand, on_device, reshape
from torchtidy.fx.metadata import is_symbolic, leaves
from torchtidy.graph.ops import Op, Size, UnknownNumber, Value
from torchtidy.graph.regions import maker_of
from torchtidy.source.statements import statement_of

from ..columns import (
    Indexed,
    Joined,
    LaneColumn,
    Numbers,
    Packed,
    Shared,
    in_dependency_order,
)
from ..joins import Accumulation
from . import (
    layer_rules,  # noqa: F401 (they register rules)
    loss_rules,  # noqa: F401 (they register rules)
)
from .indexing import IndexSpread, spread
from .rules import Arguments, functional_name, rule_for
from .runtime import Slot, Vmapped
from .shapes import Batch, constant, in_every_lane, move_dim, stack, summed


class Emitter:
    """Emits each column once, at the first place where it is asked for."""

    def __init__(self, edit: Editor) -> None:
        self.edit = edit
        self.batches: dict[LaneColumn, Batch] = {}
        self.vmapped: list[str] = []
        self._packs: dict[Packed, tuple[Value, ...]] = {}

    def prepare(self, roots: list[LaneColumn]) -> None:
        for column in in_dependency_order(roots):
            if column not in self.batches and not isinstance(column.form, (Shared, Numbers)):
                self.batches[column] = Batch(self._emit(column))

    def operand(self, column: LaneColumn, like: Value) -> Any:
        """A prepared column, as a `Batch` or as what all lanes share. Numbers get a dtype to suit `like`."""
        if isinstance(column.form, Shared):
            return column.first
        if isinstance(column.form, Numbers):
            whole = _is_whole(column.first) and not like.is_floating
            dtype = "int64" if whole else "float64" if like.dtype in ("float64", "complex128") else "float32"
            return Batch(constant(self.edit, list(column.items), dtype, like.device))
        return self.batches[column]

    def spread(self, form: Indexed, source: Value) -> IndexSpread:
        count = len(form.pieces)
        indices = {
            dim: in_every_lane(self.edit, self.operand(column, source), count)
            for dim, column in form.indices.items()
        }
        return spread(self.edit, source, form, indices)

    def join(self, form: Joined, lanes: tuple[int, ...]) -> Value:
        """`lanes` is the number of lanes, or empty for the join at the end of the outermost loop."""
        join = form.joins[0]
        result = join.ops[-1].output
        parts = [
            self._part(column, len(group), lanes, result)
            for column, group in zip(form.parts, join.groups, strict=True)
        ]
        if join.how == "sum":
            return self._sum(join, parts, lanes)
        return self._concatenate(join, parts, lanes)

    def _emit(self, column: LaneColumn) -> Value:
        form, count = column.form, len(column.items)
        if isinstance(form, Indexed):
            source = self.operand(form.source, column.first)
            value = self.spread(form, source if form.rows is None else source.value).gather(self.edit, count)
        elif isinstance(form, Joined):
            value = self.join(form, (count,))
            if maker_of(value) not in self.edit.edits.emitted:
                # The join was a copy, which backward can still read when its source has changed.
                value = self.edit.call("clone", value)
        elif isinstance(form, Packed):
            if form not in self._packs:
                self._packs[form] = self._pack(form)
            value = self._packs[form][form.ops[0].outputs.index(column.first)]
        else:
            value = stack(self.edit, column.items)
        lane = column.first
        if (value.shape, value.dtype, value.device) != ((count, *lane.shape), lane.dtype, lane.device):
            raise Declined(f"`{lane.producer.name}` gives another shape or dtype when it is batched")
        return value

    def _pack(self, pack: Packed) -> tuple[Value, ...]:
        op = pack.ops[0]
        args = map_aggregate(
            pack.args, lambda leaf: self.operand(leaf, op.output) if isinstance(leaf, LaneColumn) else leaf
        )
        if not any(isinstance(leaf, Batch) for leaf in leaves(args)):
            # Equal operands give different results where the op is random, or they were changed in between.
            name = next(iter(args))
            if not isinstance(args[name], Value):
                raise Declined(f"`{op.name}` reads a tensor that changes between iterations")
            args = {**args, name: Batch(in_every_lane(self.edit, args[name], len(pack.ops)))}
        rule = rule_for(op)
        result = rule(self.edit, op, args) if rule else None
        if result is None:
            return self._vmap(op, args)
        return result if isinstance(result, tuple) else (result,)

    def _vmap(self, op: Op, args: Arguments) -> tuple[Value, ...]:
        operands: list[Any] = []

        def slot(leaf: Any) -> Any:
            if not (isinstance(leaf, (Batch, Value)) or is_symbolic(leaf)):
                return leaf
            operands.append(leaf)
            return Slot(len(operands) - 1)

        template = map_aggregate(args, slot)
        in_dims = tuple(0 if isinstance(operand, Batch) else None for operand in operands)
        function = Vmapped(functional_name(op), op.overload, template, in_dims)
        self.vmapped.append(op.name)
        tensors = [operand.value if isinstance(operand, Batch) else operand for operand in operands]
        with warnings.catch_warnings(record=True) as caught, suppress(Declined):
            warnings.simplefilter("always")
            results = self.edit.function(function, *tensors)
            # Without a rule of its own, vmap loops too, and warns on every call.
            if not any("batching rule" in str(warning.message) for warning in caught):
                return results
        raise Declined(f"`{op.name}` cannot be batched, directly or by vmap")

    def _part(self, column: LaneColumn, terms: int, lanes: tuple[int, ...], result: Value) -> Any:
        """A group of terms with dims for the lanes and, if there are several, for the terms."""
        operand = self.operand(column, result)
        leading = (*lanes, terms) if terms > 1 else lanes
        if isinstance(operand, Batch):
            return reshape(self.edit, operand.value, (*leading, *operand.shape))
        if isinstance(operand, Value):
            return expand(self.edit, operand, (*leading, *operand.shape))
        if isinstance(operand, UnknownNumber) and terms > 1:
            raise Declined("each iteration adds a number that was not recorded")
        return operand if isinstance(operand, UnknownNumber) else operand * terms

    def _concatenate(self, join: Accumulation, parts: list[Value], lanes: tuple[int, ...]) -> Value:
        edit, dim = self.edit, len(lanes) + join.dim
        blocks = []
        for part, group in zip(parts, join.groups, strict=True):
            if len(group) > 1:
                part = move_dim(edit, part, len(lanes), dim)
                blocks.append(part if join.how == "stack" else edit.call("flatten", part, dim, dim + 1))
            else:
                blocks.append(edit.call("unsqueeze", part, dim) if join.how == "stack" else part)
        return blocks[0] if len(blocks) == 1 else edit.call("cat", blocks, dim)

    def _sum(self, join: Accumulation, parts: list[Any], lanes: tuple[int, ...]) -> Value:
        edit, result = self.edit, join.ops[-1].output
        total: Value | None = None
        offset, unknown = 0, list[tuple[UnknownNumber, bool]]()
        for part, group in zip(parts, join.groups, strict=True):
            negated = join.negated[group[0]]
            if isinstance(part, UnknownNumber):
                unknown += [] if _starts_a_builtin_sum(result) else [(part, negated)]
                continue
            if not isinstance(part, Value):
                offset += -part if negated else part
                continue
            part = cast(edit, on_device(edit, part, result.device), result.dtype)
            if len(group) > 1:
                part = summed(edit, part, len(lanes))
            if lanes:
                own: tuple[Size, ...] = part.shape[1:]
                part = reshape(edit, part, (*lanes, *[1] * (result.ndim - len(own)), *own))
            if total is None:
                total = edit.call("neg", part) if negated else part
            else:
                total = edit.call("sub.Tensor" if negated else "add.Tensor", total, part)
        assert total is not None
        for number, negated in unknown:
            total = edit.call("sub.Tensor" if negated else "add.Tensor", total, number)
        return edit.call("add.Tensor", total, offset) if offset else total


def _is_whole(number: Any) -> bool:
    return number.dtype == "int64" if isinstance(number, UnknownNumber) else isinstance(number, int)


def _starts_a_builtin_sum(total: Value) -> bool:
    """Whether the additions are those of `sum(terms)`, which starts from 0."""
    statement = statement_of(total.producer.site) if total.producer else None
    calls = statement.calls("sum") if statement else []
    return any(isinstance(call.func, ast.Name) and len(call.args) + len(call.keywords) == 1 for call in calls)
