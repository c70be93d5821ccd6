"""What a pass edits a graph with. Nothing changes until the whole match is accepted."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx.node import map_aggregate

from torchtidy.fx.base import Declined
from torchtidy.fx.bypass import require_no_bypass
from torchtidy.fx.calls import FUNCTION, LITERAL, operator_for, resolve, schema_of
from torchtidy.fx.gain import require_faster
from torchtidy.fx.lift import Lifted
from torchtidy.fx.liveness import Edits, Position
from torchtidy.fx.lower import as_function
from torchtidy.fx.metadata import NoMetadata, is_symbolic, leaves, size_of
from torchtidy.fx.substitution import Sharing, Substitution
from torchtidy.graph.layout import dense_strides, has_strides
from torchtidy.graph.ops import Op, Value
from torchtidy.measure.sandbox import sandbox
from torchtidy.measure.stand_ins import make_input


class Editor:
    """Collects the edits for one match. They are checked together when the pass returns."""

    by_hand = False  # true where the ops are to be printed for a person, and not run by `optimize`

    def __init__(self, lifted: Lifted, matched: Sequence[Op], *, exact: bool, allow_random: bool) -> None:
        self.graph = lifted.graph
        self.returned = lifted.returned  # what the caller gets, and may change
        self.exact = exact
        self.allow_random = allow_random
        self.edits = Edits(matched=set(matched))
        self.notes: list[str] = []
        self._lifted = lifted
        self._anchor, self._side = max(matched, key=lambda op: op.index), -1
        self._unchanged: list[tuple[Value, Op | None, Position]] = []
        self._must_measure = False

    def before(self, op: Op) -> None:
        """Emit just before this op, under its grad and autocast state."""
        self._anchor, self._side = op, -1

    def after(self, op: Op) -> None:
        self._anchor, self._side = op, 1

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Value:
        """Emit an ATen op, such as "cat" or "sum.dim_IntList". Raises `Declined` if it cannot run."""
        return self.call_many(name, *args, **kwargs)[0]

    def call_many(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Value, ...]:
        schema, bound = resolve(name, *map_aggregate((args, kwargs), size_of))
        return self._emit(schema.op(bound, ()))

    def repeat(self, op: Op, /, **changed: Any) -> tuple[Value, ...]:
        """Emit a copy of an op, with some arguments changed."""
        args = {**op.args, **map_aggregate(changed, size_of)}
        if op.name in (FUNCTION, LITERAL):
            return self._emit(Op(op.name, args, ()))
        return self._emit(schema_of(operator_for(op.name, op.overload)).op(args, ()))

    def function(self, function: Callable[..., Any], /, *args: Any) -> tuple[Value, ...]:
        """Emit a pure Python function that returns tensors. A run on fake tensors gives their sizes."""

        def emitted(*args: Any) -> tuple[Any, ...]:
            return tuple(leaves(function(*args)))

        emitted.original = function  # type: ignore[attr-defined]
        named = getattr(function, "func", function)  # so that the graph's code says what runs
        emitted.__name__ = emitted.__qualname__ = getattr(named, "__name__", "emitted").strip("<>")
        return self._emit(Op(FUNCTION, {"function": emitted, "args": list(args)}, ()))

    def as_function(self, ops: Iterable[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> Any:
        """These ops as a Python function of `inputs` that returns a tuple."""
        try:
            return as_function(ops, inputs, outputs).forward
        except LookupError:
            raise Declined("the body needs a size or a tensor that it is not given") from None

    def constant(self, ops: Sequence[Op], values: Sequence[Value]) -> tuple[Value, ...]:
        """Run these ops now, once, and give what they made of `values`.

        They may read other tensors only for their sizes, as `ones_like` does.
        """
        ops = sorted(ops, key=self.edits.position)
        made = {value for op in ops for value in op.outputs}
        read = list(dict.fromkeys(value for op in ops for value in op.inputs if value not in made))
        sizes = leaves([[op.args for op in ops], [value.shape for value in read]])
        if any(map(is_symbolic, sizes)):
            raise Declined("the constant depends on a dynamic size")
        if any(op.random for op in ops) or any(value.is_number for value in read):
            raise Declined("the value is not a constant")
        mode = self.edits.modes.get(ops[-1]) or self._lifted.modes[ops[-1]]
        with sandbox("cpu"), mode._replace(grad=False).entered():
            tensors = as_function(ops, read, values)(
                *(make_input(value, self._lifted.metadata.hint) for value in read)
            )
        built = tuple(self._lifted.metadata.value_of(tensor) for tensor in tensors)
        self.edits.constants.update(zip(built, tensors, strict=True))
        return built

    def replace(self, old: Value, new: Value) -> None:
        """Have everything that reads `old` read `new`, or a copy where sharing its memory would show."""
        if old is not new:
            self.edits.replaced[old] = self._current(new)

    def erase(self, op: Op) -> None:
        """Remove an op that has an effect. Pure ops go by themselves once nothing reads them."""
        self.edits.erased.add(op)

    def require_unchanged(self, value: Value, since_op: Op | None, until_op: Op | None = None) -> None:
        """Decline if the value may be written between `since_op` and `until_op`, by default where we emit."""
        until = (until_op.index, -1, 0) if until_op else self._position()
        self._unchanged.append((value, since_op, until))

    def inexact(self) -> None:
        """Say that this rewrite gives close results rather than the same bits."""
        if self.exact:
            raise Declined("the result would be close but not bit for bit the same, and exact=True")

    def may_differ(self, reason: str, remedy: str = "") -> None:
        """Say that the results may not even be close. A pass declines, and advice gets the weakest label."""
        raise Declined(f"{reason}{remedy}")

    def note(self, text: str) -> None:
        self.notes.append(text)

    def require_faster(self) -> None:
        """Time the match before and after, and decline unless it gains."""
        self._must_measure = True

    def finish(self, earlier: Sharing) -> Sharing:
        """Check the edits as a whole, adding copies where they are needed. For the engine, not for passes."""
        edits = self.edits
        if not (edits.replaced or edits.erased):
            raise Declined("there is nothing to change")
        self._check_order()
        self._check_unchanged()
        for old, new in edits.replaced.items():
            edits.replaced[old] = self._like(old, new)
        substitution = Substitution(self._lifted, edits, earlier, self.exact)
        for old, new in list(edits.replaced.items()):
            if not substitution.check(old, new):
                edits.replaced[old] = self._copy(old, new, substitution)
        self._check_erased()
        require_no_bypass(self._lifted, edits)
        if self._must_measure:
            self.note(require_faster(self._lifted, edits, self._lifted.modes[self._anchor]))
        return substitution.sharing

    def _position(self) -> Position:
        return self._anchor.index, self._side, len(self.edits.emitted)

    def _current(self, leaf: Any) -> Any:
        """What this match has already put in a value's place, where that can be read instead."""
        new = self.edits.replaced.get(leaf) if isinstance(leaf, Value) else None
        if new is None or self.edits.position(new.producer) > self._position():
            return leaf
        writers = (*self.graph.writers(leaf, leaf.producer), *self.graph.writers(new, leaf.producer))
        is_same = self.edits.erased.issuperset(writers) and new.requires_grad == leaf.requires_grad
        return new if is_same else leaf

    def _emit(self, op: Op) -> tuple[Value, ...]:
        if not all(value.is_plain for value in op.inputs):
            raise Declined("a tensor is sparse, nested, a subclass or of unknown size")
        if self.edits.replaced and not op.writes:
            op.args = map_aggregate(op.args, self._current)
        mode = self._lifted.modes[self._anchor]
        try:
            self._lifted.metadata.complete(op, mode)
        except NoMetadata as error:
            raise Declined(str(error)) from None
        self.edits.emitted[op], self.edits.modes[op] = self._position(), mode
        return op.outputs

    def _check_order(self) -> None:
        for op in self.edits.needed():
            if any(self.edits.position(value.producer) > self.edits.position(op) for value in op.inputs):
                raise Declined(f"an input of the new {op.name} is not computed in time")

    def _check_unchanged(self) -> None:
        for value, since, until in self._unchanged:
            for writer in self.graph.writers(value, since):
                if (writer.index, 0, 0) >= until:
                    break
                if writer not in self.edits.erased:
                    name = writer.name.removeprefix("python::")
                    verb = "may be changed" if writer.opaque else "is changed in place"
                    raise Declined(f"a tensor {verb} by {name} in between")

    def _check_erased(self) -> None:
        dead = self.edits.dead()
        needed = {value for op in self.edits.needed() for value in op.inputs}
        for op in self.edits.erased:
            for value in op.outputs:
                is_read = value.escapes or any(user not in dead for user in value.users)
                if value in needed or (is_read and not op.writes and value not in self.edits.replaced):
                    raise Declined(f"the result of {op.name} is still needed")

    def _beside(self, old: Value, new: Value) -> None:
        """Go to the first place where `new` exists, but no earlier than where `old` was computed."""
        assert old.producer is not None
        index, side, _ = max(self.edits.position(new.producer), (old.producer.index, -1, 0))
        self._anchor, self._side = self.graph.ops[index], side or 1

    def _like(self, old: Value, new: Value) -> Value:
        if old.producer is None:
            raise Declined("an input of the graph cannot be replaced")
        for trait in ("shape", "dtype", "device"):
            if getattr(old, trait) != getattr(new, trait):
                raise Declined(f"the {trait} would be {getattr(new, trait)}, not {getattr(old, trait)}")
        # A buffer counts as requiring a gradient from the start if one is written into it later.
        is_buffer = not any(value.requires_grad for value in old.producer.inputs)
        is_buffer = is_buffer and bool(self.graph.writers(old, old.producer))
        if old.requires_grad and not (new.requires_grad or is_buffer):
            raise Declined("a result would no longer require a gradient")
        if new.requires_grad and not old.requires_grad:
            self._beside(old, new)
            return self.call("detach", new)
        return new

    def _copy(self, old: Value, new: Value, substitution: Substitution) -> Value:
        """`new` in memory of its own, laid out as `old` was."""
        self._beside(old, new)
        order = sorted(range(old.ndim), key=lambda dim: -self.graph.hint(old.stride[dim]))
        if has_strides(old, dense_strides(old, range(old.ndim))):
            return self.call("clone", new, memory_format="contiguous_format")
        if has_strides(old, dense_strides(old, order)):
            copy = self.call("clone", self.call("permute", new, order), memory_format="contiguous_format")
            return self.call("permute", copy, [order.index(dim) for dim in range(old.ndim)])
        copy = self.call("clone", new, memory_format="contiguous_format")
        if substitution.layout_serves(old, copy):
            return copy
        raise Declined("a result has gaps or overlaps in memory, which a copy would not keep")
