"""Indexed parts of tensors: `x[i][:, 2:4]` as one index into `x`, however it was spelled."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from torchtidy.graph.ops import Graph, Op, Size, Value

SPLITS = frozenset(
    {"split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk", "hsplit", "vsplit"}
)
READS = frozenset({"item", "_local_scalar_dense"})


class Axis(NamedTuple):
    """What a piece takes of one dim of its base."""

    start: Any  # a size, or the 0-d tensor that the index was read from
    length: Size | None  # None where the dim is indexed away
    step: int = 1

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.start, Value)


class Piece(NamedTuple):
    base: Value
    axes: tuple[Axis, ...]  # one for each dim of the base


def whole(value: Value) -> Piece:
    return Piece(value, tuple(Axis(0, size) for size in value.shape))


def find_pieces(graph: Graph) -> dict[Value, Piece]:
    pieces: dict[Value, Piece] = {}
    for op in graph.named("select", "slice", "narrow", "unbind", *SPLITS):
        source = op.args.get("self")
        if op.opaque or not isinstance(source, Value) or not source.is_plain:
            continue
        # A view taken under another grad mode is not the same thing to autograd as its base.
        continues = source in pieces and source.producer and source.producer.grad_enabled == op.grad_enabled
        outer = pieces[source] if continues else whole(source)
        for output, (dim, axis) in zip(op.outputs, cuts(op), strict=False):
            pieces[output] = _compose(outer, dim, axis) or _put(whole(source), dim, axis)
    return pieces


def cuts(op: Op) -> list[tuple[int, Axis]]:
    """For each output, the dim of the op's input that it cuts, and how. Empty where that cannot be told."""
    source = op.args["self"]
    if not source.ndim or not op.outputs:
        return []
    dim = op.args.get("dim", int(op.name == "hsplit")) % source.ndim
    size = source.shape[dim]
    if op.name == "unbind":
        return [(dim, Axis(position, None)) for position in range(len(op.outputs))]
    if op.name in SPLITS:
        lengths = [output.shape[dim] for output in op.outputs]
        if sum(lengths) != size:  # `tensor_split` at falling indices gives overlapping pieces
            return []
        return [(dim, Axis(*cut)) for cut in zip(accumulate([0, *lengths]), lengths, strict=False)]
    start = op.args["index" if op.name == "select" else "start"] or 0
    if op.name == "select" and isinstance(start, Value):
        read = start.producer
        return [(dim, Axis(read.inputs[0], None))] if read and read.name in READS else []
    step = op.args.get("step", 1)
    if not isinstance(start, int) or not isinstance(step, int):
        return []
    if start < 0:
        if not isinstance(size, int):
            return []
        start = max(start + size, 0)
    if op.name == "select":
        return [(dim, Axis(start, None))]
    return [(dim, Axis(start, op.output.shape[dim], step))] if op.output.shape[dim] != 0 else []


def indexing_ops(value: Value, piece: Piece) -> Iterator[Op]:
    """The ops that cut `value` from its base, last first, with those that read its indices."""
    while value is not piece.base and (op := value.producer) is not None:
        yield op
        index = op.args.get("index")
        if isinstance(index, Value) and index.producer is not None:
            yield index.producer
        value = op.args["self"]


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
