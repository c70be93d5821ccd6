"""Matched ops as plain data: enough to run them again, here or on another machine."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from torchtidy.errors import TorchtidyError
from torchtidy.graph.ops import Graph, Op, UnknownNumber, Value
from torchtidy.measure.stand_ins import TensorSpec
from torchtidy.measure.trial import CannotReplay

# The arguments to change in an op, by name.
Edit = Callable[[Op], Mapping[str, Any] | None]

_LARGEST_RECIPE_BYTES = 32 * 2**20


class RecipeOp(Struct, array_like=True):
    """A tensor among the arguments is `{"at": n}`: input n, or where n is negative, that many results back.

    Counting back makes the iterations of a loop read alike, so they compress to almost nothing.
    """

    name: str
    overload: str
    args: dict[str, Any]
    results: int
    grad_enabled: bool


class Output(Struct, array_like=True):
    at: int
    gets_gradient: bool
    internal: bool  # the step only reads it, so a view serves as well as a copy


class Recipe(Struct, array_like=True):
    inputs: list[TensorSpec]
    calls: list[RecipeOp]
    outputs: list[Output]
    written: list[int]  # the inputs that are changed in place
    autocast: str | None
    device: str
    inference_mode: bool = False

    @classmethod
    def of(
        cls, ops: Iterable[Op], graph: Graph, assumed: Mapping[UnknownNumber, float], edit: Edit | None = None
    ) -> Recipe:
        return _Writer(sorted(set(ops), key=lambda op: op.index), graph, assumed).recipe(edit)

    def encode(self) -> str:
        return base64.urlsafe_b64encode(zlib.compress(msgspec.msgpack.encode(self), 9)).decode().rstrip("=")

    @classmethod
    def decode(cls, token: str) -> Recipe:
        try:
            packed = zlib.decompressobj().decompress(
                base64.urlsafe_b64decode(token + "=="), _LARGEST_RECIPE_BYTES
            )
            return msgspec.msgpack.decode(packed, type=cls)
        except (ValueError, zlib.error, msgspec.DecodeError, RecursionError) as error:
            raise TorchtidyError(
                "these shapes are damaged: copy the whole command from the report"
            ) from error


class _Writer:
    def __init__(self, ops: list[Op], graph: Graph, assumed: Mapping[UnknownNumber, float]) -> None:
        self._ops, self._graph, self._assumed = ops, graph, assumed
        self._members = set(ops)
        self._inputs: dict[Value, int] = {}
        self._results: dict[Value, int] = {}

    def recipe(self, edit: Edit | None) -> Recipe:
        if not self._ops:
            raise CannotReplay("no recorded ops belong to it")
        calls = [self._call(op, edit) for op in self._ops]
        written = {value.storage for op in self._ops for value in op.writes}
        devices = [value.device for value in (*self._inputs, *self._results) if value.device]
        return Recipe(
            inputs=[TensorSpec.of(value) for value in self._inputs],
            calls=calls,
            outputs=list(self._outputs(written)),
            written=[position for value, position in self._inputs.items() if value.storage in written],
            autocast=next((op.autocast for op in self._ops if op.autocast), None),
            device=next((device for device in devices if device != "cpu"), "cpu"),
            inference_mode=all(op.inference_mode for op in self._ops),
        )

    def _call(self, op: Op, edit: Edit | None) -> RecipeOp:
        if op.opaque or "::" in op.name:
            raise CannotReplay(f"{op.name} is not an ATen op")
        args = {**op.args, **((edit(op) or {}) if edit else {})}
        plain = {name: self._plain(argument) for name, argument in args.items()}
        for value in op.outputs:
            self._results[value] = len(self._results)
        if op.name == "empty" and any(user.name == "lift_fresh" for user in op.output.users):
            # `torch.tensor` fills it without an op, and what lies in fresh memory may be NaN or denormal.
            plain.pop("memory_format", None)
            return RecipeOp("ones", "default", plain, 1, op.grad_enabled)
        return RecipeOp(op.name, op.overload, plain, len(op.outputs), op.grad_enabled)

    def _plain(self, argument: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return [self._plain(item) for item in argument]
        if isinstance(argument, UnknownNumber):
            return self._assumed.get(argument, argument.stand_in)
        if isinstance(argument, Value):
            return self._reference(argument)
        if argument is None or isinstance(argument, (bool, int, float, str)):
            return argument
        raise CannotReplay(f"an argument of type {type(argument).__name__} cannot be made again")

    def _reference(self, value: Value) -> Any:
        if value in self._results:
            return {"at": self._results[value] - len(self._results)}
        if value.is_number:
            return 0 if "int" in value.dtype else UnknownNumber(value.dtype).stand_in
        if not value.is_plain:
            raise CannotReplay("it reads a sparse or subclass tensor")
        return {"at": self._inputs.setdefault(value, len(self._inputs))}

    def _outputs(self, written: set[int]) -> Iterable[Output]:
        had_backward = any(op.backward for op in self._ops)
        last = self._ops[-1]
        for op in self._ops:
            # A recording does not show what Python keeps, so an op that nothing uses is taken as a result.
            is_end = not op.writes and not any(value.users for value in op.outputs)
            for value in op.outputs:
                if is_end or not self._members.issuperset(value.users) or (op is last and not value.users):
                    gets_gradient = bool(op.backward) or (had_backward and value.storage in written)
                    internal = bool(value.users) and not self._graph.writers(value, after=last)
                    yield Output(self._results[value] - len(self._results), gets_gradient, internal)
