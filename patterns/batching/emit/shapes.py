"""Small steps that every part of batching takes. None emits an op that would change nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchtidy.fx.calls import LITERAL
from torchtidy.fx.editor import Editor
from torchtidy.fx.emitting import permute, reshape
from torchtidy.graph.ops import Op, Size, Value


@dataclass(frozen=True)
class Batch:
    """A tensor with the lanes in its first dim. An operand not wrapped so is the same in every lane."""

    value: Value

    @property
    def count(self) -> int:
        return int(self.value.shape[0])

    @property
    def shape(self) -> tuple[Size, ...]:
        """Of one lane."""
        return self.value.shape[1:]


def move_dim(edit: Editor, value: Value, source: int, destination: int) -> Value:
    order = [dim for dim in range(value.ndim) if dim != source]
    order.insert(destination, source)
    return permute(edit, value, order)


def stack(edit: Editor, values: Sequence[Value]) -> Value:
    """Through `cat` and a view, whose backward gives each weight a dense gradient to keep uncopied."""
    if edit.by_hand or not values[0].ndim or not values[0].is_parameter:
        return edit.call("stack", list(values))
    return reshape(edit, edit.call("cat", list(values)), (len(values), *values[0].shape))


def summed(edit: Editor, value: Value, dim: int) -> Value:
    """In the value's own dtype, which `sum` would widen for integers and under autocast."""
    is_kept = value.dtype in ("float32", "float64", "int64")
    return edit.call("sum.dim_IntList", value, [dim], dtype=None if is_kept else value.dtype)


def aligned(edit: Editor, batch: Batch, rank: int) -> Value:
    """With dims added after the lanes, so that it broadcasts against lanes of this rank."""
    return reshape(edit, batch.value, (batch.count, *[1] * (rank - len(batch.shape)), *batch.shape))


def in_every_lane(edit: Editor, operand: Batch | Value, count: int) -> Value:
    return (
        operand.value if isinstance(operand, Batch) else edit.call("expand", operand, [count, *operand.shape])
    )


def constant(edit: Editor, data: Any, dtype: str, device: str) -> Value:
    (literal,) = edit.repeat(Op(LITERAL, {"data": data, "dtype": dtype, "device": device}, ()))
    assert literal.producer is not None
    return edit.constant([literal.producer], [literal])[0]
