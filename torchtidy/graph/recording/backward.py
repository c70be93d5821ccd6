"""The autograd nodes of a recorded step. They come from the profiler, as the observer is off for them."""

from typing import NamedTuple

import numpy as np

from torchtidy.graph.recording.notes import BACKWARD_RANGE
from torchtidy.trace.columns import OP, Column
from torchtidy.trace.trace import Trace

EVALUATE = "autograd::engine::evaluate_function: "


class AutogradNode(NamedTuple):
    """Or another call that a pass made, as DDP does to copy its buckets back."""

    call: str  # its name in the trace
    sequence: int  # -1 for a node that no op made
    row: int
    maker: int  # the row of the node whose ops made this one, as with `create_graph`, or -1


def backward_passes(trace: Trace) -> dict[int, list[AutogradNode]]:
    """The nodes of each pass, in order, by the number that the recorder gave it."""
    host = trace.host
    rows = np.flatnonzero(host.outermost(host.kind == OP))
    rows = rows[np.argsort(host.start[rows], kind="stable")]
    starts = host.start[rows]
    makers = _makers(trace, rows)
    passes = {}
    for span in trace.matching(f"^{BACKWARD_RANGE}"):
        inside = rows[starts.searchsorted(span.start) : starts.searchsorted(span.end)]
        nodes = zip(host.name[inside].tolist(), host.sequence[inside].tolist(), inside.tolist(), strict=True)
        number = int(span.name.removeprefix(BACKWARD_RANGE))
        passes[number] = [
            AutogradNode(host.names[name], sequence, row, makers.get(row, -1))
            for name, sequence, row in nodes
        ]
    return passes


def _makers(trace: Trace, outermost: Column) -> dict[int, int]:
    """A device's autograd thread numbers the nodes that it makes on its own, so numbers cannot tell."""
    host, tops = trace.host, np.sort(outermost)
    nodes = tops[host.forward[tops] >= 0]
    around = tops[tops.searchsorted(host.forward[nodes], "right") - 1]
    in_node = host.is_backward_node[around]
    return dict(zip(nodes[in_node].tolist(), around[in_node].tolist(), strict=True))
