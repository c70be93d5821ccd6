"""Loops that write into a tensor: `out[i] = y`, `counts[a[i], b[i]] += 1`, `x[i].mul_(2)`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torchtidy.graph.ops import Op, Value
from torchtidy.graph.pieces import Piece, whole
from torchtidy.graph.regions import kind, sole_reader
from torchtidy.graph.similarity import Similarity

from .columns import Columns, Indexed, LaneColumn
from .joins import MIN_LANES

# How each op changes its target. The names are those of the ops that do it for all lanes at once.
_UPDATES = {"copy_": "copy_", "fill_": "copy_", "zero_": "copy_"} | {
    name: name for name in ("add_", "sub_", "mul_", "div_")
}


@dataclass(eq=False)
class Store:
    """One lane's write."""

    update: str
    target: Piece
    source: Any  # a value or a number
    ops: list[Op]  # the write itself is the first
    views: list[Value]  # the target, each time that it was cut out


@dataclass(eq=False)
class Stores:
    """The same write in every lane."""

    lanes: list[Store]
    target: Indexed
    source: LaneColumn

    @property
    def update(self) -> str:
        return self.lanes[0].update

    @property
    def ops(self) -> list[Op]:
        return [op for lane in self.lanes for op in lane.ops]

    @property
    def views(self) -> list[Value]:
        return [view for lane in self.lanes for view in lane.views]

    @property
    def children(self) -> list[LaneColumn]:
        return [*self.target.indices.values(), self.source]


def find_stores(columns: Columns) -> list[Stores]:
    similar = columns.similar
    made: dict[Value, Store] = {}
    groups: dict[Hashable, list[Store]] = defaultdict(list)
    for op in similar.graph.named(*_UPDATES):
        store = _store(op, similar, made)
        if store is None:
            continue
        earlier = made.get(store.source) if isinstance(store.source, Value) else None
        if earlier and store.update == "copy_" and _same_place(earlier.target, store.target, similar):
            # Python ends `x[i] += y` by assigning x[i] to itself.
            earlier.ops.append(op)
            earlier.views += store.views
            continue
        made[op.output] = store
        axes = tuple(
            (axis.length, axis.step, similar.group[axis.start] if axis.is_dynamic else None)
            for axis in store.target.axes
        )
        groups[store.update, store.target.base, axes].append(store)
    return [
        Stores(
            lanes,
            columns.of_pieces([lane.target for lane in lanes]),
            columns.of(lane.source for lane in lanes),
        )
        for group in groups.values()
        for lanes in _by_source(group, similar)
        if len(lanes) >= MIN_LANES
    ]


def _by_source(stores: list[Store], similar: Similarity) -> list[list[Store]]:
    """Those with alike sources. The rest, such as a recurrence's states, can still be stacked by shape."""
    alike, rest = defaultdict(list), defaultdict(list)
    for store in stores:
        alike[similar.group.get(store.source, type(store.source))].append(store)
    for store in stores:
        source = store.source
        if isinstance(source, Value) and len(alike[similar.group[source]]) < MIN_LANES:
            rest[source.shape, source.dtype, source.device].append(store)
    return [*alike.values(), *rest.values()]


def _store(op: Op, similar: Similarity, made: dict[Value, Store]) -> Store | None:
    view, *rest = op.args.values()
    if (
        op.phase != "forward"
        or op.opaque
        or not op.outputs
        or not view.is_plain
        or similar.is_functional(view)
    ):
        return None
    if op.args.get("alpha", 1) != 1 or op.args.get("rounding_mode") is not None:
        return None
    target = made[view].target if view in made else similar.pieces.get(view, whole(view))
    store = Store(_UPDATES[op.name], target, rest[0] if rest else 0, [op], [] if view in made else [view])
    if isinstance(store.source, Value) and (store.source.is_number or not store.source.is_plain):
        return None
    if op.name == "copy_":
        _read_as_addition(store, similar)
    return store


def _read_as_addition(store: Store, similar: Similarity) -> None:
    """Turn `x[i] = x[i] + y` into `x[i] += y`, which bears repeated indices."""
    total = store.source
    addition = total.producer if isinstance(total, Value) else None
    if addition is None or addition.name not in ("add", "sub") or addition.args.get("alpha") != 1:
        return
    old, view = addition.args["self"], store.ops[0].args["self"]
    if sole_reader(total) is not store.ops[0] or (total.shape, total.dtype) != (view.shape, view.dtype):
        return
    unchanged = not similar.graph.writers(view, addition, store.ops[0])
    if unchanged and old in similar.pieces and _same_place(similar.pieces[old], store.target, similar):
        store.update, store.source = kind(addition) + "_", addition.args["other"]
        store.ops.append(addition)
        store.views.append(old)


def _same_place(first: Piece, second: Piece, similar: Similarity) -> bool:
    def place(piece: Piece) -> list[Hashable]:
        return [("read", similar.first_equal[axis.start]) if axis.is_dynamic else axis for axis in piece.axes]

    return first.base is second.base and place(first) == place(second)
