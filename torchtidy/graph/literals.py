"""Numbers that are written as 0-d tensors, as in `torch.tensor(2.0).sqrt()`."""

from __future__ import annotations

from torchtidy.graph.ops import UnknownNumber, Value
from torchtidy.graph.regions import is_plain_cast, operand

POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "reciprocal": -1}
_NUMBER_ARGUMENTS = {"full": "fill_value", "scalar_tensor": "s", "tensor": "data"}
_MAX_OPS = 6


def literal(value: Value) -> float | UnknownNumber | None:
    """The number that the graph makes this tensor from. A recording does not hold that of `torch.tensor`."""
    exponent = 1.0
    for _ in range(_MAX_OPS):
        op = value.producer
        if op is None or value.shape or value.requires_grad or not _is_only_read(value):
            return None
        if op.name == "lift_fresh":
            return UnknownNumber("float64")
        if op.name in _NUMBER_ARGUMENTS:
            number = op.args[_NUMBER_ARGUMENTS[op.name]]
            if not isinstance(number, (int, float)) or (exponent != 1 and number <= 0):
                return None
            is_kept = value.dtype in ("float32", "float64") or (
                value.dtype == "int64" and type(number) is int
            )
            return float(number**exponent) if is_kept else None
        keeps_number = op.name == "detach_" or (is_plain_cast(op) and value.dtype in ("float32", "float64"))
        if not (keeps_number or op.name in POWERS):
            return None
        exponent, value = exponent * POWERS.get(op.name, 1), operand(op)
    return None


def _is_only_read(value: Value) -> bool:
    """Whether nothing can change it, directly or through a view."""
    return not any(
        user.opaque
        or value in user.writes
        or any(out.storage == value.storage and out.shape for out in user.outputs)
        for user in value.users
        if user.name != "detach_" and user.phase != "backward"
    )
