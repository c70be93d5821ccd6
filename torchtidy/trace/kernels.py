"""What a device event does, told from its name and from the op that launched it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from torchtidy.trace import vocabulary
from torchtidy.trace.columns import KERNEL, MEMCPY, RUNTIME, Column, Mask, Spans
from torchtidy.trace.trace import Event, Trace

_COLLECTIVE = re.compile(
    r"[nr]ccl|msccl|nvshmem|deep_ep|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce"
)
_MATMUL = re.compile(r"gemm|^cijk_|^nvjet")
_CONVOLUTION = re.compile(r"conv(?!ert)|fprop|dgrad|wgrad|scudnn|winograd|implicit_?gemm|^igemm_")
_ATTENTION = re.compile(r"fmha|flash_(?:fwd|bwd)|attn_(?:fwd|bwd)")
_RECURRENT = re.compile(r"^aten::_?(?:cudnn|miopen)_rnn")
# Of Tensile's (cijk) and cuBLAS's (nvjet) kernels, one letter gives the type of the inputs.
_HALF = re.compile(
    r"fp16|bf16|f16|half|bfloat|hgemm|hcudnn|h\d+(?:gemm|cudnn)|fp8|e[45]m[23]"
    r"|^cijk_\w{9}_(?:[bh]|f8)|^nvjet_(?:sm\d+_)?[htq]"
)
_TF32 = re.compile(r"tf32|tensorop_s(?:1688|\d+x\d+x8)(?:gemm|fprop|dgrad|wgrad)|^nvjet_(?:sm\d+_)?sss")
_FLOAT32 = re.compile(r"sgemm|scudnn|f32|fp32|<(?:int, )*float|^cijk_\w{9}_s")
_SCALAR_FLOAT32_MATMUL = re.compile(r"sgemm|gemm_f32f32_f32f32")
_HALF_TYPES = ("c10::Half", "c10::BFloat16", "c10::Float8")


def matmul_sizes(op: Event) -> tuple[int, int, int] | None:
    """M, K and N, if this is a matmul and its shapes were recorded."""
    matrices = [shape for shape in op.shapes if len(shape) >= 2][-2:]
    if len(matrices) < 2 or not vocabulary.MATMUL.search(op.name):
        return None
    m, k, n = matrices[0][-2], matrices[0][-1], matrices[1][-1]
    return (m, k, n) if all(isinstance(size, int) and size > 0 for size in (m, k, n)) else None


def mask_of(spans: Spans, rows: Mask | Column) -> Mask:
    mask = np.zeros(len(spans), np.bool_)
    mask[rows] = True
    return mask


class Kernels:
    """Masks over `trace.device`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._host, self._device = trace.host, trace.device
        # Template arguments can run to kilobytes, and what tells kernels apart comes early.
        self._names = [name[:160].lower() for name in trace.device.names]

    def named_like(self, regex: re.Pattern[str], among: Mask) -> Mask:
        """Which of these have a match in their lower-cased name."""
        passes = np.zeros(len(self._names), np.bool_)
        used = np.flatnonzero(np.bincount(self._device.name[among])).tolist()
        passes[[index for index in used if regex.search(self._names[index])]] = True
        return among & passes[self._device.name]

    def launched_by(self, host_rows: Mask) -> Mask:
        """What was launched at or beneath these host rows."""
        # A launch of -1 picks the appended entry.
        launched: Mask = np.append(self._host.within(host_rows), False)[self._device.launch]
        return launched

    def calls_of(self, chosen: Mask) -> Mask:
        """Which host rows are the runtime calls that launched these."""
        return mask_of(self._host, self._device.launch[chosen & (self._device.launch >= 0)])

    def launchers(self, chosen: Mask) -> Column:
        """The ops, or else the bare runtime calls, that launched these."""
        calls = np.flatnonzero(self.calls_of(chosen))
        parents = self._host.parent[calls]
        is_op = np.append(vocabulary.real_ops(self._host), False)[parents]
        return np.flatnonzero(mask_of(self._host, np.where(is_op, parents, calls)))

    def by_signature(self, chosen: Mask) -> Iterator[tuple[Event, Column]]:
        """The rows of these, for each name and set of arguments of what launched them, with one such op."""
        host = self._host
        rows = np.flatnonzero(chosen & (self._device.launch >= 0))
        ops = host.parent[self._device.launch[rows]]
        ops = np.where((ops >= 0) & (host.kind[ops] == RUNTIME), host.parent[ops], ops)
        rows, ops = rows[ops >= 0], ops[ops >= 0]
        keys = host.arguments[ops].astype(np.int64) * len(host.names) + host.name[ops]
        order = np.argsort(keys, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(rows) else ():
            yield self._trace.event(ops[group[0]]), rows[group]

    @cached_property
    def kernels(self) -> Mask:
        mask: Mask = self._device.kind == KERNEL
        return mask

    @cached_property
    def collectives(self) -> Mask:
        # Inductor names a fused kernel after its neighbours, which may be collectives.
        generated = self._device.where(lambda name: name.startswith("triton_"))
        return self.named_like(_COLLECTIVE, self.kernels & ~generated)

    @cached_property
    def compute(self) -> Mask:
        return self.kernels & ~self.collectives

    @cached_property
    def uploads(self) -> Mask:
        return self.named_like(re.compile("htod"), self._device.kind == MEMCPY)

    @cached_property
    def downloads(self) -> Mask:
        return self.named_like(re.compile("dtoh"), self._device.kind == MEMCPY)

    @cached_property
    def pageable(self) -> Mask:
        return self.named_like(re.compile("pageable"), self._device.kind == MEMCPY)

    @cached_property
    def blocking_copies(self) -> Mask:
        """Copies between host and device that were done before their call returned."""
        returned = np.append(self._host.end, -1)[self._device.launch]
        blocking: Mask = (self.uploads | self.downloads) & (self._device.end <= returned)
        return blocking

    @cached_property
    def anonymous(self) -> Mask:
        """Kernels that no ATen op accounts for, as in a CUDA graph, so that only the name can tell."""
        return self.compute & ~self.launched_by(vocabulary.aten_ops(self._host))

    @cached_property
    def convolutions(self) -> Mask:
        return self._work_of(vocabulary.CONVOLUTION, _CONVOLUTION)

    @cached_property
    def attention(self) -> Mask:
        return self.named_like(_ATTENTION, self._work_of(vocabulary.ATTENTION, _ATTENTION))

    @cached_property
    def matmuls(self) -> Mask:
        """A convolution may run on the same kernels, but other settings govern it."""
        return self._work_of(vocabulary.MATMUL, _MATMUL) & ~self.convolutions

    @cached_property
    def products(self) -> Mask:
        """The matrix-matrix kernels themselves, without those for vectors, copies and sums around them."""
        recurrent = self.compute & self.launched_by(self._host.matching(_RECURRENT))
        return self.named_like(_MATMUL, self.matmuls | recurrent)

    @cached_property
    def tensor_core_work(self) -> Mask:
        """The work that tensor cores could do, whether or not they do."""
        return self.matmuls | self.products | self.convolutions | self.attention

    @cached_property
    def half(self) -> Mask:
        """Or narrower."""
        return self._typed[0] | self.named_like(_HALF, self.tensor_core_work)

    @cached_property
    def tf32(self) -> Mask:
        return self.named_like(_TF32, self.tensor_core_work & ~self.half)

    @cached_property
    def float32(self) -> Mask:
        """With or without TF32."""
        return self.tf32 | self._typed[1] | self.named_like(_FLOAT32, self.tensor_core_work & ~self.half)

    @cached_property
    def scalar_float32_matmuls(self) -> Mask:
        """Those that TF32 would move to the tensor cores."""
        return self.named_like(_SCALAR_FLOAT32_MATMUL, self.matmuls & ~self.half & ~self.tf32)

    @cached_property
    def _typed(self) -> tuple[Mask, Mask]:
        """The work whose op was recorded with half-precision inputs, and with float32 ones."""
        half, single = np.zeros((2, len(self._device)), np.bool_)
        for op, rows in self.by_signature(self.tensor_core_work & ~self.anonymous):
            first = next(iter(op.dtypes), "")
            half[rows], single[rows] = first.startswith(_HALF_TYPES), first == "float"
        # An op that autocast wraps lists the types from before the cast.
        return half, single & ~self.named_like(_HALF, single)

    def _work_of(self, op: re.Pattern[str], kernel: re.Pattern[str]) -> Mask:
        by_op = self.compute & self.launched_by(self._host.matching(op))
        return by_op | self.named_like(kernel, self.anonymous)
