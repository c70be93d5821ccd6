"""Declines batching that would make a second `backward` call run into freed saved tensors."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from torchtidy.fx.base import Declined
from torchtidy.fx.editor import Editor
from torchtidy.graph.families import MATMULS
from torchtidy.graph.ops import Op, Value

from ...reuse.repeats import OutputsReached
from ..lanes.numerics import all_reach_the_loss

UNUSED_RESULT = "a result that goes unused would give its weights zero gradients in place of None"
# These always save a tensor, so a second backward through one of them needs `retain_graph` in any case.
_FREED_BY_BACKWARD = {
    *MATMULS,
    *("addmm", "batch_norm", "conv1d", "conv2d", "conv3d", "embedding", "layer_norm", "linear"),
    *("cos", "exp", "gelu", "log_softmax", "mul", "relu", "sigmoid", "silu", "sin", "softmax", "tanh"),
}


def require_one_backward(edit: Editor, groups: Iterable[Sequence[Op]]) -> None:
    """Decline if making one op of each group would tie together outputs that can go backward one by one."""
    tracked = [group for group in groups if any(value.requires_grad for op in group for value in op.outputs)]
    if not tracked:
        return
    reached = edit.graph.shared(OutputsReached(frozenset(edit.returned)))

    def outputs_of(values: Iterable[Value]) -> int:
        return reduce(or_, (reached.get(value, 0) for value in values if value.requires_grad), 0)

    mixed = [op for group in tracked if len({outputs_of(op.outputs) for op in group}) > 1 for op in group]
    tied = outputs_of(value for op in mixed for value in (*op.inputs, *op.outputs) if value.producer)
    if tied.bit_count() > 1 and not any(
        op.name in _FREED_BY_BACKWARD and not tied & ~outputs_of(op.outputs) for op in edit.graph.ops
    ):
        raise Declined("the results are returned apart, and each may get its own backward")


def require_all_used(edit: Editor, results: Iterable[Value]) -> None:
    """For stacked weights without `join_watched`: only a recording shows that each lane has a gradient."""
    if not all_reach_the_loss(results):
        edit.may_differ(UNUSED_RESULT)
