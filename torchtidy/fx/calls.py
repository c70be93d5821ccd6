"""From the graph's vocabulary to calls that torch can run."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from keyword import iskeyword
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtidy import compat
from torchtidy.graph.families import READS
from torchtidy.graph.ops import Value
from torchtidy.graph.schema import Argument, Schema, parse_schema

PythonCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

# Two ops that ATen lacks: `torch.tensor` over Python numbers, and a pure Python function that a pass emitted.
LITERAL = "tensor"
FUNCTION = "torchtidy::function"

_ENUMS = ("ScalarType", "Layout", "MemoryFormat")


@cache
def schema_of(overload: Any) -> Schema:
    return parse_schema(compat.schema_text(overload))


@cache
def operator_for(name: str, overload: str) -> Any:
    return getattr(_packet(name), overload)


def resolve(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Schema, dict[str, Any]]:
    """Bind arguments to the first overload of "sum" that takes them, or to "sum.dim_IntList"."""
    name, _, chosen = name.partition(".")
    for schema in _schemas(name):
        if chosen not in ("", schema.overload) or not _takes(schema, len(args), kwargs):
            continue
        bound = schema.bind(args, kwargs)
        if chosen or all(_fits(argument, bound[argument.name]) for argument in schema.arguments):
            return schema, bound
    raise TypeError(f"no overload of {name} takes these arguments")


def call_for(name: str, overload: str, args: Mapping[str, Any]) -> PythonCall:
    """How to run an op, through torch's Python bindings where they serve: they are quicker than `torch.ops`.

    `args` is as in `Op.args`, with anything in the place of its tensors.
    """
    if name == FUNCTION:
        return args["function"], tuple(args["args"]), {}
    if name == LITERAL:
        return (
            torch.tensor,
            (args["data"],),
            {"dtype": getattr(torch, args["dtype"]), "device": args["device"]},
        )
    if name in READS:
        return torch.Tensor.item, (args["self"],), {}
    if name == "slice" and args["dim"] >= 0:
        step = None if args["step"] == 1 else args["step"]
        index = (*[slice(None)] * args["dim"], slice(args["start"], args["end"], step))
        return operator.getitem, (args["self"], index), {}
    function, positional, keywords = operator_call(name, overload, args)
    kinds = tuple((key, isinstance(given, (int, float)), given is None) for key, given in args.items())
    key = (name, overload, kinds, tuple(keywords))
    if key not in _bindings:
        homes = (torch, torch.nn.functional, torch.Tensor)
        found = (find_binding(name, overload, args, home, name) for home in homes)
        _bindings[key] = next(filter(None, found), None)
    return _bindings[key] or function, positional, keywords


def operator_call(name: str, overload: str, args: Mapping[str, Any]) -> PythonCall:
    """The call to `torch.ops`. Optional arguments go by keyword, as the bindings may order them otherwise."""
    function = operator_for(name, overload)
    positional, keywords = [], {}
    arguments = schema_of(function).arguments
    # Python has no way to write `from=`.
    required = [
        index
        for index, each in enumerate(arguments)
        if (each.required or iskeyword(each.name)) and not each.keyword_only
    ]
    for index, argument in enumerate(arguments):
        given = args[argument.name]
        if required and index <= required[-1]:
            positional.append(_to_torch(argument, given))
        elif argument.required or not _is_default(argument, given):
            keywords[argument.name] = _to_torch(argument, given)
    return function, tuple(positional), keywords


def _is_default(argument: Argument, given: Any) -> bool:
    default = argument.normalize(argument.default)
    if isinstance(given, list) and not all(type(item) is int for item in given):
        return False  # comparing a symbolic size would add a guard
    return type(argument.normalize(given)) is type(default) and bool(given == default)


def _to_torch(argument: Argument, given: Any) -> Any:
    kind = argument.type
    if isinstance(given, str) and kind in _ENUMS:
        return getattr(torch, given)
    return torch.device(given) if isinstance(given, str) and kind == "Device" else given


def _packet(name: str) -> Any:
    namespace, _, short = name.rpartition("::")
    return getattr(getattr(torch.ops, namespace or "aten"), short)


@cache
def _schemas(name: str) -> list[Schema]:
    schemas = [schema_of(operator_for(name, overload)) for overload in _packet(name).overloads()]
    return sorted(schemas, key=lambda schema: "out" in schema.overload)


def _takes(schema: Schema, count: int, kwargs: Mapping[str, Any]) -> bool:
    rest = schema.arguments[count:]
    return (
        count <= sum(not argument.keyword_only for argument in schema.arguments)
        and set(kwargs) <= {argument.name for argument in rest}
        and all(argument.name in kwargs for argument in rest if argument.required)
    )


def _fits(argument: Argument, given: Any) -> bool:
    if given is None:
        return argument.is_optional
    if argument.is_list != isinstance(given, list):
        return False
    items = given if argument.is_list else [given]
    return all(item is None or _is_kind(argument.type, item) for item in items)


def _is_kind(kind: str, given: Any) -> bool:
    if isinstance(given, Value) and not given.is_number:
        return kind == "Tensor"
    if isinstance(given, str):
        names_dtype = isinstance(getattr(torch, given, None), torch.dtype)
        return kind == "ScalarType" if names_dtype else kind in ("str", "Device", "Layout", "MemoryFormat")
    if isinstance(given, float):
        return kind in ("float", "number")
    return kind in ("int", "SymInt", "bool", "float", "number")


_bindings: dict[Any, Callable[..., Any] | None] = {}


class _ParseOnly(TorchFunctionMode):
    """A binding parses its arguments before a mode gets them, so this tries a call without running it."""

    def __torch_function__(self, *_: Any, **__: Any) -> Any:
        return self


def find_binding(
    name: str, overload: str, args: Mapping[str, Any], home: Any, attribute: str
) -> Callable[..., Any] | None:
    """The C++ function of this name in a module or class, if it takes the op's arguments."""
    schema = schema_of(operator_for(name, overload))
    samples = {argument.name: _sample(argument, args[argument.name]) for argument in schema.arguments}
    _, positional, keywords = operator_call(name, overload, samples)
    binding = getattr(home, attribute, None)
    if not isinstance(binding, (BuiltinFunctionType, MethodDescriptorType)):
        return None
    try:
        with _ParseOnly() as probe:
            return binding if binding(*positional, **keywords) is probe else None
    except (TypeError, RuntimeError):
        return None


def _sample(argument: Argument, given: Any) -> Any:
    """A harmless argument of the same type."""
    if isinstance(given, (list, tuple)):
        return [_sample(argument, item) for item in given]
    if given is None or isinstance(given, (int, float, complex, str)):
        return given
    return torch.empty(2, device="meta") if argument.type == "Tensor" else 2
