"""Whether one value can stand in for another without anyone being able to tell."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from torch.fx.node import map_aggregate

from torchtidy.fx.aliasing import is_multi_view, is_saved_by_maker, may_overlap, saves_inputs
from torchtidy.fx.base import Declined
from torchtidy.fx.lift import Lifted
from torchtidy.fx.liveness import Edits
from torchtidy.fx.metadata import NoMetadata
from torchtidy.graph.layout import same_strides
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import is_view_of, maker_of

_READ_THE_LAYOUT = ("as_strided", "as_strided_copy", "as_strided_scatter", "view_as_complex")
_LAYOUT_BUDGET = 2000  # ops through which other strides are followed before a copy is made instead


@dataclass
class Sharing:
    """What the edits so far have done to the graph's storages and strides."""

    groups: dict[int, frozenset[int]] = field(default_factory=dict)  # storages that have become one
    restrided: set[Value] = field(default_factory=set)

    def group(self, storage: int) -> frozenset[int]:
        return self.groups.get(storage) or frozenset((storage,))


class Substitution:
    """Checks the replacements of one match, and makes a copy where sharing memory could be noticed."""

    def __init__(self, lifted: Lifted, edits: Edits, earlier: Sharing, exact: bool) -> None:
        self._lifted, self._graph, self._edits = lifted, lifted.graph, edits
        self._exact = exact
        self._dead = edits.dead()
        self._earlier = earlier
        self.sharing = Sharing()
        self._facts: dict[tuple[str, int], bool] = {}

    def check(self, old: Value, new: Value) -> bool:
        """Whether `new` can serve as it is. If not, a copy of it can. Raises where nothing can."""
        readers = [user for user in old.users if user not in self._dead]
        if readers and self._edits.position(new.producer) > self._edits.position(readers[0]):
            raise Declined(f"{readers[0].name} needs a result before all that replaces it is computed")
        if not readers and not old.escapes:
            return True
        if old.storage == new.storage:
            return self._check_same_memory(old, new)
        self._require_no_alias_is_lost(old)
        if self._sharing_shows(old, new) or not self.layout_serves(old, new):
            return False
        merged = self._group(old.storage) | self._group(new.storage)
        if new.producer not in self._edits.emitted or len(merged) < 64 or self._is_returned(old.storage):
            self.sharing.groups.update(dict.fromkeys(merged, merged))
        return True

    def _group(self, storage: int) -> frozenset[int]:
        return self.sharing.groups.get(storage) or self._earlier.group(storage)

    def _values(self, storage: int) -> list[Value]:
        return self._graph.aliases(Value((), (), "", "", storage))

    def _fact(self, name: str, storage: int, test: Callable[[Value], bool]) -> bool:
        if (name, storage) not in self._facts:
            self._facts[name, storage] = any(map(test, self._values(storage)))
        return self._facts[name, storage]

    def _is_returned(self, storage: int) -> bool:
        return self._fact("returned", storage, self._lifted.returned.__contains__)

    def _is_outside(self, storage: int) -> bool:
        constants = (value.storage for value in self._edits.constants)
        return storage in self._lifted.outside or storage in constants

    def _is_saved(self, storage: int) -> bool:
        return self._fact("saved", storage, lambda value: any(map(self._saves_inputs, value.users)))

    def _saves_inputs(self, op: Op) -> bool:
        return op not in self._dead and saves_inputs(op)

    def _is_written(self, storages: Iterable[int], after: Op | None) -> bool:
        return any(
            writer not in self._edits.erased
            for storage in storages
            for writer in reversed(self._graph.writers(self._values(storage)[0], after))
        )

    def _check_same_memory(self, old: Value, new: Value) -> bool:
        is_changed = self._is_written([old.storage], old.producer)
        is_seen = any(view in self._lifted.returned for view in self._views(old))
        if old.requires_grad and (is_changed or is_seen) and is_multi_view(new) and not is_multi_view(old):
            raise Declined(
                "a view is changed in place or returned, which autograd forbids for a split's pieces"
            )
        if self.layout_serves(old, new):
            return True
        if is_changed or is_seen:
            raise Declined("a view would get other strides")
        return False

    def _views(self, value: Value) -> list[Value]:
        """The value and the views taken from it."""
        found = [value]
        for view in found:
            found.extend(out for user in view.users for out in user.outputs if out.storage == value.storage)
        return found

    def _require_no_alias_is_lost(self, old: Value) -> None:
        if old.producer is None:
            raise Declined("an input of the graph cannot be replaced")
        views = set(self._views(old)) if len(self._graph.aliases(old)) > 1 else {old}
        if len(views) == len(self._graph.aliases(old)):
            return
        is_outside = self._is_outside(old.storage)
        if is_outside and any(op.writes and op.writes[0].storage == old.storage for op in self._edits.erased):
            return  # the pass has taken over the writes, and answers for them
        is_changed = self._is_written([old.storage], old.producer)
        seen = views & self._lifted.returned
        if not (is_changed or seen):
            return
        others = [alias for alias in self._graph.aliases(old) if alias not in views]
        if is_changed and (is_outside or any(self._is_read_later(alias, old.producer) for alias in others)):
            raise Declined("a piece shares memory with a tensor that is changed in place later")
        pairs = product(seen, self._lifted.returned.intersection(others))
        if seen and (is_outside or any(may_overlap(*pair) for pair in pairs)):
            raise Declined("a returned view would no longer share memory with its base")

    def _is_read_later(self, value: Value, since: Op) -> bool:
        return value.escapes or any(
            user.index > since.index and user not in self._dead for user in value.users
        )

    def _sharing_shows(self, old: Value, new: Value) -> bool:
        mine, theirs = self._group(old.storage), self._group(new.storage)
        if not new.requires_grad and len(mine) == 1 and self._is_fresh(new):
            return False
        # Even a write after the last read counts: backward would find its saved tensor changed.
        if self._is_written(mine | theirs, old.producer):
            return True
        if any(op.writes and op.writes[0].storage in theirs for op in self._later_emitted(old, new)):
            return True
        is_returned = any(map(self._is_returned, mine))
        is_reachable = any(self._is_outside(storage) or self._is_returned(storage) for storage in theirs)
        if is_returned and (is_reachable or self._newly_belongs_to_autograd(old, new, theirs)):
            return True
        is_constant = new in self._edits.constants
        return is_reachable and not is_constant and any(map(self._is_saved, mine))

    def _is_fresh(self, new: Value) -> bool:
        """Whether `new` lies in memory that this match allocates, and that nothing else reads or is given."""
        return new.storage in self._fresh_storages and self._last_touch[new.storage] is new.producer

    @cached_property
    def _fresh_storages(self) -> set[int]:
        replacements = Counter(new.storage for new in self._edits.replaced.values())
        allocated = {
            out.storage for op in self._edits.emitted for out in op.outputs if not is_view_of(out, op)
        }
        leaked = {
            value.storage
            for op in self._edits.emitted
            for value in op.inputs
            if any(out.storage != value.storage for out in op.outputs)
        }
        return {storage for storage in allocated - leaked if replacements[storage] == 1}

    @cached_property
    def _last_touch(self) -> dict[int, Op]:
        return {out.storage: op for op in self._edits.needed() for out in op.outputs}

    def _later_emitted(self, old: Value, new: Value) -> Iterable[Op]:
        since = max(self._edits.position(old.producer), self._edits.position(new.producer))
        return (op for op in self._emitted_writers if self._edits.position(op) > since)

    @cached_property
    def _emitted_writers(self) -> list[Op]:
        return [op for op in self._edits.emitted if op.writes]

    def _newly_belongs_to_autograd(self, old: Value, new: Value, storages: Iterable[int]) -> bool:
        """Whether backward would now fail if the caller changed this value in place."""
        if not new.requires_grad:
            return False
        if is_multi_view(new) or any(map(self._is_saved, storages)):
            return True
        is_emitted = maker_of(new) in self._edits.emitted
        return is_saved_by_maker(new) and not (is_emitted and is_saved_by_maker(old))

    def layout_serves(self, old: Value, new: Value) -> bool:
        """Follow other strides through the graph until they are gone, and see that nothing minds them."""
        is_moved = old.offset != new.offset or not same_strides(old, new)
        # No guard holds an input to the offset that its example had.
        is_moved = is_moved or (old.storage != new.storage and new.storage in self._lifted.outside)
        if is_moved and any(_reads_layout(user) for view in self._views(old) for user in view.users):
            return False
        if same_strides(old, new):
            return True
        if self._exact:
            return False
        changed = {old: new}
        queue = [(user.index, user) for user in old.users]
        seen = set(old.users)
        while queue:
            _, op = heapq.heappop(queue)
            outputs = op.outputs if op in self._dead else self._outputs_with(op, changed)
            if outputs is None or len(seen) > _LAYOUT_BUDGET:
                return False
            for before, after in zip(op.outputs, outputs, strict=True):
                if not same_strides(before, after):
                    changed[before] = after
                    for user in set(before.users) - seen:
                        seen.add(user)
                        heapq.heappush(queue, (user.index, user))
        if not self._lifted.returned.isdisjoint(changed):
            return False
        self.sharing.restrided.update(changed)
        return True

    def _outputs_with(self, op: Op, changed: dict[Value, Value]) -> tuple[Value, ...] | None:
        if op.opaque or op.random or op.writes or _reads_layout(op):
            return None
        args = map_aggregate(
            op.args, lambda leaf: changed.get(leaf, leaf) if isinstance(leaf, Value) else leaf
        )
        try:
            redone = self._lifted.metadata.complete(replace(op, args=args), self._lifted.modes[op])
        except NoMetadata:
            return None
        # `reshape` and `contiguous` choose by the strides whether to share memory.
        same_choice = all(
            is_view_of(before, op) == is_view_of(after, redone) or self._is_never_written(before, op)
            for before, after in zip(op.outputs, redone.outputs, strict=True)
        )
        return redone.outputs if same_choice else None

    def _is_never_written(self, result: Value, op: Op) -> bool:
        """Only a recording shows all that a step does with a tensor."""
        return self._graph.recorded and not any(
            self._graph.writers(each, op) for each in (result, *op.inputs)
        )


def _reads_layout(op: Op) -> bool:
    """Whether the op's result, or its success, depends on where in memory its input starts."""
    return op.name in _READ_THE_LAYOUT or (op.name, op.overload) == ("view", "dtype")
