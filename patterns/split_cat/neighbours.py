"""Merges the neighbours in a `cat` or `stack` that are one view of one base."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import prod
from typing import NamedTuple

from torchtidy.graph.cuts import at_most, plain
from torchtidy.graph.families import dim_of
from torchtidy.graph.ops import Op, Size, Value
from torchtidy.graph.view_calls import calls_for
from torchtidy.graph.views import Stride, View, Views, Walk, coalesced, divided, grouped, source_of

_FEWEST_WITH_GAPS = 3  # any two pieces of one size are evenly spaced
_FEWEST_TO_COPY_TWICE = 8


@dataclass(frozen=True)
class Join:
    """One of `JOINS`, as a `cat` of parts that have the dims of the result."""

    op: Op

    @property
    def dim(self) -> int:
        return dim_of(self.op)

    @property
    def parts(self) -> list[Value]:
        return list(self.op.args["tensors"])

    def extent(self, part: Value) -> Size:
        return part.shape[self.dim] if part.ndim == self.op.output.ndim else int(part.numel != 0)

    def shape(self, extent: Size) -> tuple[Size, ...]:
        shape = self.op.output.shape
        return (*shape[: self.dim], plain(extent), *shape[self.dim + 1 :])


class Neighbours(NamedTuple):
    """Neighbours in a join, and the one view that stands for them. A part that stays as it is has none."""

    parts: list[Value]
    view: View | None


class _Strip(NamedTuple):
    """A run as it grows. A join lays the inner walks end to end, once for each round of the outer one."""

    parts: list[Value]
    starts: tuple[Size, ...]
    outer: Walk
    inner: Walk


def merge_parts(join: Join, views: Views) -> list[Neighbours]:
    parts = _without_empties(join)
    runs: list[Neighbours] = []
    position = 0
    while position < len(parts):
        span, base = _longest_span(parts, position, views)
        position += len(span)
        if len(span) == 1 and len(parts) > 1:
            runs.append(Neighbours(span, None))
            continue
        for strip in _merged(join, span, base, views):
            runs += _runs(join, strip, views, is_whole=len(strip.parts) == len(parts))
    return runs


def _without_empties(join: Join) -> list[Value]:
    """An empty part stays only if it decides the dtype, or is how its base gets a gradient."""
    if all(part.numel != 0 for part in join.parts):
        return join.parts
    filled = [part for part in join.parts if part.numel != 0]
    if all(part.dtype != join.op.output.dtype for part in filled):
        return join.parts
    reached = {_root(part) for part in filled if part.requires_grad}
    return [
        part for part in join.parts if part.numel != 0 or (part.requires_grad and _root(part) not in reached)
    ]


def _root(value: Value) -> Value:
    while (source := source_of(value)) is not None:
        value = source
    return value


def _longest_span(parts: list[Value], first: int, views: Views) -> tuple[list[Value], Value]:
    """The parts from `first` on that are views of one base, and the nearest such base."""

    def span(base: Value) -> tuple[list[Value], Value]:
        following = (parts[position] for position in range(first + 1, len(parts)))
        return [parts[first], *takewhile(lambda part: base in views.of(part), following)], base

    return max(map(span, views.of(parts[first])), key=lambda found: len(found[0]))


def _runs(join: Join, strip: _Strip, views: Views, *, is_whole: bool) -> list[Neighbours]:
    """The strip as a view of the nearest base that serves, whose gradient is the smallest to fill."""
    parts = strip.parts
    for base in views.of(parts[0]) if is_whole or len(parts) > 1 else ():
        if (
            all(base in views.of(part) for part in parts)
            and len(merged := _merged(join, parts, base, views)) == 1
        ):
            walk = coalesced((*merged[0].outer, *merged[0].inner))
            view = View(base, merged[0].starts, walk, join.shape(sum(map(join.extent, parts))))
            is_worth_it = is_whole or len(parts) >= _FEWEST_TO_COPY_TWICE or view.strides is not None
            if is_worth_it and calls_for(view) is not None:
                return [Neighbours(parts, view)]
    return [Neighbours([part], None) for part in parts]


def _merged(join: Join, parts: Sequence[Value], base: Value, views: Views) -> list[_Strip]:
    rounds = prod(join.op.output.shape[: join.dim])
    strips = []
    for part in parts:
        view = views.of(part)[base]
        walks = grouped(view.walk, (rounds, None)) if part.numel != 0 else None
        strips.append(_Strip([part], view.starts, *walks) if walks else _Strip([part], (), (), ()))
    gaps = False
    while len(strips) > 1:
        fewer = list(_sweep(strips, gaps=gaps))
        if gaps and len(fewer) == len(strips):
            break
        gaps = len(fewer) == len(strips)
        strips = fewer
    return strips


def _sweep(strips: list[_Strip], *, gaps: bool) -> Iterator[_Strip]:
    first = 0
    while first < len(strips):
        grown, end = strips[first], first + 1
        while end < len(strips) and (inner := _continued(grown, strips[end], gaps=gaps)) is not None:
            grown, end = grown._replace(inner=inner), end + 1
        if gaps and end - first < _FEWEST_WITH_GAPS:
            grown, end = strips[first], first + 1
        yield grown._replace(parts=[part for strip in strips[first:end] for part in strip.parts])
        first = end


def _continued(first: _Strip, second: _Strip, *, gaps: bool) -> Walk | None:
    """The inner walk that goes through both in turn, if there is one."""
    if first.outer != second.outer or not (first.starts and second.starts):
        return None
    pairs = enumerate(zip(first.starts, second.starts, strict=True))
    moves = [(dim, plain(there - here)) for dim, (here, there) in pairs if here != there]
    if len(moves) != 1:
        return None
    [(dim, distance)] = moves
    leading = [walk[0].step for walk in (first.inner, second.inner) if walk and walk[0].dim == dim]
    for step in leading:
        (count, body), (more, other) = _rounds(first.inner, dim, step), _rounds(second.inner, dim, step)
        if body == other and distance == count * step:
            return coalesced((Stride(dim, count + more, step), *body))
    if first.inner != second.inner or not at_most(1, distance):
        return None
    along = [each for each in (*first.outer, *first.inner) if each.dim == dim]
    touches = distance == 1 or any(
        distance == each.count * each.step or divided(each.step, distance) for each in along
    )
    return coalesced((Stride(dim, 2, distance), *first.inner)) if gaps or touches else None


def _rounds(walk: Walk, dim: int, step: Size) -> tuple[Size, Walk]:
    """A walk as so many rounds of a body, each `step` further along `dim`."""
    return (walk[0].count, walk[1:]) if walk and (walk[0].dim, walk[0].step) == (dim, step) else (1, walk)
