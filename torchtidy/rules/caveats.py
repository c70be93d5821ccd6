"""Checks that several rules make before they call their advice exact or close. See `Match.with_caveats`."""

import re
from collections.abc import Iterable

from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.purity import is_handed_to_numpy
from torchtidy.graph.regions import HALF_PRECISION
from torchtidy.model.run import Run

_HALF_PRECISION_KERNEL = re.compile(r"(?i)half|bfloat|[bf]p?f?16|h\d+gemm")
_DRAWS = (
    r"^aten::(?:native_dropout|_fused_dropout|bernoulli_?|normal_|uniform_|randn?(?:_like)?|multinomial)$"
)
_ROUNDS = "In half precision this rounds differently, by more than `assert_close` allows."


def may_be_written(graph: Graph, value: Value, after: Op | None, before: Op | None = None) -> bool:
    """Whether an op changes the tensor in between, or NumPy shares its memory and could do so unseen."""
    users = (user for alias in graph.aliases(value) for user in alias.users)
    return bool(graph.writers(value, after, before)) or any(map(_shares_with_numpy, users))


def _shares_with_numpy(op: Op) -> bool:
    is_from_array = op.name == "lift_fresh" and op.inputs[0].producer is None and op.output.ndim > 0
    return is_from_array or is_handed_to_numpy(op)


def rounding_of(values: Iterable[Value]) -> str | None:
    """For a fix that adds these tensors, or their gradients, in another order."""
    return _ROUNDS if any(value.dtype in HALF_PRECISION for value in values) else None


def rounding_in(run: Run) -> str | None:
    """For a fix that may change any kernel of the step."""
    if run.graph is not None:
        return rounding_of(value for op in run.graph.ops for value in op.outputs)
    return _ROUNDS if any(map(_HALF_PRECISION_KERNEL.search, run.trace.device.names)) else None


def of_compiling(run: Run) -> str | None:
    """For a fix that changes which ops are compiled together."""
    if run.trace.host.matching(_DRAWS).any():
        return "Compiled code draws other random numbers."
    return rounding_in(run)
