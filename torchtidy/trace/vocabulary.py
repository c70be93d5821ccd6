"""What the names of host events mean, on CUDA and ROCm and in every generation of the format."""

import re

import numpy as np

from torchtidy.trace.columns import OP, RUNTIME, Column, HostColumns, Mask

LOADER = re.compile(r"^enumerate\(DataLoader\)#|^enumerate\(DataPipe\)#")
OPTIMIZER = re.compile(r"^Optimizer\.(?:step|zero_grad)#")
COMPILATION = re.compile(
    r"\(dynamo_timed\)$|^(?:_compile\.|compile_fx|entire_frame_compile|backend_compile|inductor_compile"
    r"|CachingAutotuner\.|create_aot_dispatcher_function)"
)
COMPILED = re.compile(r"^(?:Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph)")
DDP_FORWARD = "DistributedDataParallel.forward"
COLLECTIVE_CALL = re.compile(r"^(?:c10d::|_c10d_functional::|record_param_comms$|nccl:)")
HOST_COLLECTIVE = re.compile(r"^(?:gloo|mpi|ucc):")  # these run on the backend's own threads
TRANSFER = re.compile(r"^aten::(?:to|_to_copy|copy_|item|_local_scalar_dense|is_nonzero)$")
MATMUL = re.compile(r"^aten::(?:mm|addmm_?|bmm|baddbmm_?|addbmm_?|_addmm_activation)$")
CONVOLUTION = re.compile(r"^aten::\w*conv(?:olution|[123]d|_transpose)")
ATTENTION = re.compile(r"^aten::_?(?:scaled_dot_product|efficient_attention|flash_attention)")

MALLOC = re.compile(r"^(?:(?:cuda|hip)Malloc|cuMem(?:Alloc(?:_v2)?|Create|Map))$")
FREE = re.compile(r"^(?:(?:cuda|hip)Free|cuMem(?:Free(?:_v2)?|Release|Unmap))$")
MEMCPY_CALL = re.compile(r"^(?:cuda|cu|hip)Memcpy")
# ROCm's blocking copy has no sync call beside it.
SYNC_CALL = re.compile(
    r"^(?:cuda|cu|hip)(?:\w+Synchronize(?:_\w+)?|Memcpy(?:WithStream|DtoH|HtoD)?(?:_v2)?)$"
)
LAUNCH_CALL = re.compile(r"^(?:cuda|cu|hip)\w*Launch")


def aten_ops(host: HostColumns) -> Mask:
    return host.where(lambda name: name.startswith("aten::"))


def real_ops(host: HostColumns) -> Mask:
    """Ops and runtime calls. Early traces file steps and other annotations under ops too."""
    is_op = (host.kind == OP) & host.where(lambda name: "::" in name)
    real: Mask = is_op | (host.kind == RUNTIME) | host.is_backward_node
    return real


def optimizer_spans(host: HostColumns) -> tuple[Column, Column]:
    """Their rows, and where each one's own work starts: after the backward of a closure, as in Lightning."""
    rows = np.flatnonzero(host.matching(OPTIMIZER))
    ends = np.sort(host.end[host.is_backward_node])
    latest = np.append(np.iinfo(np.int64).min, ends)[ends.searchsorted(host.end[rows], "right")]
    return rows, np.maximum(host.start[rows], latest)
