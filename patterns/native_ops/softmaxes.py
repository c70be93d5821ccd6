"""Softmax and its logarithm, as one op or written with `exp` and `sum`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.graph.families import CASTS, JOINS, READS, RESHAPES, TRANSPOSES
from torchtidy.graph.ops import Graph, Op, UnknownNumber, Value
from torchtidy.graph.regions import (
    in_order,
    is_number,
    is_sealed,
    is_view,
    kind,
    operand,
    readers,
    sole_reader,
)

from .formulas import HandWritten

_REARRANGING = RESHAPES | TRANSPOSES | {"contiguous", "clone", "slice"}
# Their results are not finite where they take in an infinity.
_PASS_INFINITIES_ON = {
    *JOINS,
    *CASTS,
    *READS,
    *_REARRANGING,
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "neg",
    "abs",
}
_PASS_INFINITIES_ON |= {
    "sum",
    "mean",
    "gather",
    "index",
    "index_select",
    "masked_fill",
    "masked_select",
    "kl_div",
}
_PASS_INFINITIES_ON |= {"nll_loss", "nll_loss_nd", "max", "amax", "matmul", "linear"}
# To these, a log-probability that underflows is as good as -inf.
_DROP_INFINITIES = {"argmax", "exp", "softmax", "ones_like"}
_GUARD_LIMIT = 1e-5  # what is added to probabilities, or clamps them, only to keep the log finite


@dataclass(frozen=True)
class Softmax:
    ops: list[Op]
    source: Value
    dim: int  # from the end, so negative
    last: Op


@dataclass(eq=False, kw_only=True)
class LogSoftmax(HandWritten):
    softmax: Softmax
    rearranging: list[Op]  # between the softmax and the log
    can_underflow: bool = False  # it takes the log of a probability, which may have become 0


def find_softmaxes(graph: Graph) -> list[Softmax]:
    found = []
    for op in graph.named("softmax", "_softmax", "special_softmax", "div", "true_divide", "divide"):
        if op.phase == "backward" or op.opaque or not op.output.ndim:
            continue
        if kind(op) == "softmax":
            found.append(_unshifted([op], operand(op), op.args["dim"] % op.output.ndim - op.output.ndim))
        elif (total := _total_of_exp(op.args["other"])) and op.args.get("rounding_mode") is None:
            exp, *_ = ops = total[0]
            again = getattr(operand(op), "producer", None)  # `exp` may well be called twice
            if again is not None and again.name == "exp" and operand(again) is operand(exp):
                found.append(_unshifted([again, *ops, op], operand(exp), total[1]))
    return found


def find_log_softmaxes(graph: Graph) -> Iterator[LogSoftmax]:
    found = [*map(_logged, graph.shared(find_softmaxes)), *map(_less_total, graph.named("sub", "subtract"))]
    return (kernel for kernel in found if kernel and is_sealed(graph, kernel.ops, kernel.result))


def reader_that_hides_infinities(value: Value) -> Op | None:
    """An op that the value leads to, and whose finite result could depend on an element being -inf."""
    values, seen = [value], set()
    for each in values:  # which grows meanwhile
        for op in readers(each):
            name = kind(op)
            if op in seen or name in _DROP_INFINITIES or op.phase != "forward":
                continue
            if not (is_view(op) or name in _PASS_INFINITIES_ON) or (
                name == "div" and operand(op) is not each
            ):
                return op
            seen.add(op)
            values += [output for output in op.outputs if output.is_floating]
    return None


def _reduced_dim(value: object, *names: str) -> tuple[Op, int] | None:
    """The reduction that made the value, if it is over one dim and keeps it."""
    op = value.producer if isinstance(value, Value) else None
    if op is None or op.name not in names or value is not op.output or not op.args.get("keepdim"):
        return None
    dims = [op.args["dim"]] if isinstance(op.args["dim"], int) else op.args["dim"] or []
    ndim = op.output.ndim
    return (op, dims[0] % ndim - ndim) if len(dims) == 1 and ndim and op.output.is_floating else None


def _total_of_exp(value: object) -> tuple[list[Op], int] | None:
    total, dim = _reduced_dim(value, "sum") or (None, 0)
    exp = total and operand(total).producer
    return ([exp, total], dim) if total and exp and exp.name == "exp" and operand(exp).is_floating else None


def _unshifted(ops: list[Op], source: Value, dim: int) -> Softmax:
    """Take in the subtraction of the largest score, which a softmax does not notice."""
    shift = source.producer
    if shift is not None and shift.name == "sub" and shift.args["alpha"] == 1:
        taken, peak = [shift], shift.args["other"]
        if isinstance(peak, Value) and peak.producer is not None and peak.producer.name == "detach":
            taken, peak = [shift, peak.producer], operand(peak.producer)
        largest, along = _reduced_dim(peak, "amax", "max") or (None, 0)
        if largest and along == dim and operand(largest) is operand(shift):
            return Softmax(in_order([*taken, largest, *ops]), operand(shift), dim, ops[-1])
    return Softmax(in_order(ops), source, dim, ops[-1])


def _logged(softmax: Softmax) -> LogSoftmax | None:
    rearranging, guards = [], []
    op = sole_reader(softmax.last.output)
    while op is not None and op.name in _REARRANGING and op.output.dtype == softmax.last.output.dtype:
        rearranging.append(op)
        op = sole_reader(op.output)
    if op is not None and _is_guard(op):
        guards.append(op)
        op = sole_reader(op.output)
    if op is None or kind(op) != "log":
        return None
    unknown = [
        number for guard in guards for number in guard.args.values() if isinstance(number, UnknownNumber)
    ]
    return LogSoftmax(
        ops=[*softmax.ops, *rearranging, *guards, op],
        anchor=op,
        result=op.output,
        assumed=dict.fromkeys(unknown, 1e-9),
        differs="it keeps the log finite with an epsilon, and the native op needs none" if guards else "",
        softmax=softmax,
        rearranging=rearranging,
        can_underflow=not guards,
    )


def _is_guard(op: Op) -> bool:
    if kind(op) == "add":
        amount = op.args["other"]
    elif kind(op) in ("clamp", "clamp_min", "clip") and op.args.get("max") in (None, 1):
        amount = op.args["min"]
    else:
        return False
    return isinstance(amount, UnknownNumber) or (is_number(amount) and 0 < amount <= _GUARD_LIMIT)


def _less_total(op: Op) -> LogSoftmax | None:
    """`x - logsumexp(x)`, or the same with `exp`, `sum` and `log`."""
    other = op.args.get("other")
    if op.phase == "backward" or not isinstance(other, Value) or not other.producer or op.args["alpha"] != 1:
        return None
    if native := _reduced_dim(other, "logsumexp"):
        ops, dim = [native[0]], native[1]
    elif other.producer.name == "log" and (total := _total_of_exp(operand(other.producer))):
        ops, dim = [*total[0], other.producer], total[1]
    else:
        return None
    if operand(ops[0]) is not operand(op) or not operand(op).is_floating:
        return None
    softmax = _unshifted([*ops, op], operand(op), dim)
    return LogSoftmax(ops=softmax.ops, anchor=op, result=op.output, softmax=softmax, rearranging=[])
