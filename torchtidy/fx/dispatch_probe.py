"""Learns which ATen ops a Python call makes, by running it on dataless tensors.

With autograd out of the way, ops such as `linear` and `chunk` arrive whole, and torch's own argument parser
has already reduced every way to write a call to one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torchtidy import compat
from torchtidy.fx.calls import LITERAL, schema_of
from torchtidy.fx.metadata import Metadata, changes_metadata, is_symbolic, leaves, size_of
from torchtidy.fx.modes import Mode
from torchtidy.graph.families import READS
from torchtidy.graph.ops import Op, Value

_LARGEST_LITERAL = 4096
# Their Python wrappers switch autograd off around them, which a replay of the bare ops would lose.
_WRAPPED_OPS = ("embedding_renorm_",)


class NotUnderstood(Exception):
    """The call does something that a list of ATen ops cannot express."""


class _Recorder(compat.dispatch_mode_base()):  # type: ignore[misc]
    def __init__(self, metadata: Metadata) -> None:
        super().__init__()
        self._metadata = metadata
        self.start(Mode.current(), allow_literals=True)

    def start(self, mode: Mode, *, allow_literals: bool) -> None:
        self.ops: list[Op] = []
        self.number: Value | None = None  # read by `item`, and not yet seen as an argument
        self._mode = mode
        self._allow_literals = allow_literals

    def stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return self._metadata.torch_size(leaf)
        shape, stride = map_aggregate((leaf.shape, leaf.stride), self._metadata.torch_size)
        dataless: Any = compat.DatalessTensor(shape, stride, getattr(torch, leaf.dtype), leaf.device)
        dataless.stands_for = leaf
        return dataless

    def unwrap(self, leaf: Any) -> Any:
        if isinstance(leaf, compat.DatalessTensor) and not leaf.requires_grad:
            return leaf.stands_for  # type: ignore[attr-defined]
        if isinstance(leaf, (torch.Tensor, torch.SymFloat, torch.SymBool)):
            raise NotUnderstood
        return size_of(leaf)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = schema_of(function)
        if schema.name == "lift_fresh":
            return self._literal(args[0])
        if schema.name == "detach_" and self.ops and self.ops[-1].name == LITERAL:
            return args[0]
        bound = schema.bind(*map_aggregate((args, kwargs), self.unwrap))
        if schema.name in READS:
            return self._read(bound["self"])
        if self.number is not None:
            self._restore_number(schema.name, bound)
        op = schema.op(bound, ())
        if "::" in op.name or op.name in _WRAPPED_OPS or "out" in bound or changes_metadata(op):
            raise NotUnderstood
        self.ops.append(self._metadata.complete(op, self._mode))
        if op.writes and op.name.endswith("_") and isinstance(args[0], compat.DatalessTensor):
            args[0].stands_for = op.output  # type: ignore[attr-defined]
            return args[0]
        results = [self.stand_in(value) for value in op.outputs]
        if schema.returns_list:
            return results
        return results[0] if len(results) == 1 else tuple(results) or None

    def _literal(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, compat.DatalessTensor):
            return tensor
        if not self._allow_literals or self.number is not None or not 0 < tensor.numel() <= _LARGEST_LITERAL:
            raise NotUnderstood
        dtype = str(tensor.dtype).removeprefix("torch.")
        op = Op(LITERAL, {"data": tensor.tolist(), "dtype": dtype, "device": str(tensor.device)}, ())
        self.ops.append(self._metadata.complete(op, self._mode))
        return self.stand_in(op.output)

    def _read(self, value: Value) -> float:
        if not value.is_number:
            self.ops.append(self._metadata.complete(Op("item", {"self": value}, ()), self._mode))
            value = self.ops[-1].output
        if self.number not in (None, value):
            raise NotUnderstood
        self.number = value
        return _MARKER if value.is_floating else 0

    def _restore_number(self, name: str, bound: dict[str, Any]) -> None:
        """Put the number that was just read in the place of the dummy that `_read` gave for it."""
        assert self.number is not None
        if self.number.is_floating:
            places = [key for key, given in bound.items() if isinstance(given, float) and given == _MARKER]
        else:
            places = ["index"] if name == "select" and bound["index"] == 0 else []
        if not places:
            raise NotUnderstood
        bound.update(dict.fromkeys(places, self.number))
        self.number = None


_MARKER = 0.4382716049382716


class DispatchProbe:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._recorder = _Recorder(metadata)

    def ops_of(
        self, function: Callable[..., Any], args: Any, kwargs: Any, mode: Mode
    ) -> tuple[list[Op], Any]:
        """The ops that a call makes, and its result with values in the place of tensors."""
        recorder = self._recorder
        # A size inside a literal would be frozen at the example's value.
        recorder.start(mode, allow_literals=not any(map(is_symbolic, leaves((args, kwargs)))))
        try:
            with self._metadata.unguarded(), torch.inference_mode():
                args, kwargs = map_aggregate((args, kwargs), recorder.stand_in)
                with recorder:
                    result = function(*args, **kwargs)
                if recorder.number is None:
                    return recorder.ops, map_aggregate(result, recorder.unwrap)
        except Exception as error:
            raise NotUnderstood from error
        if getattr(function, "__name__", "").partition(".")[0] not in READS:
            raise NotUnderstood
        return recorder.ops, recorder.number
