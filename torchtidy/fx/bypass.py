"""Declines a rewrite that would cut a returned or hooked tensor off from its gradient."""

from collections import defaultdict
from collections.abc import Iterator

from torchtidy import compat
from torchtidy.fx.base import Declined
from torchtidy.fx.lift import Lifted
from torchtidy.fx.liveness import Edits
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import is_view, is_view_of


def require_no_bypass(lifted: Lifted, edits: Edits) -> None:
    """Decline edits that would give a returned or hooked tensor only a part of its gradient.

    One that would get none makes torch raise an error, and a function's results are seldom asked. But what
    outlives a graph break may be on its way into `autograd.grad`, as the coordinates in a PDE's loss are.
    """
    dead = edits.dead()
    held = {value for op in dead if _is_tracked(op) for value in op.inputs if value.requires_grad}
    held = {value for value in held if value.producer and (value in lifted.returned or _may_be_hooked(value))}
    if not held:
        return
    is_interrupted = compat.ends_in_graph_break(lifted.module)
    # A repeat hands its gradient to the op that it repeats, which stays.
    repeated = {op.name for op in dead if not is_view(op)}
    readers: dict[Value, set[Op | None]] = defaultdict(set)
    for op in (*edits.needed(), *(op for op in edits.matched - dead if op.name in repeated)):
        for value in op.inputs:
            readers[value].add(op)
    for old, new in edits.replaced.items():
        if old not in held:
            readers[new].add(None)
    for value in held:
        now = edits.replaced.get(value, value)
        if now in readers:
            is_wrong = any(readers.get(view.inputs[0], set()) - {view} for view in _views_to(now))
        else:
            keeps_a_part = any(user not in dead and _is_tracked(user) for user in value.users)
            is_wrong = keeps_a_part or is_interrupted or _may_be_hooked(value)
        if is_wrong:
            raise Declined(
                "a tensor that it would bypass is handed out or hooked, and would lose that gradient"
            )


def _may_be_hooked(value: Value) -> bool:
    return any(user.opaque for user in value.users)


def _is_tracked(op: Op) -> bool:
    return any(value.requires_grad for value in op.outputs)


def _views_to(value: Value) -> Iterator[Op]:
    """The ops that lead to a view from the tensor that owns its memory."""
    while value.producer is not None and is_view_of(value, value.producer):
        yield value.producer
        value = value.producer.inputs[0]
