"""Indexed parts of tensors: `x[i][:, 2:4]` as one index into `x`, however it was written."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchtidy.graph.cuts import Axis, cuts, path
from torchtidy.graph.families import CUTS
from torchtidy.graph.ops import Graph, Op, Value


class Piece(NamedTuple):
    base: Value
    axes: tuple[Axis, ...]  # one for each dim of the base


def whole(value: Value) -> Piece:
    return Piece(value, tuple(Axis(0, size) for size in value.shape))


def find_pieces(graph: Graph) -> dict[Value, Piece]:
    pieces: dict[Value, Piece] = {}
    for op in graph.named(*CUTS):
        source = op.args.get("self")
        if op.opaque or not isinstance(source, Value) or not source.is_plain:
            continue
        # A view taken under another grad mode is not the same thing to autograd as its base.
        continues = source in pieces and source.producer and source.producer.grad_enabled == op.grad_enabled
        outer = pieces[source] if continues else whole(source)
        for output, (dim, axis) in zip(op.outputs, cuts(op), strict=False):
            pieces[output] = _compose(outer, dim, axis) or _put(whole(source), dim, axis)
    return pieces


def indexing_ops(value: Value, piece: Piece) -> Iterator[Op]:
    """The ops that cut `value` from its base, last first, with those that read its indices."""
    for op in path(value, piece.base):
        yield op
        index = op.args.get("index")
        if isinstance(index, Value) and index.producer is not None:
            yield index.producer


def are_apart(first: list[Piece], second: list[Piece]) -> bool:
    """Whether some dim shows that no piece of one list shares an element with a piece of the other."""
    base = first[0].base
    if any(piece.base is not base for piece in (*first, *second)):
        return False
    for dim in range(base.ndim):
        ours, theirs = _positions(first, dim), _positions(second, dim)
        if ours is not None and theirs is not None and ours.isdisjoint(theirs):
            return True
    return False


def _positions(pieces: list[Piece], dim: int) -> set[int] | None:
    positions: set[int] = set()
    for start, length, step in {piece.axes[dim] for piece in pieces}:
        count = 1 if length is None else length
        if not (isinstance(start, int) and isinstance(count, int)):
            return None
        positions.update(range(start, start + count * step, step))
    return positions


def _compose(outer: Piece, dim: int, inner: Axis) -> Piece | None:
    base_dim = [position for position, axis in enumerate(outer.axes) if axis.length is not None][dim]
    around = outer.axes[base_dim]
    if inner.is_dynamic:
        # The index may be negative, and then counts from the end of the slice.
        return _put(outer, base_dim, inner) if around == Axis(0, outer.base.shape[base_dim]) else None
    step = 1 if inner.length is None else around.step * inner.step
    return _put(outer, base_dim, Axis(around.start + inner.start * around.step, inner.length, step))


def _put(piece: Piece, dim: int, axis: Axis) -> Piece:
    return Piece(piece.base, (*piece.axes[:dim], axis, *piece.axes[dim + 1 :]))
