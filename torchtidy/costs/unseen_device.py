"""Tells a run on the CPU from one whose device is missing from the trace."""

from __future__ import annotations

import re

from torchtidy.model.run import Run
from torchtidy.trace import vocabulary
from torchtidy.trace.columns import RUNTIME
from torchtidy.trace.intervals import Intervals

_DEVICE_OP = re.compile(
    r"^aten::_?(?:cudnn_(?!is_acceptable)|miopen_|mps_|(?:flash|efficient)_attention_|record_stream$)"
    r"|^(?:Cudnn|Miopen)\w+Backward|^(?:[nhx]ccl|npu):|^aclnn"
)
_READS_A_NUMBER = "aten::_local_scalar_dense"
_SHORTEST_WAIT_NS = 1_000_000
_WAITING_SHARE = 0.25
_HOST_ONLY = "so the device was not analysed. There is no verdict, and all times are the host's."


def unseen_device(run: Run) -> str | None:
    """A warning that says how it shows, where the program used a device whose work is not in the trace."""
    if run.timeline.has_device:
        return None
    if run.trace.unread_device:
        return f"The trace is of {run.trace.unread_device}, whose events cannot be read, {_HOST_ONLY}"
    if sign := _sign_of_device(run):
        advice = "" if run.facts is not None else " Record with ProfilerActivity.CUDA."
        return f"The trace has {sign} but no kernels, {_HOST_ONLY}{advice}"
    return None


def _sign_of_device(run: Run) -> str | None:
    host = run.trace.host
    if host.matching(vocabulary.LAUNCH_CALL).any():
        return "launches"
    if (ops := host.matching(_DEVICE_OP)).any():
        return f"ops that need a device, such as {run.trace.event(int(ops.argmax())).name},"
    if run.graph is not None:
        kinds = {value.device.partition(":")[0] for op in run.graph.ops for value in op.outputs}
        return next((f"ops on {kind} tensors" for kind in sorted(kinds - {"cpu", "meta", ""})), None)
    # A profiler that was asked for CUDA syncs once as it stops, also in a run on the CPU.
    waits = host.matching(vocabulary.SYNC_CALL) | host.named(_READS_A_NUMBER)
    waiting = Intervals.of(host, waits & (host.duration >= _SHORTEST_WAIT_NS))
    only_calls = len(host) and (host.kind == RUNTIME).all()
    return "waits for a device" if only_calls or run.timeline.share(waiting) >= _WAITING_SHARE else None
