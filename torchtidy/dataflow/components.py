"""Groups of ops that hang together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from torchtidy.dataflow.graph import Op


def components(ops: Sequence[Op], links: Callable[[Op], Iterable[Hashable]]) -> list[list[Op]]:
    """Ops that share a link, directly or through others, in the order given."""
    by_link = defaultdict(list)
    for op in ops:
        for link in links(op):
            by_link[link].append(op)
    first_of: dict[Op, Op] = {}
    groups = defaultdict(list)
    for op in ops:
        pending = [] if op in first_of else [op]
        while pending:
            member = pending.pop()
            if member not in first_of:
                first_of[member] = op
                pending += (other for link in links(member) for other in by_link.pop(link, ()))
        groups[first_of[op]].append(op)
    return list(groups.values())
