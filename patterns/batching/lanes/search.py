"""Finds repeated work whose iterations do not depend on one another.

One search serves loops over the rows of a tensor, the same ops on every chunk, and sibling linears. It starts
where the results end up (a join, writes into a tensor, or just many alike values) and reads back in columns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal

from torchtidy.graph.components import components
from torchtidy.graph.families import READS, SPLITS
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.pieces import indexing_ops
from torchtidy.graph.regions import in_order, is_view
from torchtidy.graph.similarity import Similarity, are_chained, are_in_layers

from ..columns import (
    Columns,
    Indexed,
    Joined,
    LaneColumn,
    Packed,
    Shared,
    Stacked,
    in_dependency_order,
)
from ..stores import Stores, find_stores

Kind = Literal["loop", "chunks", "linears"]

# Results that are handed back one by one gain less from batching than those that are joined.
_MIN_LOOSE_LANES = 4


class Lanes:
    """Work that can run once for all its iterations, unless `hazards` finds something in the way."""

    def __init__(
        self, similar: Similarity, joins: list[LaneColumn], stores: list[Stores], roots: list[LaneColumn]
    ) -> None:
        self.similar = similar
        self.joins = joins
        self.stores = stores
        self.roots = roots  # columns that nothing joins or stores
        self.columns = in_dependency_order([*joins, *(c for group in stores for c in group.children), *roots])
        work = [op for owner in (*self.columns, *stores) for op in owner.ops]  # type: ignore[attr-defined]
        self.body = in_order(work)  # without the indexing

    @cached_property
    def kind(self) -> Kind | None:
        """What the lanes run over. None for alike work on unrelated tensors, which is nobody's mistake."""
        if self.linears:
            return "linears"
        if not self.cuts or not self._does_more_than_regroup():
            return None
        return "chunks" if all(op.name in SPLITS for op in self.cuts) else "loop"

    @cached_property
    def count(self) -> int:
        """The iterations, of the innermost loop where they are nested."""
        return max(
            [len(column.items) for column in self.columns] + [len(group.lanes) for group in self.stores]
        )

    @cached_property
    def packs(self) -> list[Packed]:
        return list(dict.fromkeys(column.form for column in self.columns if isinstance(column.form, Packed)))

    @cached_property
    def stacks(self) -> list[LaneColumn]:
        return [column for column in self.columns if isinstance(column.form, Stacked)]

    @cached_property
    def linears(self) -> list[Packed]:
        """The packs that apply another weight in each lane."""
        return [pack for pack in self.packs if pack.layer and _are_siblings(pack.layer[1])]

    @cached_property
    def indexed(self) -> list[tuple[Indexed, list[Value]]]:
        """What is read or written piece by piece, with the pieces as values."""
        found = [
            (column.form, list(column.items)) for column in self.columns if isinstance(column.form, Indexed)
        ]
        return found + [(group.target, group.views) for group in self.stores]

    @cached_property
    def cuts(self) -> list[Op]:
        """The last op of each piece that differs from lane to lane."""
        views = (view for form, views in self.indexed if form.varying_dims for view in views)
        ops = (_cutting_op(view, self.similar) for view in views if view in self.similar.pieces)
        return in_order(ops)

    @cached_property
    def indexing(self) -> set[Op]:
        pieces = self.similar.pieces
        views = {view for _, views in self.indexed for view in views if view in pieces}
        return {op for view in views for op in indexing_ops(view, pieces[view])}

    @cached_property
    def ops(self) -> list[Op]:
        shared = (column for column in self.columns if isinstance(column.form, Shared))
        return in_order([*self.body, *self.indexing, *_recomputation(shared)])

    @cached_property
    def leaves(self) -> list[Value]:
        """The tensors that the batched work reads as they are."""
        leaves: list[Value] = []
        for column in self.columns:
            if isinstance(column.form, Stacked):
                leaves += column.items
            elif isinstance(column.form, Shared) and isinstance(column.first, Value):
                leaves.append(column.first)
        return leaves

    @cached_property
    def loose(self) -> dict[Value, Op | None]:
        """Results that are also needed one by one, each with the first op that needs it."""
        own = {*self.body, *self.indexing}
        needed: dict[Value, Op | None] = {}
        passing: set[Op] = set()  # of our own ops, those that stay because what they pass on is needed
        for op in reversed(in_order(own)):
            passes_on = op.name in READS or is_view(op)
            # A recording cannot tell what is kept, but a result that no op reads was computed for Python.
            is_kept = self.similar.graph.recorded and not (
                passes_on or any(each.users for each in op.outputs)
            )
            for value in op.outputs:
                users = [user for user in value.users if user not in own or user in passing]
                if users or value.escapes or is_kept:
                    needed[value] = users[0] if users else None
                    passing.update([op] if passes_on else [])
        ends = {column.first for column in self.joins}
        computed = {op for column in self.columns for op in column.ops if not is_view(op)}
        return {
            value: user for value, user in needed.items() if value.producer in computed and value not in ends
        }

    @cached_property
    def loose_columns(self) -> list[LaneColumn]:
        return [
            column
            for column in self.columns
            if isinstance(column.form, (Packed, Joined))
            and any(value in self.loose for value in column.items)
        ]

    @cached_property
    def watched(self) -> list[LaneColumn]:
        """The stacked operands whose gradient has to stay None where their lane's result goes unused."""
        if not any(value.requires_grad for value in self.loose):
            return []
        return [column for column in self.stacks if column.first.requires_grad]

    def ready_at(self, column: LaneColumn) -> Op:
        """The op of the body before which a loose column is computed: as late as its first user allows."""
        users = (self.loose.get(value) for value in column.items)
        limit = min((user.index for user in users if user), default=len(self.similar.graph.ops))
        return max((op for op in column.ops if op.index < limit), key=lambda op: op.index)

    def _does_more_than_regroup(self) -> bool:
        """Pieces that are only reshaped and joined again belong to `split-cat`."""
        if self.stores or any(not is_view(pack.ops[0]) for pack in self.packs):
            return True
        forms = [column.form for column in self.columns]
        summed = any(isinstance(form, Joined) and form.joins[0].how == "sum" for form in forms)
        return summed or any(form.indices or _overlap(form) for form, _ in self.indexed)


def find_lanes(graph: Graph) -> list[Lanes]:
    columns = Columns(graph.shared(Similarity))
    similar = columns.similar
    found: list[Lanes] = []
    covered: set[Op] = set()
    rejected: set[Op] = set()

    def consider(lanes: Lanes) -> None:
        if lanes.kind is None or _feeds_recurrence(lanes):
            rejected.update(lanes.body)
        else:
            found.append(lanes)
            covered.update(lanes.body)

    for group in find_stores(columns):
        consider(Lanes(similar, [], [group], []))
    for result in columns.joins:  # last first, so that an outer loop takes in its inner ones
        if result.producer not in covered:
            consider(Lanes(similar, [columns.of_join(result)], [], []))
    rejected.clear()
    for values in _alike_results(similar):
        left = [value for value in values if value.producer not in covered and value.producer not in rejected]
        if len(left) >= _MIN_LOOSE_LANES:
            consider(Lanes(similar, [], [], [columns.of(left)]))
    return sorted(_merged(found), key=lambda lanes: lanes.body[0].index)


def lanes_of_kind(graph: Graph, wanted: Kind) -> list[Lanes]:
    return [lanes for lanes in graph.shared(find_lanes) if lanes.kind == wanted]


def _alike_results(similar: Similarity) -> list[list[Value]]:
    """Groups of alike values, each before those that it is computed from."""
    groups = defaultdict(list)
    for op in similar.graph.ops:
        # Copies that were batched would need a copy each when they are handed out.
        if op.phase == "forward" and op.name != "clone" and not is_view(op) and similar.can_batch(op):
            for value in op.outputs:
                if similar.graph.recorded or value.escapes or value.users:
                    groups[similar.group[value]].append(value)
    return [values for _, values in sorted(groups.items(), reverse=True) if len(values) >= _MIN_LOOSE_LANES]


def _feeds_recurrence(lanes: Lanes) -> bool:
    is_fed = are_in_layers if lanes.kind == "linears" else are_chained
    return bool(lanes.roots) and is_fed(lanes.roots[0].items, lanes.similar)


def _merged(found: list[Lanes]) -> Iterator[Lanes]:
    """Join the matches that share work, so that it is done once."""
    for parts in components(found, lambda lanes: lanes.body):
        if len(parts) == 1:
            yield parts[0]
        else:
            yield Lanes(
                parts[0].similar,
                [column for part in parts for column in part.joins],
                [group for part in parts for group in part.stores],
                [column for part in parts for column in part.roots],
            )


def _are_siblings(weights: LaneColumn) -> bool:
    while isinstance(weights.form, Packed) and is_view(weights.form.ops[0]):
        weights = weights.children[0]
    return isinstance(weights.form, Stacked) and all(weight.producer is None for weight in weights.items)


def _cutting_op(view: Value, similar: Similarity) -> Op:
    """The op that makes a piece, passing over the full slices that `x[i, :]` adds."""
    ops = list(indexing_ops(view, similar.pieces[view]))
    return next((op for op in ops if op.name != "slice" or op.output.shape != op.args["self"].shape), ops[0])


def _overlap(form: Indexed) -> bool:
    """Whether the pieces are sliding windows."""
    for dim in form.varying_dims:
        first, second = (piece.axes[dim] for piece in form.pieces[:2])
        if isinstance(first.length, int) and isinstance(first.start, int) and isinstance(second.start, int):
            return bool(0 < second.start - first.start < first.length * first.step)
    return False


def _recomputation(shared: Iterable[LaneColumn]) -> set[Op]:
    """The ops with which each lane computes anew what is the same in all of them."""
    ops: set[Op] = set()
    pairs = [
        (column.first, item) for column in shared if isinstance(column.first, Value) for item in column.items
    ]
    while pairs:
        first, other = pairs.pop()
        if other is not first and first.producer and other.producer and other.producer not in ops:
            ops.update((first.producer, other.producer))
            pairs += zip(first.producer.inputs, other.producer.inputs, strict=True)
    return ops
