"""Which values are computed alike, as the iterations of a loop compute theirs.

Two values are *alike* when the same ops lead to them, from pieces and operands that may differ. A value is
never like one of its ancestors, so alike values do not depend on one another: the steps of a recurrence and
the layers of a stack all differ, however similar their code.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from torchtidy.graph.families import CATS
from torchtidy.graph.ops import Graph, Op, UnknownNumber, Value
from torchtidy.graph.pieces import Piece, find_pieces
from torchtidy.graph.regions import is_view, kind
from torchtidy.graph.value_numbers import ValueNumbers, argument_key

# A Python number in these may differ from one iteration to the next, as in `x[t] * decay**t`.
ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_LAYER_DEPTH = 8  # ops in a row, from one layer of a stack to the next
_OVERWRITES = frozenset({"copy_", "fill_", "zero_"})


class Similarity:
    """One walk over a graph, shared by everything that looks for repeated work."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.pieces: dict[Value, Piece] = graph.shared(find_pieces)
        self.group: dict[Value, int] = {}  # the same for values that are computed alike
        self.depth: dict[Value, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._functional: dict[int, bool] = {}
        self._batchable: dict[Op, bool] = {}
        self._open_linears: dict[Hashable, tuple[int, int]] = {}
        self.first_equal = ValueNumbers(graph, self._may_repeat)
        for value in graph.inputs:
            self.group[value] = self._number(("input", _layout(value), value.requires_grad))
            self.depth[value] = 0
        for op in graph.ops:
            self._visit(op)

    def is_functional(self, value: Value) -> bool:
        """Whether the storage behaves as if each in-place op on it returned a new tensor."""
        if value.storage not in self._functional:
            self._functional[value.storage] = self._check_functional(value)
        return self._functional[value.storage]

    def can_batch(self, op: Op) -> bool:
        """Whether the op's outputs say all that it does."""
        if op not in self._batchable:
            self._batchable[op] = self._check_batchable(op)
        return self._batchable[op]

    def _may_repeat(self, op: Op) -> bool:
        return not (op.opaque or op.random) and (is_view(op) or all(map(self.is_functional, op.outputs)))

    def _check_batchable(self, op: Op) -> bool:
        values = (*op.inputs, *op.outputs)
        if op.opaque or not op.inputs or not op.outputs or "::" in op.name or "as_strided" in op.name:
            return False
        if any(value.is_number or not value.is_plain for value in values):
            return False
        return is_view(op) or all(map(self.is_functional, (*op.outputs, *op.writes)))

    def _check_functional(self, value: Value) -> bool:
        writers = self.graph.writers(value)
        if not writers:
            return True
        aliases = self.graph.aliases(value)
        current = aliases[0]
        if current.producer is None:
            return False
        for op in writers:
            in_place = op.name.endswith("_") and not op.name.endswith("__") and op.name not in _OVERWRITES
            if op.opaque or not in_place or op.writes != (current,) or len(op.outputs) != 1:
                return False
            current = op.output
        upcoming = iter(writers)
        write: Op | None = next(upcoming)
        for alias in aliases:
            if alias.producer is write:
                write = next(upcoming, None)
            if write is None:
                break
            if alias.escapes or any(reader.index > write.index for reader in alias.users):
                return False
        return True

    def _visit(self, op: Op) -> None:
        if op.phase != "forward":
            for value in op.outputs:
                self.group[value] = self._number(value)
                self.depth[value] = 0
            return
        inputs = op.inputs
        state = (op.name, op.overload, op.grad_enabled, op.autocast)
        varying = "other" if kind(op) in ARITHMETIC else None
        alike = tuple(self._argument_key(given, name == varying) for name, given in op.args.items())
        depth = 1 + max((self.depth[value] for value in inputs), default=0)
        for position, value in enumerate(op.outputs):
            self.depth[value] = depth
            key = (state, alike, position, _layout(value))
            if value in self.pieces:
                self.group[value] = self._number(self._piece_key(self.pieces[value], op))
            elif op.name == "linear" and key not in self._numbers:
                self.group[value] = self._linear_group(op, key)
            else:
                self.group[value] = self._number(key)

    def _argument_key(self, argument: Any, may_vary: bool) -> Hashable:
        if isinstance(argument, UnknownNumber):
            return argument.dtype
        is_real = type(argument) in (int, float)
        return type(argument).__name__ if may_vary and is_real else argument_key(argument, self.group.get)

    def _piece_key(self, piece: Piece, op: Op) -> Hashable:
        base = piece.base
        axes = tuple(
            (axis.length, axis.step, self.group[axis.start] if axis.is_dynamic else None)
            for axis in piece.axes
        )
        return ("piece", self.group[base] if base.producer else base, axes, op.grad_enabled)

    def _linear_group(self, op: Op, key: Hashable) -> int:
        """Linears with inputs of any history are alike, if those were all ready before the first one ran."""
        source = op.args["input"]
        others = argument_key([op.args["weight"], op.args["bias"]], self.group.get)
        signature = (_layout(source), others, op.grad_enabled, op.autocast)
        first, group = self._open_linears.get(signature, (-1, -1))
        if first >= 0 and (source.producer is None or source.producer.index < first):
            return group
        self._open_linears[signature] = (op.index, self._number(key))
        return self._number(key)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def first_work(value: Value) -> Op | None:
    """The first op that does something with a value, looking through views."""
    while value.users:
        user = value.users[0]
        view = next((output for output in user.outputs if output.storage == value.storage), None)
        if view is None or user.writes:
            return user
        value = view
    return None


def are_chained(values: Iterable[Value], similar: Similarity) -> bool:
    """Whether the ops that use these values lie ever deeper in the graph, as the steps of a recurrence do."""
    depths = _user_depths(values, similar)
    return len(set(depths)) > max(2, len(depths) // 2)


def are_in_layers(values: Iterable[Value], similar: Similarity) -> bool:
    """Whether the values go to different layers of a stack, as a decoder's keys of one memory do."""
    depths = _user_depths(values, similar)
    return bool(depths) and max(depths) - min(depths) >= _LAYER_DEPTH


def _user_depths(values: Iterable[Value], similar: Similarity) -> list[int]:
    """How deep in the graph each value is first used. A tensor grown by `cat` only collects them."""
    users = (first_work(value) for value in values)
    return [similar.depth[op.output] for op in users if op and op.outputs and op.name not in CATS]


def _layout(value: Value) -> Hashable:
    return (value.shape, value.dtype, value.device)
