"""The indexing loops of a recorded step: what the matchers found, gathered by the loop that it stands in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torchtidy.analysis.repeated_work import reads_of, spans_training, worth_batching
from torchtidy.dataflow.graph import Graph, Op, Value
from torchtidy.dataflow.lanes import Lanes
from torchtidy.dataflow.likeness import first_work
from torchtidy.dataflow.pieces import READS
from torchtidy.dataflow.regions import in_order, is_view
from torchtidy.dataflow.selects import Selects, find_selects
from torchtidy.source import Site

# Fewer selects than this are as likely the fields of a record, such as the corners of boxes.
_FEWEST_SELECTS = 8


@dataclass(eq=False)
class IndexingLoop:
    graph: Graph
    lanes: list[Lanes] = field(default_factory=list)  # what can be batched
    selects: list[Selects] = field(default_factory=list)  # and the indexing that is left

    @cached_property
    def cuts(self) -> list[Op]:
        batched = (op for lanes in self.lanes for op in lanes.cuts)
        return in_order([*batched, *(op for group in self.selects for op in group.ops)])

    @property
    def site(self) -> Site:
        return self.cuts[0].site

    @property
    def largest(self) -> Value:
        sources: list[Value] = [op.args["self"] for op in self.cuts]
        return max(sources, key=lambda source: source.numel)

    @property
    def writes(self) -> bool:
        return any(self.graph.writers(group.source, group.ops[0], group.ops[-1]) for group in self.selects)

    @cached_property
    def body(self) -> list[Op]:
        """All that follows from the pieces within the loop, and the op that joins its results."""
        first, last = self.cuts[0].index, self.cuts[-1].index
        end = last + (last - first) // max(len(self.selects[0].ops) - 1, 1)
        found = dict.fromkeys(self.cuts)
        for op in self.graph.ops[first : end + 2]:
            if op.phase == "forward" and any(value.producer in found for value in op.inputs):
                found[op] = None
        return in_order(found)

    @cached_property
    def ragged(self) -> list[Op]:
        """The slices of the body, if they cut the rows to different lengths."""
        slices = [op for op in self.body if op.name == "slice" and op.output.shape != op.args["self"].shape]
        is_ragged = 2 * len(slices) >= len(self.selects[0].ops) and len({op.output.shape for op in slices}) > 2
        return slices if is_ragged else []


def indexing_loops(graph: Graph) -> Iterator[IndexingLoop]:
    batchable = [lanes for lanes in worth_batching(graph, "loop") if not _only_reads(lanes)]
    stepwise = [group for group in graph.shared(find_selects) if _is_own_loop(group, graph)]
    for loop in _by_loop(graph, batchable, stepwise):
        batched = {op for lanes in loop.lanes for op in lanes.indexing}
        unbatched = IndexingLoop(graph, [], loop.selects)
        if loop.selects and unbatched.ragged:
            yield unbatched  # some rows are of one length by chance, and batching those is not the fix
        else:
            left = [group for group in loop.selects if 2 * len(batched.intersection(group.ops)) < len(group.ops)]
            yield IndexingLoop(graph, loop.lanes, left)


def _by_loop(graph: Graph, batchable: list[Lanes], stepwise: list[Selects]) -> list[IndexingLoop]:
    """Work that is interleaved is in one loop."""
    spans: list[tuple[int, int, Lanes | Selects]] = [
        *((lanes.body[0].index, lanes.body[-1].index, lanes) for lanes in batchable),
        *((group.ops[0].index, group.ops[-1].index, group) for group in stepwise),
    ]
    loops: list[IndexingLoop] = []
    end = -1
    for first, last, found in sorted(spans, key=lambda span: span[:2]):
        if first > end:
            loops.append(IndexingLoop(graph))
        end = max(end, last)
        if isinstance(found, Lanes):
            loops[-1].lanes.append(found)
        else:
            loops[-1].selects.append(found)
    return loops


def _only_reads(lanes: Lanes) -> bool:
    """Whether the loop does no more than read elements into Python, which is `scalar-reads`."""
    if lanes.joins or lanes.stores or len(reads_of(lanes)) < len(lanes.loose):
        return False
    work = [pack for pack in lanes.packs if not is_view(pack.ops[0])]
    return len(work) < 2 or all(not views[0].ndim for _, views in lanes.indexed)


def _is_own_loop(group: Selects, graph: Graph) -> bool:
    if len(group.ops) < _FEWEST_SELECTS or spans_training(group.ops, graph):
        return False
    return not _ends_in_read(group.ops[0].output)


def _ends_in_read(value: Value) -> bool:
    user = first_work(value)
    if user is not None and user.name not in (*READS, "is_nonzero") and user.outputs:
        user = first_work(user.output)
    return user is not None and user.name in (*READS, "is_nonzero")
