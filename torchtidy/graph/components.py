"""Groups of ops that hang together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def components(ops: Sequence[T], links: Callable[[T], Iterable[Hashable]]) -> list[list[T]]:
    """Ops that share a link, directly or through others, in the order given."""
    by_link = defaultdict(list)
    for op in ops:
        for link in links(op):
            by_link[link].append(op)
    first_of: dict[T, T] = {}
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
