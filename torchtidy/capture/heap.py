"""Finds live objects of a kind, wherever they were made."""

import gc
from typing import Any


def instances_of(*kinds: type) -> list[Any]:
    # By exact type, because `isinstance` runs code on lazy modules and proxies.
    family, pending = set(), list(kinds)
    while pending:
        kind = pending.pop()
        if id(kind) not in family:
            family.add(id(kind))
            pending += type.__subclasses__(kind)
    return [candidate for candidate in gc.get_objects() if id(type(candidate)) in family]
