"""What stands in the way of running all lanes at once, although their dataflow is independent: memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple

from torchtidy.graph.families import READS
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.pieces import Piece, are_apart, whole
from torchtidy.graph.regions import is_view, maker_of

from ..columns import Shared
from ..stores import Stores
from .search import Lanes


class Hazard(NamedTuple):
    reason: str
    carried: bool = False  # an iteration depends on an earlier one, so no edit batches them either


def find_hazard(lanes: Lanes) -> Hazard | None:
    return next(_hazards(lanes), None)


def place_of(piece: Piece, dims: list[int]) -> Hashable:
    """Where a piece lies in those of the dims whose index is known."""
    return tuple(piece.axes[dim] for dim in dims if not piece.axes[dim].is_dynamic)


def _hazards(lanes: Lanes) -> Iterator[Hazard]:
    for group in lanes.stores:
        yield from _interference(group, lanes)
        yield from _collisions(group)
    yield from _changing_inputs(lanes)
    computed = {op for column in lanes.columns if column not in lanes.joins for op in column.ops}
    if any(maker_of(leaf) in computed for leaf in lanes.leaves):
        yield Hazard("the iterations share a result that one of them computes")


def _changing_inputs(lanes: Lanes) -> Iterator[Hazard]:
    """Batching moves every read, so what is read has to stay as it is."""
    graph, body = lanes.similar.graph, set(lanes.body)
    made = {value.storage for op in body if not is_view(op) and not op.writes for value in op.outputs}
    reads: dict[int, list[tuple[Op, Value]]] = defaultdict(list)
    for op in lanes.ops:
        if op in body or (op.name in READS and op in lanes.indexing):
            for value in op.inputs:
                if value.storage not in made:
                    reads[value.storage].append((op, value))
    early = [lanes.ready_at(column) for column in lanes.loose_columns]
    for uses in reads.values():
        first, value = uses[0]
        since = min([first, *early], key=lambda op: op.index)
        writers = [op for op in graph.writers(value, since, lanes.body[-1]) if op not in body]
        written = [target for op in writers for target in op.inputs if target.storage == value.storage]
        if writers and not are_apart(_pieces([read for _, read in uses], lanes), _pieces(written, lanes)):
            yield Hazard(
                f"`{writers[0].name}` may change a tensor while the iterations read it", carried=True
            )


def _interference(group: Stores, lanes: Lanes) -> Iterator[Hazard]:
    """All writes move to the last one, so nothing may look at their target in between."""
    own, body, targets = set(group.ops), set(lanes.body), group.target.pieces
    first, last = min(op.index for op in own), max(op.index for op in own)
    storage = targets[0].base.storage
    inside = [
        (lane.ops[0], lane.source)
        for lane in group.lanes
        if isinstance(lane.source, Value) and lane.source.storage == storage
    ]
    outside: list[Value] = []
    for alias in lanes.similar.graph.aliases(targets[0].base):
        for op in alias.users:
            if op in own or is_view(op):
                continue
            if op in body and alias not in op.writes:
                inside.append((op, alias))
            elif first < op.index < last:
                outside.append(alias)
    if inside and not are_apart(targets, _pieces([value for _, value in inside], lanes)):
        if not _reads_come_first(group, inside, lanes):
            yield Hazard("an iteration reads what an earlier one wrote", carried=True)
        if len(lanes.stores) > 1 or lanes.joins or lanes.loose:
            yield Hazard("the loop overwrites what it reads, and has other results too")
    if outside and not are_apart(targets, _pieces(outside, lanes)):
        yield Hazard("the tensor that the loop fills is also used while it is being filled", carried=True)


def _reads_come_first(group: Stores, reads: list[tuple[Op, Value]], lanes: Lanes) -> bool:
    """Whether each element is read only before it is written, as in `x[i] = f(x[i])`."""
    dims, model = group.target.varying_dims, group.target.pieces[0]
    if group.target.indices:
        return False
    written_at = {place_of(lane.target, dims): lane.ops[0].index for lane in reversed(group.lanes)}
    for op, value in reads:
        piece = lanes.similar.pieces.get(value)
        if piece is None or piece.base is not model.base or any(piece.axes[dim].is_dynamic for dim in dims):
            return False
        place = place_of(piece, dims)
        single = all(piece.axes[dim].length is None is model.axes[dim].length for dim in dims)
        if written_at[place] < op.index if place in written_at else not single:
            return False
    return True


def _collisions(group: Stores) -> Iterator[Hazard]:
    """Writes to one element keep their order only where it does not matter."""
    pieces, dims = group.target.pieces, group.target.varying_dims
    base = pieces[0].base
    if any(stride == 0 and size != 1 for size, stride in zip(base.shape, base.stride, strict=True)):
        yield Hazard("the loop writes to an expanded tensor")
    if any(_windows_overlap(pieces, dim) for dim in dims):
        yield Hazard("the loop writes to slices that may overlap")
    if group.update in ("add_", "sub_") or len({place_of(piece, dims) for piece in pieces}) == len(pieces):
        return
    sources = group.source.items
    needs_grad = base.requires_grad or any(isinstance(item, Value) and item.requires_grad for item in sources)
    if group.update != "copy_":
        yield Hazard("the loop may scale one element several times")
    elif group.target.indices:
        if needs_grad or not isinstance(group.source.form, Shared):
            yield Hazard("indices read from a tensor may repeat, and then the last write has to win")
    elif needs_grad:
        last = {place_of(lane.target, dims): lane.source for lane in group.lanes}
        if any(last[place_of(lane.target, dims)] is not lane.source for lane in group.lanes):
            yield Hazard("the loop overwrites results that need gradients")


def _windows_overlap(pieces: list[Piece], dim: int) -> bool:
    _, length, step = pieces[0].axes[dim]
    if length is None:
        return False
    starts = {piece.axes[dim].start for piece in pieces}
    if not all(isinstance(size, int) for size in (length, *starts)):
        return True
    return any(after - before <= (length - 1) * step for before, after in pairwise(sorted(starts)))


def _pieces(values: list[Value], lanes: Lanes) -> list[Piece]:
    return [lanes.similar.pieces.get(value) or whole(value) for value in values]
