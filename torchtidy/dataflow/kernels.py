"""Everything written in small ops that one native op does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.dataflow.attention import find_attention
from torchtidy.dataflow.formulas import Kernel, find_formulas
from torchtidy.dataflow.graph import Graph, Op, UnknownNumber
from torchtidy.dataflow.regions import (
    HALF_PRECISION,
    RESHAPES,
    TRANSPOSES,
    is_number,
    is_sealed,
    kind,
    sole_reader,
)

_REARRANGING = RESHAPES | TRANSPOSES | {"contiguous", "clone", "slice"}
_GUARD_LIMIT = 1e-5  # what is added to probabilities, or clamps them, only to keep the log finite


@dataclass(eq=False, kw_only=True)
class LogSoftmax(Kernel):
    softmax: Op
    rearranging: list[Op]  # between the softmax and the log


def find_kernels(graph: Graph) -> list[Kernel]:
    kernels: list[Kernel] = [*find_attention(graph), *_find_log_softmax(graph), *find_formulas(graph)]
    for kernel in kernels:
        kernel.differs = kernel.differs or _precision_difference(kernel)
    return sorted(kernels, key=lambda kernel: kernel.anchor.index)


def _precision_difference(kernel: Kernel) -> str:
    tensors = (value for op in kernel.ops for value in (*op.inputs, *op.outputs))
    dtypes = {value.dtype for value in tensors if value.is_floating and value.ndim}
    if isinstance(kernel, LogSoftmax):
        dtypes = {value.dtype for op in kernel.ops for value in op.outputs}
    if dtypes & HALF_PRECISION:
        return f"it rounds to {min(dtypes & HALF_PRECISION)} after each small op, and the native op only once"
    return "it mixes float32 and float64, and the native op works in one" if len(dtypes) > 1 else ""


def _find_log_softmax(graph: Graph) -> Iterator[LogSoftmax]:
    for softmax in graph.named("softmax", "_softmax", "special_softmax"):
        if softmax.phase == "backward":
            continue
        rearranging, guards = [], []
        op = sole_reader(softmax.output)
        while op is not None and op.name in _REARRANGING and op.output.dtype == softmax.output.dtype:
            rearranging.append(op)
            op = sole_reader(op.output)
        if op is not None and _is_guard(op):
            guards.append(op)
            op = sole_reader(op.output)
        if op is None or kind(op) != "log":
            continue
        ops = [softmax, *rearranging, *guards, op]
        unknown = [
            number for op in guards for number in op.args.values() if isinstance(number, UnknownNumber)
        ]
        if is_sealed(graph, ops, op.output):
            yield LogSoftmax(
                ops=ops,
                anchor=op,
                result=op.output,
                assumed=dict.fromkeys(unknown, 1e-9),
                differs="it keeps the log finite with an epsilon, and the native op needs none"
                if guards
                else "",
                softmax=softmax,
                rearranging=rearranging,
            )


def _is_guard(op: Op) -> bool:
    if kind(op) == "add":
        amount = op.args["other"]
    elif kind(op) in ("clamp", "clamp_min", "clip") and op.args.get("max") in (None, 1):
        amount = op.args["min"]
    else:
        return False
    return isinstance(amount, UnknownNumber) or (is_number(amount) and 0 < amount <= _GUARD_LIMIT)
