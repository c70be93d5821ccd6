"""Everything written in small ops that one native op does."""

from __future__ import annotations

from torchtidy.graph.ops import Graph
from torchtidy.graph.regions import HALF_PRECISION, data_inputs

from .attention import find_attention
from .formulas import HandWritten, find_formulas
from .softmaxes import LogSoftmax, find_log_softmaxes


def find_kernels(graph: Graph) -> list[HandWritten]:
    kernels: list[HandWritten] = [*find_attention(graph), *find_log_softmaxes(graph), *find_formulas(graph)]
    for kernel in kernels:
        kernel.differs = kernel.differs or _precision_difference(kernel)
    return sorted(kernels, key=lambda kernel: kernel.anchor.index)


def _precision_difference(kernel: HandWritten) -> str:
    tensors = (value for op in kernel.ops for value in (*data_inputs(op), *op.outputs))
    dtypes = {value.dtype for value in tensors if value.is_floating and value.ndim}
    if isinstance(kernel, LogSoftmax):  # the native op can convert its input, as softmax does
        dtypes = {value.dtype for op in kernel.ops for value in op.outputs if value.is_floating}
    if half := dtypes & HALF_PRECISION:
        return f"it rounds to {min(half)} after each small op, and the native op only once"
    return "it mixes float32 and float64, and the native op works in one" if len(dtypes) > 1 else ""
