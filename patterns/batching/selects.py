"""Many selects along one dim of one tensor. Whatever is done with them, one `unbind` can give them all."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from torchtidy.graph.cuts import cuts
from torchtidy.graph.families import SLICES
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.similarity import Similarity, first_work
from torchtidy.source.statements import place_of

_T = TypeVar("_T")

_MIN_SELECTS = 4
_MAX_SPARSENESS = 4  # pieces that `unbind` makes, for each that is used


@dataclass(eq=False)
class Selects:
    """`x[:, t]` for many `t`, or with a width, `x[:, t * width : (t + 1) * width]`."""

    ops: list[Op]
    dim: int
    width: int | None
    starts: list[int]

    @property
    def source(self) -> Value:
        source: Value = self.ops[0].args["self"]
        return source

    @property
    def indexing(self) -> list[Op]:
        """With the slices that take everything, which torch 2.8 runs for each `:` of `x[:, t]`."""
        found = []
        for op in self.ops:
            found.append(op)
            while (earlier := found[-1].args["self"].producer) and _takes_everything(earlier):
                found.append(earlier)
        return found

    @property
    def pitch(self) -> int:
        return self.width or 1

    @property
    def span(self) -> range:
        """The starts of all pieces from the first to the last that is used."""
        return range(min(self.starts), max(self.starts) + 1, self.pitch)


def find_selects(graph: Graph) -> list[Selects]:
    similar: Similarity = graph.shared(Similarity)
    groups: dict[Hashable, Selects] = {}
    for op in graph.named(*SLICES):
        if op.phase != "forward" or op.opaque or op.output not in similar.pieces:
            continue
        [(dim, (start, width, step))] = cuts(op)
        if not isinstance(start, int) or step != 1 or not isinstance(width or 0, int):
            continue
        source = op.args["self"]
        key = (similar.first_equal[source], source.storage, dim, width, start % (width or 1), op.grad_enabled)
        group = groups.setdefault(key, Selects([], dim, width, []))
        group.ops.append(op)
        group.starts.append(start)
    loops = (
        Selects([op for op, _ in loop], group.dim, group.width, [start for _, start in loop])
        for group in groups.values()
        for loop in split_into_loops(list(zip(group.ops, group.starts, strict=True)), lambda pair: pair[0])
    )
    return list(filter(_is_loop, loops))


def split_into_loops(items: list[_T], op_of: Callable[[_T], Op]) -> list[list[_T]]:
    """Statements that take turns belong to one loop, and one that starts after they end to another."""
    places = [place_of(op_of(item).site) for item in items]
    last_of = {place: position for position, place in enumerate(places)}
    loops: list[list[_T]] = []
    end = -1
    for position, (item, place) in enumerate(zip(items, places, strict=True)):
        if position > end:
            loops.append([])
        loops[-1].append(item)
        end = max(end, last_of[place])
    return loops


def _takes_everything(op: Op) -> bool:
    return op.name == "slice" and op.output.shape == op.args["self"].shape and len(op.output.users) == 1


def _is_loop(group: Selects) -> bool:
    used = len(set(group.starts))
    if used < _MIN_SELECTS or len(group.span) > _MAX_SPARSENESS * used:
        return False
    # Pieces that are only put together again belong to `split-cat`.
    return len({first_work(op.output) or op for op in group.ops}) >= _MIN_SELECTS
