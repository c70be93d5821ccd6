"""All the pieces that a loop takes from a tensor: one view where they form a grid, else one index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd

from torchtidy.fx.base import Declined
from torchtidy.fx.editor import Editor
from torchtidy.fx.emitting import cast, on_device, permute, reshape
from torchtidy.graph.cuts import Axis
from torchtidy.graph.ops import Size, Value

from ..columns import Indexed
from .shapes import constant


@dataclass
class IndexSpread:
    """A view whose first dims tell the pieces apart, and for each of those dims, every lane's index in it."""

    view: Value
    indices: list[list[int] | Value]

    @property
    def piece_shape(self) -> tuple[Size, ...]:
        return self.view.shape[len(self.indices) :]

    @property
    def is_grid(self) -> bool:
        """Whether the lanes visit every place once, in row-major order."""
        known = [index for index in self.indices if isinstance(index, list)]
        if not known or len(known) < len(self.indices):
            return False
        places = product(*(range(size) for size in self.view.shape[: len(known)]))
        return all(place == next(places, None) for place in zip(*known, strict=True)) and not any(
            True for _ in places
        )

    def index_tensors(self, edit: Editor) -> list[Value]:
        device = self.view.device

        def copied(index: Value) -> Value:
            """The loop read plain numbers. Backward keeps this tensor, so nobody else may change it."""
            moved = cast(edit, on_device(edit, reshape(edit, index, index.shape[:1]), device), "int64")
            may_change = not edit.by_hand or edit.graph.writers(index, index.producer)
            return edit.call("clone", moved) if moved.storage == index.storage and may_change else moved

        return [
            constant(edit, index, "int64", device) if isinstance(index, list) else copied(index)
            for index in self.indices
        ]

    def gather(self, edit: Editor, count: int) -> Value:
        if not self.indices:
            return edit.call("expand", self.view, [count, *self.view.shape])
        if self.is_grid:
            return reshape(edit, self.view, (count, *self.piece_shape))
        indices = self.index_tensors(edit)
        if len(indices) == 1 and isinstance(self.indices[0], list):
            return edit.call("index_select", self.view, 0, indices[0])  # has the quicker backward
        return edit.call("index.Tensor", self.view, indices)


def spread(edit: Editor, source: Value, form: Indexed, read_indices: Mapping[int, Value]) -> IndexSpread:
    """`source` is the base of the pieces, or with `form.rows`, all their bases with the lanes first."""
    first = 0 if form.rows is None else 1
    varying = form.varying_dims
    indices: list[
        list[int] | Value | None
    ] = []  # for each dim of the view so far, from the last; None if in a piece
    view = source
    for dim in reversed(range(len(form.pieces[0].axes))):
        axis = form.pieces[0].axes[dim]
        if axis.is_dynamic:
            indices.append(read_indices[dim])
        elif dim in varying:
            view, positions = _cut_many(edit, view, dim + first, [piece.axes[dim] for piece in form.pieces])
            indices += [positions] if axis.length is None else [None, positions]
        elif axis.length is None:
            view = edit.call("select.int", view, dim + first, axis.start)
        else:
            view = _slice(edit, view, dim + first, axis)
            indices.append(None)
    if form.rows is not None:
        indices.append(form.rows)
    indices.reverse()
    indexed = {dim: index for dim, index in enumerate(indices) if index is not None}
    # The dim of the outermost loop is the last to change.
    order = sorted(indexed, key=lambda dim: -_first_change(indexed[dim]))
    rest = [dim for dim in range(view.ndim) if dim not in indexed]
    return IndexSpread(permute(edit, view, order + rest), [indexed[dim] for dim in order])


def _cut_many(edit: Editor, view: Value, dim: int, axes: Sequence[Axis]) -> tuple[Value, list[int]]:
    """Put one position for each piece at `dim`, followed by the piece's own dim if it keeps one."""
    _, length, step = axes[0]
    starts = [axis.start for axis in axes]
    if all(isinstance(size, int) for size in (*starts, length or 0)):
        low = min(starts)
        pitch = gcd(*(start - low for start in starts))
        positions = [(start - low) // pitch for start in starts]
    elif length is not None and step == 1 and all(start == at * length for at, start in enumerate(starts)):
        low, pitch, positions = 0, length, list(range(len(starts)))
    else:
        raise Declined("where the pieces lie depends on a dynamic size")
    count = max(positions) + 1
    if length is None and edit.by_hand and _needs_an_index(positions, view.shape[dim]):
        return view, starts
    if length is None:
        return _slice(edit, view, dim, Axis(low, count, pitch)), positions
    if step == 1 and pitch == length:
        view = _slice(edit, view, dim, Axis(low, count * length))
        return edit.call("unflatten.int", view, dim, [count, length]), positions
    extent = (length - 1) * step + 1
    windows = edit.call(
        "unfold", _slice(edit, view, dim, Axis(low, (count - 1) * pitch + extent)), dim, extent, pitch
    )
    windows = permute(edit, windows, [*range(dim + 1), view.ndim, *range(dim + 1, view.ndim)])
    return _slice(edit, windows, dim + 1, Axis(0, length, step)), positions


def _needs_an_index(positions: list[int], size: Size) -> bool:
    """Whether the lanes neither take their pieces in order nor go over the whole dim."""
    return positions != list(range(len(positions))) and len(set(positions)) != size


def _slice(edit: Editor, view: Value, dim: int, axis: Axis) -> Value:
    if axis == Axis(0, view.shape[dim]):
        return view
    assert axis.length is not None
    return edit.call(
        "slice.Tensor", view, dim, axis.start, axis.start + (axis.length - 1) * axis.step + 1, axis.step
    )


def _first_change(index: list[int] | Value) -> int:
    return (
        next((at for at, position in enumerate(index) if position != index[0]), 0)
        if isinstance(index, list)
        else 0
    )
