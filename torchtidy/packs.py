"""Loads the patterns and passes: ours, and those of installed packs."""

import inspect
import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from torchtidy.errors import one_line

_BUILT_IN = "torchtidy.patterns"  # both our package and the entry point group for other people's


def implementations(base: type[Any], key: str) -> dict[str, type[Any]]:
    """The concrete subclasses by their attribute `key`, in its order.

    A later definition takes the name over, so that a notebook cell can run twice.
    """
    load_failures()
    usable = (cls for cls in _subclasses(base) if key in vars(cls) and not inspect.isabstract(cls))
    ours_first = sorted(usable, key=lambda cls: not cls.__module__.startswith(_BUILT_IN))
    return dict(sorted({getattr(cls, key): cls for cls in ours_first}.items()))


@cache
def load_failures() -> tuple[str, ...]:
    """Import every pack, once. One that fails is a warning, and the others still run."""
    failures = list(_import_modules_of(import_module(_BUILT_IN)))
    for entry in entry_points(group=_BUILT_IN):
        try:
            pack = entry.load()
        except Exception as error:
            failures.append(f"The pattern pack {entry.name} did not load: {one_line(error)}")
        else:
            if isinstance(pack, ModuleType):
                failures += _import_modules_of(pack)
    return tuple(failures)


def _import_modules_of(package: ModuleType) -> Iterator[str]:
    for module in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{package.__name__}."):
        try:
            import_module(module.name)
        except Exception as error:
            yield f"The patterns in {module.name} did not load: {one_line(error)}"


def _subclasses(base: type[Any]) -> Iterator[type[Any]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)
