"""What a device event does, told from its name and from the op that launched it."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np

from torchtidy.trace import vocabulary
from torchtidy.trace.columns import KERNEL, MEMCPY, Column, Mask, Spans
from torchtidy.trace.trace import Trace

_COLLECTIVE = re.compile(
    r"[nr]ccl|msccl|nvshmem|deep_ep|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce"
)
_MATMUL = re.compile(r"gemm|^cijk_|^nvjet")
_CONVOLUTION = re.compile(r"conv(?!ert)|fprop|dgrad|wgrad|scudnn|winograd|implicit_?gemm|^igemm_")
_ATTENTION = re.compile(r"fmha|flash_(?:fwd|bwd)|attn_(?:fwd|bwd)")
_HALF = re.compile(
    r"fp16|bf16|f16|half|bfloat|hgemm|hcudnn|h\d+(?:gemm|cudnn)|fp8|e[45]m[23]|^cijk_\w{9}_[bh]"
)
_TF32 = re.compile(r"tf32|tensorop_s1688(?:gemm|fprop|dgrad|wgrad)")
_FLOAT32 = re.compile(r"sgemm|scudnn|f32|fp32|<(?:int, )?float|^cijk_\w{9}_s")
_SCALAR_FLOAT32_MATMUL = re.compile(r"sgemm|gemm_f32f32_f32f32")


def mask_of(spans: Spans, rows: Mask | Column) -> Mask:
    mask = np.zeros(len(spans), np.bool_)
    mask[rows] = True
    return mask


class Kernels:
    """Masks over `trace.device`."""

    def __init__(self, trace: Trace) -> None:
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
    def tensor_core_work(self) -> Mask:
        """The work that tensor cores could do, whether or not they do."""
        return self.matmuls | self.convolutions | self.attention

    @cached_property
    def half(self) -> Mask:
        return self.named_like(_HALF, self.tensor_core_work)

    @cached_property
    def tf32(self) -> Mask:
        return self.named_like(_TF32, self.tensor_core_work & ~self.half)

    @cached_property
    def float32(self) -> Mask:
        """With or without TF32."""
        return self.tf32 | self.named_like(_FLOAT32, self.tensor_core_work & ~self.half)

    @cached_property
    def scalar_float32_matmuls(self) -> Mask:
        """Those that TF32 would move to the tensor cores."""
        return self.named_like(_SCALAR_FLOAT32_MATMUL, self.matmuls & ~self.half & ~self.tf32)

    def _work_of(self, op: re.Pattern[str], kernel: re.Pattern[str]) -> Mask:
        by_op = self.compute & self.launched_by(self._host.matching(op))
        return by_op | self.named_like(kernel, self.anonymous)
