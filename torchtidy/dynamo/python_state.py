"""Python state that Dynamo would model wrongly. Tracing stops where code touches it, so Python runs that."""

import random
from collections import OrderedDict, deque
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torchtidy import compat
from torchtidy.source.places import is_framework, is_library

# Dynamo reads these rightly, but replays a change in another order, or not at all.
_ONLY_READ = (set, OrderedDict, FunctionType)


def patches() -> list[compat.Patch]:
    return [
        *compat.object_tracer(_refuse_stateful, _refuse_change),
        compat.cached_function_tracer(_trace_cached),
        compat.lazy_module_tracer(_refuse_lazy),
    ]


def _refuse_stateful(value: Any) -> None:
    kind = type(value)
    if kind in (MethodType, BuiltinFunctionType):
        kind = type(value.__self__)
    elif kind is type:
        kind = value
    if issubclass(kind, random.Random):
        raise compat.graph_break("Python's random numbers, which tracing would repeat")
    if issubclass(type(value), deque) and value.maxlen is not None:
        raise compat.graph_break("a deque with a maxlen, which tracing would ignore")


def _refuse_change(value: Any) -> None:
    if issubclass(type(value), _ONLY_READ):
        raise compat.graph_break(f"a change to a {type(value).__name__}, which tracing would not keep")


def _trace_cached(function: Any, trace: Callable[[], Any]) -> Any:
    """Dynamo ignores the cache. That is harmless for a library's checks, such as `is_torch_available()`."""
    file = getattr(getattr(function, "__code__", None), "co_filename", None)
    if file is not None and is_framework(file):
        return trace()
    if file is not None and is_library(file) and compat.is_traced_literal(result := trace()):
        return result
    raise compat.graph_break("a function with a cache, which tracing would ignore")


def _refuse_lazy() -> None:
    raise compat.graph_break("a lazy module's first call, whose random weights tracing would draw early")
