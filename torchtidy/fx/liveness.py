"""The edits that a pass asks for, and the dead code that they leave."""

import heapq
from dataclasses import dataclass, field

from torchtidy.fx.modes import Mode
from torchtidy.graph.ops import Op, Value

# Where an op stands: beside the graph's op of this index (-1 before it, 0 itself, 1 after), then by emission.
Position = tuple[int, int, int]


@dataclass
class Edits:
    emitted: dict[Op, Position] = field(default_factory=dict)
    modes: dict[Op, Mode] = field(default_factory=dict)  # of the emitted ops
    replaced: dict[Value, Value] = field(default_factory=dict)
    erased: set[Op] = field(default_factory=set)
    matched: set[Op] = field(default_factory=set)
    constants: dict[Value, object] = field(default_factory=dict)  # tensors that are built once

    def position(self, op: Op | None) -> Position:
        return (-1, 0, 0) if op is None else self.emitted.get(op) or (op.index, 0, 0)

    def absorb(self, other: "Edits") -> None:
        self.emitted.update(other.emitted)
        self.modes.update(other.modes)
        self.replaced.update(other.replaced)
        self.erased.update(other.erased)
        self.matched.update(other.matched)
        self.constants.update(other.constants)

    def needed(self) -> list[Op]:
        """The emitted ops that have an effect or lead to a replacement, in order."""
        wanted = set(self.replaced.values())
        found = []
        for op in sorted(self.emitted, key=self.position, reverse=True):
            if has_effect(op) or not wanted.isdisjoint(op.outputs):
                wanted.update(op.inputs)
                found.append(op)
        return found[::-1]

    def dead(self) -> set[Op]:
        """The graph's ops that need not run once these edits are made."""
        kept = {*self.replaced.values(), *(value for op in self.needed() for value in op.inputs)}
        dead = set(self.erased)
        suspects = {*self.matched, *self.erased, *(old.producer for old in self.replaced if old.producer)}
        queue = [(-op.index, op) for op in suspects]
        heapq.heapify(queue)

        def is_used(value: Value) -> bool:
            is_read = value.escapes or any(user not in dead for user in value.users)
            return value in kept or (is_read and value not in self.replaced)

        while queue:  # last first, so that an op is judged after all its users
            _, op = heapq.heappop(queue)
            if op not in dead and (has_effect(op) or any(map(is_used, op.outputs))):
                continue
            dead.add(op)
            for value in op.inputs:
                if value.producer is not None and value.producer not in suspects:
                    suspects.add(value.producer)
                    heapq.heappush(queue, (-value.producer.index, value.producer))
        return dead


def has_effect(op: Op) -> bool:
    return bool(op.opaque or op.random or op.writes or not op.outputs)
