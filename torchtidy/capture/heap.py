"""The program's objects, of which there may be millions."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any


def instances_of(*kinds: type) -> list[Any]:
    # By exact type, because `isinstance` runs code on lazy modules and proxies.
    family, pending = set(), list(kinds)
    while pending:
        kind = pending.pop()
        if id(kind) not in family:
            family.add(id(kind))
            pending += type.__subclasses__(kind)
    objects = gc.get_objects()  # no Python runs for each of them
    return list(compress(objects, map(family.__contains__, map(id, map(type, objects)))))


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Or each full collection that our own objects set off would go through all of the program's."""
    if gc.get_freeze_count():  # thawing would undo the program's own freeze
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
