"""The one patch of the autograd engine, for all that want to hear of backward passes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torchtidy import compat
from torchtidy.capture.patches import wrapped

_listeners: list[Callable[..., Any]] = []
_patch = ExitStack()


@contextmanager
def around_backward(listener: Callable[..., Any]) -> Iterator[None]:
    """`backward` and `autograd.grad` go to `listener(run, *args)`. The newest listener is the outermost."""
    if not _listeners:
        _patch.enter_context(wrapped(*compat.AUTOGRAD_ENGINE, _run_backward))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _patch.close()


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for listener in tuple(_listeners):
        run = partial(listener, run)
    return run(*args, **kwargs)
