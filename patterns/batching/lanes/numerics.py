"""What batching does to the numbers. An edit by hand may accept more of that than a pass does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torchtidy.graph.families import CASTS, JOINS, MATMULS, RESHAPES
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import HALF_PRECISION, is_view, kind

from ..columns import Indexed, Joined, Numbers, Shared
from .search import Lanes

UNDER_AUTOCAST = "under autocast, batched kernels round differently, by more than float32 results may differ"
ELEMENTWISE_LOSSES = frozenset(
    {"binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}
    | {"huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss"}
)
_MOVES = {*JOINS, *CASTS, *RESHAPES, "clone", "contiguous", "embedding"}
# One correctly rounded step for each element, so the same bits in whatever shape they run.
_EXACT = _MOVES | {"abs", "add", "argmax", "mul", "neg", "relu", "sub", "where"}
_EXACT |= {"eq", "ge", "gt", "le", "lt", "ne"}
# Finite inputs give these a finite derivative, so a zero gradient stays zero on its way back.
_TAME = {
    *_EXACT,
    *MATMULS,
    *("addmm", "conv1d", "conv2d", "conv3d", "dot", "dropout", "layer_norm", "linear", "mean", "mv", "sum"),
    *("cos", "elu", "gelu", "leaky_relu", "sigmoid", "silu", "sin", "softplus", "tanh"),
}
_SHARE_OUT_TIES = ("median", "nanmedian")


def random_op(lanes: Lanes) -> Op | None:
    return next((op for op in lanes.body if op.random), None)


def is_exact(lanes: Lanes) -> bool:
    if any(value.requires_grad for op in lanes.body for value in op.outputs):
        return False
    if any(isinstance(column.form, Numbers) for column in lanes.columns):
        return False
    if any(group.update == "div_" for group in lanes.stores) or any(v.is_floating for v in _totals(lanes)):
        return False
    ops = (pack.ops[0] for pack in lanes.packs)
    return all(is_view(op) or (kind(op) in _EXACT and op.args.get("alpha", 1) == 1) for op in ops)


def find_doubt(lanes: Lanes) -> str | None:
    """Why the batched results might not even be close to those of the loop."""
    ops = [pack.ops[0] for pack in lanes.packs if not is_view(pack.ops[0])]
    if any(op.autocast and _has_half(op) and kind(op) not in _EXACT for op in ops):
        return UNDER_AUTOCAST
    if any(total.dtype in HALF_PRECISION for total in (*_totals(lanes), *_summed_gradients(lanes))):
        return "a sum in half precision depends too much on its order"
    if any(op.name in _SHARE_OUT_TIES and op.overload == "default" and op.output.requires_grad for op in ops):
        return "a median of a whole tensor shares its gradient among ties, and one along a dim does not"
    if not all_reach_the_loss(lanes.loose):
        wild = next((op for op in ops if op.output.requires_grad and kind(op) not in _TAME), None)
        if wild is not None:
            return f"the results are used one by one, and `{wild.name}` could spread NaN from an unused one"
    return None


def all_reach_the_loss(results: Iterable[Value]) -> bool:
    """Whether a recorded backward pass came through each result that takes a gradient."""
    return all(value.producer and value.producer.backward for value in results if value.requires_grad)


def _has_half(op: Op) -> bool:
    return any(value.dtype in HALF_PRECISION for value in (*op.inputs, *op.outputs))


def _totals(lanes: Lanes) -> Iterator[Value]:
    """The tensors that add up many lanes."""
    for column in lanes.columns:
        if isinstance(column.form, Joined) and column.form.joins[0].how == "sum":
            yield column.first
    for group in lanes.stores:
        if group.update in ("add_", "sub_") and group.target.may_repeat:
            yield group.target.pieces[0].base


def _summed_gradients(lanes: Lanes) -> Iterator[Value]:
    """The tensors whose gradient adds up many lanes."""
    operands = [child for column in lanes.columns if column.ops for child in column.children]
    for column in (*operands, *(group.source for group in lanes.stores)):
        form, value = column.form, column.first
        repeated = isinstance(form, Shared) or (isinstance(form, Indexed) and form.may_repeat)
        if repeated and len(column.items) > 1 and isinstance(value, Value) and value.requires_grad:
            yield value
