"""Finds the passes: every concrete `Pass` in a module that is named after it."""

from collections.abc import Iterable
from functools import lru_cache
from importlib import import_module
from typing import Any

from torchtidy.errors import unknown_name
from torchtidy.passes.base import Pass

# The order in which they run, again and again until none finds anything.
_ORDER = (
    "create-on-device",
    "hoist-cat",
    "avoid-materialization",
    "split-cat",
    "batch-linears",
    "batch-chunk-ops",
    "vectorize-loop",
    "fuse-native",  # after the batching passes, which cannot batch all that it emits
    "reuse-results",  # after those that look into masks and tables, which it hides
)


@lru_cache(maxsize=1)
def passes() -> dict[str, Pass[Any]]:
    """Every pass by name, in the order in which they run."""
    found: dict[str, Pass[Any]] = {}
    for name in _ORDER:
        members = vars(import_module(f"torchtidy.passes.{name.replace('-', '_')}")).values()
        (kind,) = (member for member in members if isinstance(member, type) and _is_pass(member, name))
        found[name] = kind()
    return found


def select_passes(only: Iterable[str] | None = None, disable: Iterable[str] = ()) -> list[Pass[Any]]:
    wanted = passes() if only is None else _checked(only)
    unwanted = _checked(disable)
    return [each for name, each in passes().items() if name in wanted and name not in unwanted]


def _is_pass(kind: type, name: str) -> bool:
    return issubclass(kind, Pass) and getattr(kind, "name", None) == name


def _checked(names: Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in passes():
            raise unknown_name("pass", str(name), passes())
    return listed
