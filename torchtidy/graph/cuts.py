"""What each op that indexes, slices or splits takes of its input, also under dynamic shapes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from torchtidy.graph.families import READS, SPLITS, dim_of
from torchtidy.graph.ops import Op, Size, Value

_OPEN_END = 2**62


class Axis(NamedTuple):
    """What a cut takes of one dim."""

    start: Any  # a size, or the 0-d tensor that the index was read from
    length: Size | None  # None where the dim is indexed away
    step: int = 1

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.start, Value)


def cuts(op: Op) -> list[tuple[int, Axis]]:
    """For each output of one of `CUTS`, the dim that it cuts, and how. Empty where that cannot be told."""
    source = op.args["self"]
    if not source.ndim or not op.outputs:
        return []
    dim = dim_of(op)
    if op.name == "unbind":
        return [(dim, Axis(position, None)) for position in range(len(op.outputs))]
    if op.name not in SPLITS:
        axis = _one_cut(op, dim)
        return [] if axis is None or axis.length == 0 else [(dim, axis)]
    lengths = [output.shape[dim] for output in op.outputs]
    # At falling indices the pieces overlap. All others tile the dim, even if symbolic sizes do not show it.
    if len(op.inputs) > 1 or ("indices" in op.args and sum(lengths) != source.shape[dim]):
        return []
    return [
        (dim, Axis(plain(start), n)) for start, n in zip(accumulate([0, *lengths]), lengths, strict=False)
    ]


def _one_cut(op: Op, dim: int) -> Axis | None:
    size, step, end = op.args["self"].shape[dim], op.args.get("step", 1), op.args.get("end", 0)
    start = op.args["index" if op.name == "select" else "start"] or 0
    length = None if op.name == "select" else op.output.shape[dim]
    if length is None and isinstance(start, Value):
        read = start.producer
        return Axis(read.inputs[0], None) if read and read.name in READS else None
    if isinstance(start, int) and isinstance(step, int) and (start >= 0 or isinstance(size, int)):
        return Axis(start if start >= 0 else max(start + size, 0), length, step)
    if length is None or len(op.inputs) > 1 or step != 1:
        return None
    if end is None or at_most(_OPEN_END, end):
        return Axis(plain(size - length), length)
    return Axis(start, length) if at_most(0, start) else None


def path(value: Value, base: Value) -> Iterator[Op]:
    """The ops that lead from a base to its view, last first."""
    while value is not base and value.producer is not None:
        yield value.producer
        value = value.producer.args["self"]


def plain(size: Size) -> Size:
    """A symbolic size that is constant, as an int."""
    return int(size) if getattr(size, "is_Integer", False) else size


def at_most(low: Size, high: Size) -> bool:
    """Whether `low <= high` for every input."""
    room = plain(high - low)
    return room >= 0 if isinstance(room, int) else bool(room.is_nonnegative)
