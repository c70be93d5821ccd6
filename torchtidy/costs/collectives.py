"""The work of collectives, on the device (NCCL) or on threads of the host (gloo)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from torchtidy.model.run import Run
from torchtidy.trace import vocabulary
from torchtidy.trace.columns import Mask
from torchtidy.trace.kernels import mask_of

_ALL_REDUCE = r"^c10d::allreduce_|^nccl:all_reduce$"


@dataclass(frozen=True)
class CollectiveRows:
    """Of the steady state. Get it with `run.shared(CollectiveRows.of)`."""

    kernels: Mask  # over the device's events
    spans: Mask  # over the host's: those that run on the backend's threads
    gradient_calls: Mask  # over the host's: where DDP starts the all-reduce of a bucket

    @classmethod
    def of(cls, run: Run) -> CollectiveRows:
        timeline, host = run.timeline, run.trace.host
        calls = host.matching(_ALL_REDUCE)
        if calls.any():
            calls = host.outermost(calls) & _in_gradient_hooks(run)
        return cls(
            kernels=timeline.kernels.collectives & timeline.steady_device,
            spans=host.matching(vocabulary.HOST_COLLECTIVE) & timeline.steady_host,
            gradient_calls=calls,
        )

    def spans_of(self, run: Run, calls: Mask) -> Mask:
        """The host spans that these all-reduce calls started. A backend takes up its work in order."""
        host = run.trace.host
        every_call = np.flatnonzero(host.named("c10d::allreduce_"))
        spans = np.flatnonzero(host.matching(vocabulary.HOST_COLLECTIVE) & host.matching("all_?reduce"))
        every_call = every_call[np.argsort(host.start[every_call])]
        spans = spans[np.argsort(host.start[spans])]
        if len(every_call):
            spans = spans[host.start[spans] >= host.start[every_call[0]]]
        paired = min(len(spans), len(every_call))
        return mask_of(host, spans[:paired][calls[every_call[:paired]]]) & self.spans


def _in_gradient_hooks(run: Run) -> Mask:
    """Within the autograd node that accumulates a gradient or, as early traces have it, just after it."""
    host = run.trace.host
    accumulating = host.matching("AccumulateGrad$")
    nodes = np.where(host.is_backward_node | accumulating, np.arange(len(host)), 0)
    last_node = np.maximum.accumulate(nodes)
    after: Mask = accumulating[last_node] & (host.thread[last_node] == host.thread)
    # Where backward runs on the thread of the loop, the user's own collectives come after it too.
    loop_threads = host.thread[host.named(vocabulary.DDP_FORWARD) | host.matching(vocabulary.OPTIMIZER)]
    after &= (host.parent < 0) & ~np.isin(host.thread, loop_threads)
    return host.within(accumulating) | after
