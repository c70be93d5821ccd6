"""The ops of a recorded step, gathered by the loops that ran them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from torchtidy.graph.iterations import LoopRun, outward
from torchtidy.graph.ops import Graph, Op
from torchtidy.source.places import Site


@dataclass(eq=False)
class SourceLoop:
    """All runs of one loop, from whatever callers."""

    site: Site
    lines: range
    runs: list[dict[Op, int]]  # the ops of each, in order, with the number of their iteration

    @cached_property
    def ops(self) -> list[Op]:
        return [op for run in self.runs for op in run]

    @cached_property
    def iterations(self) -> int:
        return sum(len(set(run.values())) for run in self.runs)

    def holds(self, site: Site) -> bool:
        file = self.site.frames[0].file
        return any(frame.line in self.lines and frame.file == file for frame in site.frames)


def source_loops(graph: Graph) -> list[SourceLoop]:
    """Those that went round at least once, with outer loops before the ones in them."""
    runs: dict[LoopRun, dict[Op, int]] = defaultdict(dict)
    for op in graph.ops:
        for iteration in reversed(list(outward(op.iteration))):
            runs[iteration.loop][op] = iteration.number
    loops: dict[tuple[str, range], SourceLoop] = {}
    for loop, ops in runs.items():
        if next(iter(ops.values())) != next(reversed(ops.values())):
            key = loop.site.frames[0].file, loop.lines
            found = loops.setdefault(key, SourceLoop(loop.site, loop.lines, []))
            # A loop within a comprehension, or one that recurs, lies in another run of the same lines.
            if not found.runs or next(iter(ops)) not in found.runs[-1]:
                found.runs.append(ops)
    return sorted(loops.values(), key=lambda loop: -len(loop.ops))
