"""Small steps that several passes emit, each left out where it has nothing to do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from torchtidy.graph.ops import Op, Size, Value
from torchtidy.graph.regions import HALF_PRECISION

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor


def cast(edit: Editor, value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else edit.call("to.dtype", value, dtype)


def reshape(edit: Editor, value: Value, shape: Sequence[Size]) -> Value:
    return value if value.shape == tuple(shape) else edit.call("reshape", value, list(shape))


def expand(edit: Editor, value: Value, shape: Sequence[Size]) -> Value:
    return value if value.shape == tuple(shape) else edit.call("expand", value, list(shape))


def permute(edit: Editor, value: Value, order: Sequence[int]) -> Value:
    source, earlier = unpermuted(edit, value)
    order = [earlier[dim] for dim in order]
    return source if order == sorted(order) else edit.call("permute", source, order)


def unpermuted(edit: Editor, value: Value) -> tuple[Value, list[int]]:
    """What the value is a permutation of, and which, if this rewrite made it so."""
    op = value.producer
    if op is not None and op.name == "permute" and op in edit.edits.emitted:
        return op.args["self"], op.args["dims"]
    return value, list(range(value.ndim))


def on_device(edit: Editor, value: Value, device: str) -> Value:
    return value if value.device == device else edit.call("to.device", value, device, value.dtype)


def private(edit: Editor, value: Value, *, since: Op, from_caller: bool = False) -> Value:
    """The value, or a copy of it if it may be changed after `since`.

    It is for a tensor that a new op reads later than the old ones did, or saves for backward. `from_caller`
    also guards against a change that the caller makes once the graph has run.
    """
    aliases = edit.graph.aliases(value)
    is_visible = any(
        alias.escapes or (alias.producer is None and not alias.is_parameter) for alias in aliases
    )
    if edit.graph.writers(value, since) or (from_caller and is_visible and not edit.by_hand):
        return edit.call("clone", value)
    return value


def require_close_sums(edit: Editor, values: Iterable[Value]) -> None:
    """For a rewrite that adds these tensors, or their gradients, in another order."""
    edit.inexact()
    if any(value.dtype in HALF_PRECISION for value in values):
        edit.may_differ("sums in half precision would round differently")
