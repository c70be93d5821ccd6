"""Rewrites one set of lanes."""

from collections.abc import Callable, Iterator
from functools import partial

from torchtidy.fx.base import Declined, NotFaster
from torchtidy.fx.editor import Editor
from torchtidy.fx.emitting import cast, expand, on_device, reshape
from torchtidy.graph.layout import same_strides
from torchtidy.graph.ops import Op, Value

from ..columns import Indexed, Joined, LaneColumn
from ..lanes.cost import lane_cost
from ..lanes.hazards import find_hazard, place_of
from ..lanes.numerics import find_doubt, is_exact, random_op
from ..lanes.search import Lanes
from ..stores import Stores
from .backward import UNUSED_RESULT, require_all_used, require_one_backward
from .emitter import Emitter
from .indexing import IndexSpread
from .runtime import join_watched, part_watched
from .shapes import Batch, aligned, constant, summed


def batch_lanes(lanes: Lanes, edit: Editor) -> None:
    """Emit the batched work, unless something is in its way or it would not pay."""
    if hazard := find_hazard(lanes):
        raise Declined(hazard.reason)
    cost = lane_cost(lanes)
    if cost.objection and not edit.by_hand:
        raise NotFaster(cost.objection)
    if doubt := find_doubt(lanes):
        edit.may_differ(doubt)
    if _bypasses_a_result(lanes, edit):
        raise Declined("a result is both handed out and used in the loop, and would lose that gradient")
    require_one_backward(edit, (pack.ops for pack in lanes.packs))
    if (draw := random_op(lanes)) and not edit.allow_random:
        edit.may_differ(f"`{draw.name}` would draw other random numbers", "; allow_random=True permits that")
    if not is_exact(lanes):
        edit.inexact()
    rewrite = _Rewrite(lanes, edit)
    rewrite.run()
    vmapped = ", ".join(dict.fromkeys(rewrite.emitter.vmapped))
    edit.note(f"{lanes.count} iterations run as one" + (f", with vmap for {vmapped}" if vmapped else ""))
    can_measure = draw is None and lanes.body[0].output.device != "meta"
    needs_copies = not edit.returned.isdisjoint(lanes.loose)
    if can_measure and (vmapped or needs_copies or not cost.is_sure_gain):
        edit.require_faster()


def _bypasses_a_result(lanes: Lanes, edit: Editor) -> bool:
    """Whoever holds a tensor may hook it or ask for its gradient, which batched users would pass by."""
    own, ends = {*lanes.body, *lanes.indexing}, {column.first for column in lanes.joins}
    return any(
        value in edit.returned or any(user.opaque for user in value.users)
        for op in own
        for value in op.outputs
        if value.requires_grad and value not in ends and not own.isdisjoint(value.users)
    )


class _Rewrite:
    def __init__(self, lanes: Lanes, edit: Editor) -> None:
        self.lanes, self.edit = lanes, edit
        self.emitter = Emitter(edit)
        self._done: set[Value] = set()

    def run(self) -> None:
        for anchor, emit in sorted(self._ends(), key=lambda end: end[0].index):
            self.edit.before(anchor)
            emit()
        for op in self.lanes.body:
            if op.writes or op.random:
                self.edit.erase(op)
        self._erase_indexing()

    def _erase_indexing(self) -> None:
        """It would go by itself, but not before the same selects had been turned into an `unbind` too."""
        dead = self.edit.edits.dead()
        # Where the result of a write is read, the piece that was written stands for it.
        needed = [
            op
            for group in self.lanes.stores
            for op in group.ops
            if op.writes and (op.output.escapes or not dead.issuperset(op.output.users))
        ]
        for op in needed:
            sources = {value.producer for value in op.inputs if value.producer in dead}
            dead -= sources
            needed += filter(None, sources)
        for op in dead & self.lanes.indexing:
            self.edit.erase(op)

    def _ends(self) -> Iterator[tuple[Op, Callable[[], None]]]:
        for column in self.lanes.loose_columns:
            yield self.lanes.ready_at(column), partial(self._hand_out, column)
        for column in self.lanes.joins:
            yield column.ops[-1], partial(self._join, column)
        for group in self.lanes.stores:
            yield max(group.ops, key=lambda op: op.index), partial(self._store, group)

    def _join(self, column: LaneColumn) -> None:
        assert isinstance(column.form, Joined)
        self.emitter.prepare(column.children)
        old, new = column.first, self.emitter.join(column.form, ())
        if new.shape == old.shape and not same_strides(old, new):
            # The join was a copy too, and what follows was written for its layout.
            new = self.edit.call("contiguous", new)
        self.edit.replace(old, new)

    def _hand_out(self, column: LaneColumn) -> None:
        witness = self._watch_operands()
        self.emitter.prepare([column])
        batch = self.emitter.batches[column].value
        if witness is not None and batch.requires_grad:
            results = self.edit.function(part_watched, batch, witness)
        else:
            results = self.edit.call_many("unbind.int", batch)
        for old, new in zip(column.items, results, strict=True):
            if old in self.lanes.loose and old not in self._done:
                self._done.add(old)
                self.edit.replace(old, new)

    def _watch_operands(self) -> Value | None:
        """Results handed out one by one may go unused, and their own operands then get no gradient."""
        lanes, stacks = self.lanes, self.lanes.watched
        if not stacks:
            return None
        if self.edit.by_hand:
            require_all_used(self.edit, lanes.loose)
            return None
        reordered = any(
            isinstance(column.form, Indexed) and column.form.rows not in (None, list(range(lanes.count)))
            for column in lanes.columns
        )
        one_to_one = all(len(column.items) == lanes.count for column in (*stacks, *lanes.loose_columns))
        if len(lanes.loose_columns) + len(lanes.joins) + len(lanes.stores) > 1 or reordered or not one_to_one:
            raise Declined(UNUSED_RESULT)
        *values, witness = self.edit.function(join_watched, *(list(column.items) for column in stacks))
        self.emitter.batches.update(zip(stacks, map(Batch, values), strict=True))
        return witness

    def _store(self, group: Stores) -> None:
        edit, base = self.edit, group.target.pieces[0].base
        self.emitter.prepare(group.children)
        source = self.emitter.operand(group.source, base)
        if isinstance(source, Batch) and source.value.storage == base.storage:
            source = Batch(edit.call("clone", source.value))
        target = self.emitter.spread(group.target, base)
        # An assignment through two indices reads better than a copy that names their ranges.
        is_indexed = edit.by_hand and len(target.indices) > 1 and group.update == "copy_"
        if target.is_grid and not is_indexed:
            self._update(group.update, target, source)
        elif group.update == "copy_":
            self._scatter(group, target, source)
        elif group.update in ("add_", "sub_"):
            self._accumulate(group, target, source)
        else:
            raise Declined("the loop scales pieces that do not form a grid")

    def _update(self, update: str, target: IndexSpread, source: Batch | Value | float) -> None:
        if isinstance(source, Batch):
            grid = target.view.shape[: len(target.indices)]
            padding = [1] * (len(target.piece_shape) - len(source.shape))
            source = reshape(self.edit, source.value, (*grid, *padding, *source.shape))
            source = on_device(self.edit, source, target.view.device)
        if update != "copy_":
            self.edit.call(f"{update}.Tensor", target.view, source)
        else:
            self.edit.call("copy_" if isinstance(source, Value) else "fill_.Scalar", target.view, source)

    def _scatter(self, group: Stores, target: IndexSpread, source: Batch | Value | float) -> None:
        if not target.indices:
            raise Declined("each iteration overwrites the same elements")
        values = self._values(source, target)
        if not group.target.indices:
            dims = group.target.varying_dims
            kept = list({place_of(piece, dims): at for at, piece in enumerate(group.target.pieces)}.values())
            if len(kept) < len(group.lanes):
                target = IndexSpread(target.view, [[index[at] for at in kept] for index in target.indices])  # type: ignore[index]
                if isinstance(source, Batch):
                    values = self.edit.call(
                        "index_select", values, 0, constant(self.edit, kept, "int64", values.device)
                    )
        self.edit.call("index_put_", target.view, target.index_tensors(self.edit), values)

    def _accumulate(self, group: Stores, target: IndexSpread, source: Batch | Value | float) -> None:
        edit, values = self.edit, self._values(source, target)
        if group.update == "sub_":
            values = edit.call("neg", values)
        if target.indices:
            edit.call("index_put_", target.view, target.index_tensors(edit), values, True)
            return
        if not isinstance(source, Batch):
            values = expand(edit, values, (len(group.lanes), *values.shape))
        edit.call("add_.Tensor", target.view, summed(edit, values, 0))

    def _values(self, source: Batch | Value | float, target: IndexSpread) -> Value:
        """The source in the target's dtype and on its device, as `index_put_` wants it."""
        view = target.view
        if isinstance(source, Batch):
            source = aligned(self.edit, source, len(target.piece_shape))
        if not isinstance(source, Value):
            return constant(self.edit, source, view.dtype, view.device)
        return cast(self.edit, on_device(self.edit, source, view.device), view.dtype)
