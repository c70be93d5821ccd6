"""Finding the passes: ours, those of installed packs, and the user's own."""

from collections.abc import Iterable
from typing import Any

from torchtidy.errors import unknown_name
from torchtidy.fx.base import Pass
from torchtidy.packs import implementations

_instances: dict[type[Pass[Any]], Pass[Any]] = {}


def passes() -> dict[str, Pass[Any]]:
    """Every pass by name, in the order in which they run, again and again until none finds anything."""
    kinds = sorted(implementations(Pass, "name").values(), key=lambda kind: kind.order)
    return {kind.name: _instances.setdefault(kind, kind()) for kind in kinds}


def select_passes(only: Iterable[str] | None = None, disable: Iterable[str] = ()) -> list[Pass[Any]]:
    known = passes()
    wanted = known if only is None else _checked(only)
    unwanted = _checked(disable)
    return [each for name, each in known.items() if name in wanted and name not in unwanted]


def _checked(names: Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in passes():
            raise unknown_name("pass", str(name), passes())
    return listed
