"""`optimize`: the passes applied to a module or a function, with no change to its code."""

import copy
import functools
import sys
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torchtidy.dynamo.backend import Options
from torchtidy.dynamo.function import CompileOptions, OptimizedFunction
from torchtidy.errors import TorchtidyError

T = TypeVar("T", bound=Callable[..., Any])


def optimize(
    target: T,
    *,
    backend: str | None = None,
    exact: bool = False,
    disable: Iterable[str] = (),
    allow_random: bool = False,
    dynamic: bool | None = None,
    budget: float = 20.0,
) -> T:
    """A module or function that does what `target` does, with slow patterns rewritten on its first calls.

    A module shares its parameters, buffers and hooks with the original. The result's `rewrites` attribute
    tells what was applied, what declined, where the graph broke and what was gained. Some early calls run the
    original, to time it, and a rewrite that turns out slower is dropped.

    `backend` names a compiler, such as "inductor", to run after the passes. `exact` keeps to rewrites that
    give the same bits. `disable` switches passes off by name. `allow_random` permits rewrites that change
    the random stream. `dynamic` is as in `torch.compile`. `budget` is the seconds that tracing may take for
    each kind of call, such as training or evaluation; what it has not reached by then runs as it is.
    """
    names = (disable,) if isinstance(disable, str) else tuple(disable)
    options = Options(backend=backend, exact=exact, disable=names, allow_random=allow_random)
    if isinstance(budget, bool) or not isinstance(budget, (int, float)) or not budget > 0:
        raise TorchtidyError(f"budget must be a number of seconds above 0, not {budget!r}")
    return cast(T, _optimize(target, CompileOptions(options, dynamic, budget)))


def _optimize(target: Any, settings: CompileOptions) -> Any:
    if isinstance(target, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        raise TorchtidyError("optimize cannot see inside TorchScript: give it the eager module or function")
    if isinstance(target, type) or not callable(target):
        given = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise TorchtidyError(f"optimize takes a module or a function, not {given}")
    if not isinstance(target, nn.Module):
        function = target.__wrapped__ if isinstance(target, _Function) else target
        return _Function(function, settings)
    original = _twins[target].original if target in _twins else target
    kind: Any = type(original)
    twin = object.__new__(_twin_class(kind))
    twin.__dict__ = original.__dict__
    _twins[twin] = _Twin(original, settings)
    return twin


class _Function(OptimizedFunction):
    """Binds, copies and pickles as the function does."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # used as a decorator
            return name
        return _optimize, (self.__wrapped__, self.settings)


class _Twin:
    """What an optimized module has of its own. All else, its `__dict__` included, is the original's."""

    def __init__(self, original: nn.Module, settings: CompileOptions) -> None:
        self.original = original
        self.replacement: Callable[..., Any] | None = None  # what was assigned to the twin's `forward`
        self._function = _Function(original.forward, settings)

    @property
    def function(self) -> _Function:
        if (forward := self.original.forward) != self._function.__wrapped__:
            self._function = _Function(forward, self._function.settings)
        return self._function


_twins: "WeakKeyDictionary[nn.Module, _Twin]" = WeakKeyDictionary()


class _Forward:
    """Reads like the method that it hides. Libraries inspect a model's `forward`, and some wrap it."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __get__(self, module: nn.Module | None, owner: Any = None) -> Any:
        # A replica that DataParallel made has weights of its own, and no twin.
        twin = None if module is None or torch.compiler.is_compiling() else _twins.get(module)
        if twin is not None:
            return twin.replacement or twin.function
        if module is not None and torch.compiler.is_dynamo_compiling():  # which cannot bind a method
            return functools.partial(self._plain, module)
        return self._plain.__get__(module, owner)

    def __set__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        _twins[module].replacement = forward


_set_class = vars(object)["__class__"].__set__


def _follow_class(twin: nn.Module) -> bool:
    """`parametrize` and lazy modules change a module's class. Whether the original's had been changed."""
    state = None if torch.compiler.is_compiling() else _twins.get(twin)
    if state is None or type(twin).__bases__[0] is type(state.original):
        return False
    kind: Any = type(state.original)
    _set_class(twin, _twin_class(kind))
    return True


def _class_of(twin: nn.Module) -> type:
    _follow_class(twin)
    return type(twin).__bases__[0]


def _change_class(twin: nn.Module, kind: type[nn.Module]) -> None:
    _set_class(_twins[twin].original if twin in _twins else twin, kind)
    _follow_class(twin)


def _init_plainly(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """A module can make others of its own class, as slicing a Sequential does. Those are ordinary modules."""
    _set_class(module, type(module).__bases__[0])
    type(module).__init__(module, *args, **kwargs)


def _reduce_twin(twin: nn.Module, _: Any) -> Any:
    state = _twins[twin]
    return _optimize, (state.original, state.function.settings)


def _copy_twin(twin: nn.Module, memo: dict[int, Any]) -> Any:
    state = _twins[twin]
    return _optimize(copy.deepcopy(state.original, memo), state.function.settings)


@functools.lru_cache(maxsize=256)
def _twin_class(kind: type[nn.Module]) -> type[nn.Module]:
    def get_missing(twin: nn.Module, name: str) -> Any:
        return getattr(twin, name) if _follow_class(twin) else kind.__getattr__(twin, name)

    def set_attribute(twin: nn.Module, name: str, value: Any) -> None:
        (setattr if _follow_class(twin) else kind.__setattr__)(twin, name, value)

    members = {
        "__module__": kind.__module__,
        "__doc__": kind.__doc__,
        "__class__": property(_class_of, _change_class),
        "__getattr__": get_missing,
        "__setattr__": set_attribute,
        "__init__": _init_plainly,
        "__reduce_ex__": _reduce_twin,
        "__deepcopy__": _copy_twin,
        "forward": _Forward(kind.forward),
        "rewrites": property(lambda twin: _twins[twin].function.rewrites),
    }
    metaclass: Any = type(kind)
    return cast("type[nn.Module]", metaclass(kind.__name__, (kind,), members))
