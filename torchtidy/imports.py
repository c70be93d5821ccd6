"""Acting on a module once someone else imports it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


@contextmanager
def after_importing(name: str, then: Callable[[], None]) -> Iterator[None]:
    """Calls `then` as soon as the module has loaded, and before its importer goes on."""
    watcher = _ImportWatcher(name, then)
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(watcher)


class _ImportWatcher:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name = name
        self._then = then
        self._is_finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                self._then()

            loader.exec_module = execute_and_tell
        return spec
