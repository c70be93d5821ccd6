"""Tensors that are read into Python one element at a time."""

from collections import defaultdict
from dataclasses import dataclass, field

from torchtidy.graph.families import PICKS, READS
from torchtidy.graph.ops import Graph, Op, Value

from .selects import split_into_loops

_FEWEST_READS = 16
_LONGEST_CHAIN = 12  # ops between a tensor and one read of it


@dataclass
class Read:
    """One number on its way to Python."""

    op: Op
    picks: list[Op] = field(default_factory=list)  # outermost last
    steps: list[Op] = field(default_factory=list)  # on the picked element, such as a comparison
    sources: list[Value] = field(default_factory=list)  # the tensors that it was picked from


@dataclass
class ElementReads:
    reads: list[Read]

    @property
    def ops(self) -> list[Op]:
        ops = {op for read in self.reads for op in (read.op, *read.picks, *read.steps)}
        return sorted(ops, key=lambda op: op.index)

    @property
    def sources(self) -> list[Value]:
        return list(dict.fromkeys(source for read in self.reads for source in read.sources))


def element_reads(graph: Graph) -> list[ElementReads]:
    """One entry for each set of tensors that a loop reads, whichever of its lines the reads are on."""
    by_function: dict[object, list[Read]] = defaultdict(list)
    for op in graph.named(*READS, "is_nonzero"):
        is_index = any(value.users for value in op.outputs)
        if op.phase == "forward" and not is_index and (read := _trace_back(op, graph)) is not None:
            by_function[op.site.statement and (op.site.statement.file, op.site.statement.function)].append(
                read
            )
    found = []
    for reads in by_function.values():
        for loop in split_into_loops(reads, lambda read: read.op):
            group = ElementReads(loop)
            # A read or two of each of many tensors is logging, not a walk through one.
            if len(loop) >= max(_FEWEST_READS, 4 * len(group.sources)) and _unchanged_meanwhile(group, graph):
                found.append(group)
    return found


def _trace_back(op: Op, graph: Graph) -> Read | None:
    read = Read(op)
    pending = [(value, False) for value in op.inputs]
    while pending:
        value, is_picked = pending.pop()
        producer = value.producer
        if producer is not None and producer.name in PICKS:
            read.picks.append(producer)
            pending.append((producer.args["self"], True))
        elif producer is not None and producer.name == "detach" and not is_picked:
            read.picks.append(producer)
            pending.append((producer.args["self"], False))
        elif is_picked:
            read.sources.append(value)
        elif producer is not None and len(value.users) <= 2 and _is_small_step(producer):
            read.steps.append(producer)
            pending += [(each, False) for each in producer.inputs]
        elif value.numel > 1:
            return None
        if len(read.picks) + len(read.steps) > _LONGEST_CHAIN:
            return None
    return read if read.sources else None


def _is_small_step(op: Op) -> bool:
    """Whether it can be done for all elements at once: it sees only what was picked, and changes nothing."""
    return not (op.opaque or op.writes or op.random or op.backward or any(v.is_parameter for v in op.inputs))


def _unchanged_meanwhile(group: ElementReads, graph: Graph) -> bool:
    """A list taken up front would miss what the loop writes."""
    spans: dict[Value, tuple[Op, Op]] = {}
    for read in group.reads:
        for source in read.sources:
            spans[source] = spans.get(source, (read.op,))[0], read.op
    return not any(graph.writers(source, after=first, before=last) for source, (first, last) in spans.items())
