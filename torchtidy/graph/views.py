"""Any chain of cuts, reshapes and transposes as one walk over the elements of a base tensor.

A view is described by the base's indices, not by memory, so the description holds for any strides and also
across a `reshape` that had to copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from torchtidy.graph.cuts import Axis, cuts, plain
from torchtidy.graph.families import CUTS, RESHAPES, TRANSPOSES
from torchtidy.graph.ops import Op, Size, Value
from torchtidy.graph.regions import permutation

_KEEP_THE_ORDER = RESHAPES | {"alias", "clone", "contiguous", "ravel"}
_MOVES = frozenset({"movedim", "moveaxis"})
_NEAREST_BASES = 6  # kept for each value, beside the farthest


class Stride(NamedTuple):
    """One loop of a walk: `count` positions along a dim of the base, `step` apart."""

    dim: int
    count: Size  # type: ignore[assignment]
    step: Size


Walk = tuple[Stride, ...]  # outermost loop first, and none that runs only once


class View(NamedTuple):
    base: Value
    starts: tuple[Size, ...]  # the base's index of the first element
    walk: Walk
    shape: tuple[Size, ...]

    @classmethod
    def whole(cls, value: Value) -> View:
        walk = coalesced(Stride(dim, size, 1) for dim, size in enumerate(value.shape))
        return cls(value, (0,) * value.ndim, walk, value.shape)

    def window(self, dim: int) -> tuple[Size, Size]:
        """The range that it touches on a dim of the base."""
        reach = sum((each.count - 1) * each.step for each in self.walk if each.dim == dim)
        return self.starts[dim], plain(self.starts[dim] + reach + 1)

    def shifted(self, dim: int, by: Size) -> View:
        return self._replace(
            starts=(*self.starts[:dim], plain(self.starts[dim] + by), *self.starts[dim + 1 :])
        )

    def within(self, piece: Value, dim: int, start: Size) -> View:
        """The same view, of a piece that holds all of it: the base from `start` on, or only that index."""
        view = self.shifted(dim, -start)._replace(base=piece)
        if piece.ndim == self.base.ndim:
            return view
        walk = tuple(each._replace(dim=each.dim - (each.dim > dim)) for each in self.walk)
        return view._replace(starts=view.starts[:dim] + view.starts[dim + 1 :], walk=walk)

    @property
    def strides(self) -> list[Size] | None:
        """In the base's memory. None where no strides can show these elements in this shape."""
        memory = coalesced(
            Stride(0, each.count, each.step * self.base.stride[each.dim]) for each in self.walk
        )
        groups = grouped(memory, self.shape)
        if groups is None or any(len(group) > 1 for group in groups):
            return None
        return [group[0].step if group else 1 for group in groups]


def divided(size: Size, by: Size) -> Size | None:
    """The quotient, where it is whole for every input."""
    if isinstance(size, int) and isinstance(by, int):
        return size // by if by and not size % by else None
    quotient = size / by
    return plain(quotient) if quotient.is_integer else None


def coalesced(strides: Iterable[Stride]) -> Walk:
    """The shortest form of a walk, so that equal walks compare equal."""
    walk: list[Stride] = []
    for dim, count, step in strides:
        if count == 1:
            continue
        if walk and walk[-1].dim == dim and walk[-1].step == count * step:
            count *= walk.pop().count
        walk.append(Stride(dim, plain(count), plain(step)))
    return tuple(walk)


def grouped(walk: Walk, sizes: Sequence[Size]) -> list[Walk] | None:
    """The loops that make up each size in turn. None where a size ends in the middle of a loop's round."""
    pending = list(reversed(walk))
    groups = []
    for size in sizes[:-1]:
        group = []
        while size != 1:
            if not pending:
                return None
            dim, count, step = pending.pop()
            if (rest := divided(size, count)) is None:
                if (inner := divided(count, size)) is None:
                    return None
                pending.append(Stride(dim, inner, step))
                count, step, rest = size, plain(step * inner), 1
            group.append(Stride(dim, count, step))
            size = rest
        groups.append(tuple(group))
    return [*groups, tuple(reversed(pending))] if sizes else []


class Views:
    """Each value as a view of itself and of the tensors that it was taken from, nearest first."""

    def __init__(self) -> None:
        self._known: dict[Value, dict[Value, View]] = {}
        self._cuts: dict[Op, dict[Value, tuple[int, Axis]]] = {}

    def of(self, value: Value) -> dict[Value, View]:
        unknown = []
        link: Value | None = value
        while link is not None and link not in self._known:
            unknown.append(link)
            link = source_of(link)
        for each in reversed(unknown):
            source = source_of(each)
            above = [] if source is None else self._known[source].values()
            found = [view for outer in above if (view := self.through(outer, each))]
            del found[_NEAREST_BASES:-1]
            self._known[each] = {view.base: view for view in (View.whole(each), *found)}
        return self._known[value]

    def through(self, view: View, result: Value) -> View | None:
        """What the op that made `result` makes of `view`, which stands for its input."""
        op = result.producer
        assert op is not None
        if op.name in CUTS:
            cut = self.cut(result)
            return None if cut is None else _cut(view, *cut, result.shape)
        if op.name in TRANSPOSES or op.name in _MOVES:
            if (groups := grouped(view.walk, view.shape)) is None:
                return None
            order = _moved(op) if op.name in _MOVES else permutation(op)
            view = view._replace(walk=coalesced(each for dim in order for each in groups[dim]))
        return view._replace(shape=result.shape)

    def cut(self, piece: Value) -> tuple[int, Axis] | None:
        """The dim of its source that a piece was cut from, and where."""
        op = piece.producer
        assert op is not None
        if op not in self._cuts:
            found = zip(op.outputs, [] if 0 in op.args["self"].shape else cuts(op), strict=False)
            self._cuts[op] = {output: cut for output, cut in found if not cut[1].is_dynamic}
        return self._cuts[op].get(piece)


def source_of(value: Value) -> Value | None:
    """The tensor whose elements this one only picks or rearranges.

    An op that writes in place counts too, so that a match can say that the write is what stops it.
    """
    op = value.producer
    source = None if op is None or op.opaque else op.args.get("self")
    if op is None or not isinstance(source, Value) or not (source.is_plain and value.is_plain):
        return None
    if op.writes:
        return source if source.storage == value.storage and source.shape == value.shape else None
    is_known = op.name in CUTS or op.name in _KEEP_THE_ORDER or op.name in TRANSPOSES or op.name in _MOVES
    return source if is_known and op.overload != "dtype" and source.dtype == value.dtype else None


def _cut(view: View, dim: int, axis: Axis, shape: tuple[Size, ...]) -> View | None:
    size, length = view.shape[dim], 1 if axis.length is None else axis.length
    if (axis.start, length) == (0, size):
        return view._replace(shape=shape)
    groups = grouped(view.walk, (prod(view.shape[:dim]), size, prod(view.shape[dim + 1 :])))
    if groups is None or not groups[1]:
        return None
    before, own, after = groups
    start, kept = axis.start, []
    # A dim that was flattened from several can be cut only where that leaves a box.
    for position, (base_dim, count, step) in enumerate(own):
        inner = prod(each.count for each in own[position + 1 :])
        first, rows = divided(start, inner), divided(length, inner)
        if first is not None and rows is not None and (inner == 1 or axis.step == 1):
            view = view.shifted(base_dim, first * step)
            kept = [Stride(base_dim, rows, step * axis.step), *own[position + 1 :]]
            break
        if not all(isinstance(each, int) for each in (start, length, inner, count)):
            return None
        row, start = divmod(start, inner)
        if start + (length - 1) * axis.step >= inner:
            return None
        view = view.shifted(base_dim, row * step)
    return view._replace(walk=coalesced((*before, *kept, *after)), shape=shape)


def _moved(op: Op) -> list[int]:
    ndim = op.output.ndim
    if not ndim:
        return []
    sources, targets = (
        [dim % ndim for dim in (given if isinstance(given, list) else [given])]
        for given in (op.args["source"], op.args["destination"])
    )
    placed = dict(zip(targets, sources, strict=True))
    others = (dim for dim in range(ndim) if dim not in sources)
    return [placed[dim] if dim in placed else next(others) for dim in range(ndim)]
