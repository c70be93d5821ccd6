"""Gives ops back the Python numbers that were read from their source lines."""

from collections.abc import Iterable

from torchtidy.graph.ops import Op, UnknownNumber, Value
from torchtidy.graph.recording.notes import ARITHMETIC, Number, Operands

NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


def restore_numbers(ops: Iterable[tuple[Op, Operands]]) -> None:
    """Only where a line called as many ops of a kind as it spells out, so that each is accounted for."""
    groups: dict[tuple[int, str], tuple[list[Op], list[Number | None]]] = {}
    for op, operands in ops:
        if kind := ARITHMETIC.get(op.name.rstrip("_")):
            groups.setdefault((id(operands), kind), ([], operands.get(kind, [])))[0].append(op)
    for called, numbers in groups.values():
        if len(called) == len(numbers):
            for op, number in zip(called, numbers, strict=True):
                if number is not None:
                    _restore(op, number)


def _restore(op: Op, number: Number) -> None:
    dtype = NUMBER_DTYPES[type(number)]
    for name in ("other", "self"):
        if isinstance(argument := op.args.get(name), UnknownNumber):
            op.args[name] = number if argument.dtype == dtype else argument
            return
    # The wrapper took the addresses of a tensor that had just been freed, and was mistaken for it.
    other = op.args.get("other")
    if isinstance(other, Value) and (other.shape, other.dtype, other.device) == ((), dtype, "cpu"):
        op.args["other"] = number
