"""Wraps a method of torch's for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torchtidy import compat


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Calls go to `around(original, *args)`."""
    original = getattr(owner, name)
    is_active = True

    @wraps(original)
    @compat.hide_from_dynamo
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        is_active = False
        # Whoever wrapped it after us would lose their wrapper. Ours then stays, and passes calls through.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
