"""`optimize`: the passes applied to a module or a function, with no change to its code."""

import copy
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torchtidy import compat
from torchtidy.dynamo.backend import Compiler, Options, Rewrites
from torchtidy.dynamo.gate import Gate, Idle, describe_call
from torchtidy.errors import TorchtidyError

T = TypeVar("T", bound=Callable[..., Any])

_TRIAL_CALLS = 3  # early calls may set things up, and take other paths than later ones


def optimize(
    target: T,
    *,
    backend: str | None = None,
    exact: bool = False,
    disable: Iterable[str] = (),
    allow_random: bool = False,
    dynamic: bool | None = None,
) -> T:
    """A module or function that does what `target` does, with slow patterns rewritten on its first calls.

    A module shares its parameters, buffers and hooks with the original. The result's `rewrites` attribute
    tells what was applied, what declined and where the graph broke.

    `backend` names a compiler, such as "inductor", to run after the passes. `exact` keeps to rewrites that
    give the same bits. `disable` switches passes off by name. `allow_random` permits rewrites that change
    the random stream. `dynamic` is as in `torch.compile`.
    """
    names = (disable,) if isinstance(disable, str) else tuple(disable)
    options = Options(backend=backend, exact=exact, disable=names, allow_random=allow_random)
    return cast(T, _optimize(target, options, dynamic))


def _optimize(target: Any, options: Options, dynamic: bool | None) -> Any:
    if isinstance(target, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        raise TorchtidyError("optimize cannot see inside TorchScript: give it the eager module or function")
    if isinstance(target, type) or not callable(target):
        given = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise TorchtidyError(f"optimize takes a module or a function, not {given}")
    if not isinstance(target, nn.Module):
        function = target.__wrapped__ if isinstance(target, _Function) else target
        return _Function(function, options, dynamic)
    original = _twins[target].original if target in _twins else target
    kind: Any = type(original)
    twin = object.__new__(_twin_class(kind))
    twin.__dict__ = original.__dict__
    _twins[twin] = _Twin(original, options, dynamic)
    return twin


class _Function:
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], options: Options, dynamic: bool | None) -> None:
        # `torch.export` reads the code of a model's `forward`.
        functools.update_wrapper(self, function, (*functools.WRAPPER_ASSIGNMENTS, "__code__"), updated=())
        self.settings = options, dynamic
        self._compiler = Compiler(options)
        self._gate = Gate(self._compiler)
        self._compiled = compat.compile_with_gate(function, self._compiler, self._gate, dynamic)
        self._idle = Idle()
        self._trials: Counter[Any] = Counter()

    @property
    def rewrites(self) -> Rewrites:
        return self._compiler.rewrites

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        is_traced = torch.compiler.is_compiling() or compat.is_jit_or_fx_tracing()
        if is_traced or compat.has_global_hooks():  # on which Dynamo keeps no guard
            return function(*args, **kwargs)
        if self._compiler.rewrites.applied or self._compiler.options.backend is not None:
            with self._gate.call():
                return self._compiled(*args, **kwargs)
        call = describe_call(None, (function, *args, *kwargs.values()))
        if call in self._idle:
            return function(*args, **kwargs)
        traced = self._gate.traced
        with self._gate.call():
            result = self._compiled(*args, **kwargs)
        self._trials[call[0]] += 1
        if self._gate.traced == traced or self._trials[call[0]] >= _TRIAL_CALLS:
            self._idle.add(call)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # used as a decorator
            return name
        return _optimize, (self.__wrapped__, *self.settings)


class _Twin:
    """What an optimized module has of its own. All else, its `__dict__` included, is the original's."""

    def __init__(self, original: nn.Module, options: Options, dynamic: bool | None) -> None:
        self.original = original
        self.replacement: Callable[..., Any] | None = None  # what was assigned to the twin's `forward`
        self._function = _Function(original.forward, options, dynamic)

    @property
    def function(self) -> _Function:
        if (forward := self.original.forward) != self._function.__wrapped__:
            self._function = _Function(forward, *self._function.settings)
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


def _init_plainly(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """A module can make others of its own class, as slicing a Sequential does. Those are ordinary modules."""
    module.__class__ = type(module).__bases__[0]
    type(module).__init__(module, *args, **kwargs)


def _reduce_twin(twin: nn.Module, _: Any) -> Any:
    state = _twins[twin]
    return _optimize, (state.original, *state.function.settings)


def _copy_twin(twin: nn.Module, memo: dict[int, Any]) -> Any:
    state = _twins[twin]
    return _optimize(copy.deepcopy(state.original, memo), *state.function.settings)


@functools.lru_cache(maxsize=256)
def _twin_class(kind: type[nn.Module]) -> type[nn.Module]:
    members = {
        "__module__": kind.__module__,
        "__doc__": kind.__doc__,
        "__init__": _init_plainly,
        "__reduce_ex__": _reduce_twin,
        "__deepcopy__": _copy_twin,
        "forward": _Forward(kind.forward),
        "rewrites": property(lambda twin: _twins[twin].function.rewrites),
    }
    metaclass: Any = type(kind)
    return cast("type[nn.Module]", metaclass(kind.__name__, (kind,), members))
