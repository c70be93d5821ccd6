"""Operator schemas: how a call binds, what it writes and whether it is random."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torchtidy.graph.ops import Op, Value, values_in

# Each in the order of its C++ enum.
_DTYPES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8 "
    "qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2 float8_e4m3fn "
    "float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64"
)
_LAYOUTS = "strided sparse_coo sparse_csr _mkldnn sparse_csc sparse_bsr sparse_bsc jagged"
_MEMORY_FORMATS = "contiguous_format preserve_format channels_last channels_last_3d"
_ENUMS = {
    "ScalarType": dict(enumerate(_DTYPES.split())) | {44: "float8_e8m0fnu", 45: "float4_e2m1fn_x2"},
    "Layout": dict(enumerate(_LAYOUTS.split())),
    "MemoryFormat": dict(enumerate(_MEMORY_FORMATS.split())),
    "Device": {},
}

_RANDOM = re.compile(
    r"^(?:rand|randn|randint|randperm|random)(?:_|_like)?$|^_cudnn_rnn$|^(?:lstm|gru|rnn_relu|rnn_tanh|miopen_rnn)$"
    r"|dropout(?!_backward)"
)
# An op that can draw numbers draws none when one of these arguments is zero or false.
_RANDOM_SWITCHES = ("train", "training", "dropout", "dropout_p")

_REQUIRED = object()


@dataclass(frozen=True)
class Argument:
    name: str
    type: str  # of the argument or of its items: "Tensor", "int", "number", "ScalarType"
    is_optional: bool
    is_list: bool
    length: int | None  # of a list that one number can stand for, as a stride does
    default: Any
    keyword_only: bool
    written: bool

    @property
    def required(self) -> bool:
        return self.default is _REQUIRED

    def normalize(self, given: Any) -> Any:
        """The one form that graphs use: enums as strings, sequences as lists."""
        if given is None:
            return None
        names = _ENUMS.get(self.type)
        if names is not None:
            return names.get(given, given) if isinstance(given, int) else str(given).removeprefix("torch.")
        if isinstance(given, (list, tuple)):
            return list(given)
        return [given] * self.length if self.length else given


@dataclass(frozen=True)
class Schema:
    name: str  # as in `Op.name`
    overload: str
    arguments: tuple[Argument, ...]
    returns_alias: bool  # a result may be an argument, or a view of one
    returns_list: bool

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`Op.args` for a call. Enums may be given as torch's objects or as their numbers."""
        kwargs = kwargs or {}
        if len(args) > len(self.arguments):
            raise TypeError(f"{self.name} takes {len(self.arguments)} arguments, not {len(args)}")
        bound = {}
        for position, argument in enumerate(self.arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name, argument.default)
            if given is _REQUIRED:
                raise TypeError(f"{self.name} lacks its argument {argument.name!r}")
            bound[argument.name] = argument.normalize(given)
        return bound

    def writes(self, args: Mapping[str, Any]) -> tuple[Value, ...]:
        """The arguments that the call changes, including those that the schema does not declare."""
        names = [argument.name for argument in self.arguments if argument.written]
        if "running_mean" in args and args.get("training", args.get("use_input_stats", True)):
            names += ["running_mean", "running_var"]
        if self.name.startswith("c10d::") and self.name.endswith("_"):
            names.append(self.arguments[0].name)
        return tuple(dict.fromkeys(values_in(args.get(name) for name in names)))

    def is_random(self, args: Mapping[str, Any]) -> bool:
        if not ("generator" in args or "dropout_p" in args or _RANDOM.search(self.name)):
            return False
        switches = (*_RANDOM_SWITCHES, "p") if "dropout" in self.name else _RANDOM_SWITCHES
        return not any(args.get(switch) in (0, False) for switch in switches)

    def op(self, args: dict[str, Any], outputs: Sequence[Value], **fields: Any) -> Op:
        """The op for a call whose arguments are already bound."""
        return Op(
            self.name,
            args,
            tuple(outputs),
            overload=self.overload,
            writes=self.writes(args),
            random=self.is_random(args),
            **fields,
        )


@lru_cache(maxsize=4096)
def parse_schema(text: str) -> Schema:
    """Read a schema such as `aten::cat(Tensor[] tensors, int dim=0) -> Tensor`."""
    from torch import parse_schema as parse  # type: ignore[attr-defined]

    parsed = parse(text)
    return Schema(
        parsed.name.removeprefix("aten::"),
        parsed.overload_name or "default",
        tuple(map(_argument, parsed.arguments)),
        returns_alias=any(result.alias_info is not None for result in parsed.returns),
        returns_list=[result.type.kind() for result in parsed.returns] == ["ListType"],
    )


def _argument(parsed: Any) -> Argument:
    *containers, item = str(parsed.real_type).rstrip("]").split("[")
    return Argument(
        parsed.name,
        item,
        is_optional=containers[:1] == ["Optional"],
        is_list="List" in containers,
        length=parsed.N,
        default=parsed.default_value if parsed.has_default_value() else _REQUIRED,
        keyword_only=parsed.kwarg_only,
        written=parsed.alias_info is not None and parsed.alias_info.is_write,
    )
