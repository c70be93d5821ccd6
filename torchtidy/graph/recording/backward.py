"""The autograd nodes of a recorded step. They come from the profiler, as the observer is off for them."""

from typing import NamedTuple

import numpy as np

from torchtidy.graph.recording.notes import BACKWARD_RANGE
from torchtidy.trace.columns import OP
from torchtidy.trace.trace import Trace

EVALUATE = "autograd::engine::evaluate_function: "


class AutogradNode(NamedTuple):
    """Or another call that a pass made, as DDP does to copy its buckets back."""

    call: str  # its name in the trace
    sequence: int  # -1 for a node that no op made


def backward_passes(trace: Trace) -> dict[int, list[AutogradNode]]:
    """The nodes of each pass, in order, by the number that the recorder gave it."""
    host = trace.host
    rows = np.flatnonzero(host.outermost(host.kind == OP))
    rows = rows[np.argsort(host.start[rows], kind="stable")]
    starts = host.start[rows]
    passes = {}
    for span in trace.matching(f"^{BACKWARD_RANGE}"):
        inside = rows[starts.searchsorted(span.start) : starts.searchsorted(span.end)]
        nodes = zip(host.name[inside].tolist(), host.sequence[inside].tolist(), strict=True)
        number = int(span.name.removeprefix(BACKWARD_RANGE))
        passes[number] = [AutogradNode(host.names[name], sequence) for name, sequence in nodes]
    return passes
