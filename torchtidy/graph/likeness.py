"""Which values are computed alike, and which are equal.

Two values are *alike* when the same ops lead to them, from pieces and operands that may differ. A value is
never like one of its ancestors, so alike values do not depend on one another: the steps of a recurrence and
the layers of a stack all differ, however similar their code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torchtidy.graph.ops import Graph, Op, UnknownNumber, Value
from torchtidy.graph.pieces import Piece, find_pieces
from torchtidy.graph.regions import is_view, kind

# A Python number in these may differ from one iteration to the next, as in `x[t] * decay**t`.
ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_LAYER_DEPTH = 8  # ops in a row, from one layer of a stack to the next
_OVERWRITES = frozenset({"copy_", "fill_", "zero_"})


class Likeness:
    """One walk over a graph, shared by everything that looks for repeated work."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.pieces: dict[Value, Piece] = graph.shared(find_pieces)
        self.likeness: dict[Value, int] = {}
        self.identity: dict[Value, int] = {}  # the same for values that are sure to be equal
        self.depth: dict[Value, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._functional: dict[int, bool] = {}
        self._batchable: dict[Op, bool] = {}
        self._open_linears: dict[Hashable, tuple[int, int]] = {}
        for value in graph.inputs:
            self.likeness[value] = self._number(("input", _layout(value), value.requires_grad))
            self.identity[value] = self._number(value)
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
                self.likeness[value] = self.identity[value] = self._number(value)
                self.depth[value] = 0
            return
        inputs = op.inputs
        state = (op.name, op.overload, op.grad_enabled, op.autocast)
        varying = "other" if kind(op) in ARITHMETIC else None
        alike: Any = tuple(
            type(argument) if name == varying and _is_real(argument) else _key(argument, self.likeness.get)
            for name, argument in op.args.items()
        )
        viewing = is_view(op)
        versions = () if viewing else tuple(self._last_write(value, op) for value in inputs)
        equal = self._number((state, versions, _key(list(op.args.values()), self.identity.get)))
        depth = 1 + max((self.depth[value] for value in inputs), default=0)
        repeatable = not (op.opaque or op.random) and (viewing or all(map(self.is_functional, op.outputs)))
        for position, value in enumerate(op.outputs):
            self.depth[value] = depth
            self.identity[value] = self._number((equal, position) if repeatable else value)
            key = (state, alike, position, _layout(value))
            if value in self.pieces:
                self.likeness[value] = self._number(self._piece_key(self.pieces[value], op))
            elif op.name == "linear" and key not in self._numbers:
                self.likeness[value] = self._linear_likeness(op, key)
            else:
                self.likeness[value] = self._number(key)

    def _piece_key(self, piece: Piece, op: Op) -> Hashable:
        base = piece.base
        axes = tuple(
            (axis.length, axis.step, self.likeness[axis.start] if axis.is_dynamic else None)
            for axis in piece.axes
        )
        return ("piece", self.likeness[base] if base.producer else base, axes, op.grad_enabled)

    def _linear_likeness(self, op: Op, key: Hashable) -> int:
        """Linears with inputs of any history are alike, if those were all ready before the first one ran."""
        source = op.args["input"]
        others = _key([op.args["weight"], op.args["bias"]], self.likeness.get)
        signature = (_layout(source), others, op.grad_enabled, op.autocast)
        first, likeness = self._open_linears.get(signature, (-1, -1))
        if first >= 0 and (source.producer is None or source.producer.index < first):
            return likeness
        self._open_linears[signature] = (op.index, self._number(key))
        return self._number(key)

    def _last_write(self, value: Value, op: Op) -> int:
        write = self.graph.last_writer(value, op)
        return -1 if write is None or self.is_functional(value) else write.index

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


def are_chained(values: Iterable[Value], like: Likeness) -> bool:
    """Whether the ops that use these values lie ever deeper in the graph, as the steps of a recurrence do."""
    depths = _user_depths(values, like)
    return len(set(depths)) > max(2, len(depths) // 2)


def are_in_layers(values: Iterable[Value], like: Likeness) -> bool:
    """Whether the values go to different layers of a stack, as a decoder's keys of one memory do."""
    depths = _user_depths(values, like)
    return bool(depths) and max(depths) - min(depths) >= _LAYER_DEPTH


def _user_depths(values: Iterable[Value], like: Likeness) -> list[int]:
    """How deep in the graph each value is first used. A tensor grown by `cat` only collects them."""
    users = (first_work(value) for value in values)
    return [like.depth[op.output] for op in users if op and op.outputs and op.name != "cat"]


def _is_real(argument: Any) -> bool:
    return type(argument) in (int, float)


def _layout(value: Value) -> Hashable:
    return (value.shape, value.dtype, value.device)


def _key(argument: Any, of_value: Callable[[Value], Hashable]) -> Hashable:
    if isinstance(argument, Value):
        return ("value", of_value(argument))
    if isinstance(argument, (list, tuple)):
        return tuple(_key(item, of_value) for item in argument)
    if isinstance(argument, UnknownNumber):
        return argument.dtype
    # By their text, since 1 == 1.0 == True and 0.0 == -0.0.
    return (
        repr(argument)
        if isinstance(argument, (int, float)) or not isinstance(argument, Hashable)
        else argument
    )
