"""Whether a split-cat rewrite is sure to gain, or has to be timed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from torchtidy.graph.families import CUTS, SPLITS_AND_UNBIND
from torchtidy.graph.layout import same_strides
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import is_view

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

# In bytes of memory traffic that take as long.
_TENSOR_OVERHEAD = 16 * 2**10
_NEGLIGIBLE = 2**18
_SHORTEST_FAST_RUN = 512  # bytes; vectorised kernels do the end of each run one element at a time


def may_lose(edit: Editor) -> bool:
    """Whether the edits so far may copy more bytes, or cost more once backward is counted."""
    graph, before, after = edit.graph, edit.edits.dead(), edit.edits.needed()
    fresh = {op.output.storage for op in after if not is_view(op)}
    # The engine copies a result where sharing its memory, or its other strides, could be noticed.
    copied_again = [
        old
        for old, new in edit.edits.replaced.items()
        if old.storage != new.storage
        and (new.storage not in fresh or graph.writers(old) or not same_strides(old, new))
    ]
    if _copied(graph, after) + _bytes(graph, copied_again) > _copied(graph, before):
        return True
    return _cost(graph, after) > _cost(graph, before) + _NEGLIGIBLE


def is_slow_to_read(graph: Graph, view: Value) -> bool:
    """Whether a large view has gaps after so few elements that reading it costs more than a copy."""
    run = 1
    for size, stride in zip(reversed(view.shape), reversed(view.stride), strict=True):
        if graph.hint(size) != 1 and graph.hint(stride) != run:
            size_bytes = _bytes(graph, [view])
            return size_bytes > _NEGLIGIBLE and run * size_bytes < _SHORTEST_FAST_RUN * graph.hint(view.numel)
        run *= graph.hint(size)
    return False


def _bytes(graph: Graph, values: Iterable[Value]) -> int:
    return sum(graph.hint(value.nbytes) for value in values)


def _copied(graph: Graph, ops: Iterable[Op]) -> int:
    return _bytes(graph, (value for op in ops if not is_view(op) for value in op.outputs))


def _cost(graph: Graph, ops: Collection[Op]) -> int:
    """Bytes read and written, forward and backward."""
    cost = 2 * _copied(graph, ops) + _TENSOR_OVERHEAD * sum(len(op.outputs) for op in ops)
    tracked = [op for op in ops if op.grad_enabled and op.output.requires_grad]
    for op in tracked:
        if op.name in CUTS:
            source, piece = _bytes(graph, op.inputs[:1]), _bytes(graph, op.outputs)
            cost += 2 * source if op.name in SPLITS_AND_UNBIND else source + 2 * piece
    reads = Counter(value for op in tracked for value in op.inputs if value.requires_grad)
    return cost + sum(3 * (count - 1) * _bytes(graph, [value]) for value, count in reads.items())
