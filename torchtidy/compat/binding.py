"""Reads private names on first use, and turns a missing one into an error that says what it breaks."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

from torchtidy.errors import TorchtidyError, one_line

_Value = TypeVar("_Value")


class UnsupportedTorch(TorchtidyError):
    """The installed torch lacks a private name that a feature needs."""


class _Late(NamedTuple):
    read: Callable[[], Any]


def late(read: Callable[[], _Value]) -> _Value:
    """A constant that is read once, when `compat.NAME` is first used."""
    return cast(_Value, _Late(read))


def attribute(owner: Any, name: str) -> tuple[Any, str]:
    """The place of something to patch, checked to exist."""
    getattr(owner, name)
    return owner, name


def bind(member: Any, feature: str) -> Any:
    if isinstance(member, _Late):
        return _explaining(member.read, feature)()
    return _explaining(member, feature) if isinstance(member, FunctionType) else member


def _explaining(function: Callable[..., Any], feature: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            version = sys.modules["torch"].__version__
            raise UnsupportedTorch(
                f"{feature} needs a private name that torch {version} lacks ({one_line(error)}): "
                "upgrade torchtidy, or use an earlier torch"
            ) from error

    return explained
