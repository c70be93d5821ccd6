"""What an op returns, worked out on tensors that hold no data."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from torchtidy import compat
from torchtidy.fx.calls import FUNCTION, LITERAL, call_for, operator_call, operator_for
from torchtidy.fx.modes import Mode
from torchtidy.graph.families import MULTI_VIEWS, READS, SLICES
from torchtidy.graph.ops import Op, Size, UnknownNumber, Value, values_in

# On `meta` these run in C++, many times quicker than on fake tensors, and no device changes their result.
_PLAIN_VIEWS = {
    *MULTI_VIEWS,
    *SLICES,
    "alias",
    "detach",
    "expand",
    "flatten",
    "permute",
    "reshape",
    "squeeze",
}
_PLAIN_VIEWS |= {"t", "transpose", "unflatten", "unsqueeze", "view"}
_FAKE_TENSOR_LOG = logging.getLogger(type(compat.fake_mode()).__module__)


class NoMetadata(Exception):
    """The op fails on these arguments, or its result depends on their data."""


class _Result(NamedTuple):
    value: Value  # a template; its offset counts from that of the argument it aliases
    aliases: int | None  # position among the op's inputs


def leaves(structure: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(structure, found.append)
    return found


def is_symbolic(size: Any) -> bool:
    return hasattr(size, "free_symbols")


def size_of(number: Any) -> Size:
    """A torch size as graphs hold it: an int, or a sympy expression."""
    if isinstance(number, torch.SymInt):
        number = number.node.expr
    return int(number) if is_symbolic(number) and number.is_Integer else number


def _traits(value: Value) -> tuple[Any, ...]:
    """All that decides what an op makes of this value."""
    return value.shape, value.stride, value.dtype, value.device, value.requires_grad, value.is_number


class Metadata:
    """Makes the values of one graph. Ops that look alike are worked out once, so unrolled loops are cheap."""

    def __init__(self, shape_env: Any = None, first_storage: int = 0) -> None:
        self.hints = compat.symbol_hints(shape_env) if shape_env is not None else {}
        self._shape_env = shape_env
        self._fake_mode = compat.fake_mode(shape_env)
        self._storages = count(first_storage)
        self._results: dict[Any, list[_Result] | str] = {}
        self._tensors: dict[Any, torch.Tensor] = {}
        with torch.inference_mode(False), Mode(True, False, ()).entered():
            self._dispatch_keys = compat.dispatch_keys()

    def new_storage(self) -> int:
        return next(self._storages)

    def value_of(self, tensor: torch.Tensor, storage: int | None = None) -> Value:
        if not _is_plain(tensor):
            return self.unknown(storage)
        shape, stride = tuple(map(size_of, tensor.shape)), tuple(map(size_of, tensor.stride()))
        if not all(self.is_known(size) for size in (*shape, *stride)):
            return self.unknown(storage)
        return Value(
            shape,
            stride,
            str(tensor.dtype).removeprefix("torch."),
            str(tensor.device),
            self.new_storage() if storage is None else storage,
            size_of(tensor.storage_offset()),
            tensor.requires_grad,
        )

    def unknown(self, storage: int | None = None) -> Value:
        storage = self.new_storage() if storage is None else storage
        return Value((), (), "unknown", "unknown", storage, is_plain=False)

    def number(self, dtype: str) -> Value:
        return Value((), (), dtype, "cpu", self.new_storage(), is_number=True)

    def is_known(self, size: Size) -> bool:
        """Whether a size follows from the inputs' sizes, rather than from their data."""
        return not is_symbolic(size) or size.free_symbols <= self.hints.keys()

    def hint(self, size: Size) -> int:
        return int(size.xreplace(self.hints)) if is_symbolic(size) else int(size)

    def torch_size(self, size: Size) -> Any:
        size = size_of(size)
        return self._shape_env.create_symintnode(size, hint=self.hint(size)) if is_symbolic(size) else size

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._shape_env is not None:
                stack.enter_context(self._shape_env.suppress_guards())
                stack.enter_context(self._shape_env.ignore_fresh_unbacked_symbols())
            yield

    def complete(self, op: Op, mode: Mode) -> Op:
        """Fill in the outputs and modes of an op that has only its arguments."""
        op.outputs = self._outputs(op, mode)
        placed = [value for value in (*op.outputs, *op.inputs) if not value.is_number]
        op.grad_enabled = mode.grad
        op.autocast = mode.autocast_on(placed[0].device) if placed and mode.autocast else None
        for value in op.outputs:
            value.producer = op
        return op

    def _outputs(self, op: Op, mode: Mode) -> tuple[Value, ...]:
        inputs = op.inputs
        if op.name in READS:
            return (self.number(inputs[0].dtype),)
        if op.writes and op.name.endswith("_") and op.writes[0] is op.args.get("self"):
            target = op.writes[0]
            gains_grad = mode.grad and target.is_floating and any(value.requires_grad for value in inputs)
            return (_twin(target, requires_grad=target.requires_grad or gains_grad),)
        key = (op.name, op.overload, _frozen(list(op.args.values())), mode.grad, mode.autocast)
        if key not in self._results:
            self._results[key] = self._run(op, mode)
        results = self._results[key]
        if isinstance(results, str):
            raise NoMetadata(results)
        return tuple(self._placed(result, inputs) for result in results)

    def _placed(self, result: _Result, inputs: list[Value]) -> Value:
        if result.aliases is None:
            return _twin(result.value, storage=self.new_storage())
        base = inputs[result.aliases]
        offset = size_of(base.offset + result.value.offset)
        return _twin(result.value, storage=base.storage, offset=offset, device=base.device)

    def _run(self, op: Op, mode: Mode) -> list[_Result] | str:
        on_meta = op.name in _PLAIN_VIEWS and self._shape_env is None
        tensors: list[Any] = []
        taken: Counter[Any] = Counter()

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, UnknownNumber):
                return leaf.stand_in
            if not isinstance(leaf, Value):
                return self.torch_size(leaf)
            # A tensor of its own for each position, so that the alias of a result is never in doubt.
            description = _traits(leaf)
            taken[description] += 1
            tensors.append(self._tensor(leaf, on_meta, taken[description]))
            return tensors[-1]

        try:
            with self._isolated(mode, on_meta):
                spell = call_for if op.name in (FUNCTION, LITERAL) else operator_call
                function, args, kwargs = spell(op.name, op.overload, map_aggregate(op.args, stand_in))
                outputs = [leaf for leaf in leaves(function(*args, **kwargs)) if leaf is not None]
        except Exception as error:
            return f"{op.name} fails here: {(str(error).splitlines() or [type(error).__name__])[0]}"
        if not all(isinstance(output, torch.Tensor) for output in outputs):
            return f"{op.name} returns more than tensors"
        storages = {
            id(tensor.untyped_storage()): position
            for position, tensor in enumerate(tensors)
            if isinstance(tensor, torch.Tensor)
        }
        results = [_Result(self.value_of(out), storages.get(id(out.untyped_storage()))) for out in outputs]
        for result in results if on_meta else ():
            result.value.device = op.inputs[0].device
        if not all(result.value.is_plain for result in results):
            return f"what {op.name} returns depends on its data"
        return results

    def _tensor(self, value: Value, on_meta: bool, occurrence: int) -> Any:
        if value.is_number:
            return 0.5 if value.is_floating else 0
        key = (_traits(value), on_meta, occurrence)
        if key not in self._tensors:
            self._tensors[key] = torch.empty_strided(
                [self.torch_size(size) for size in value.shape],
                [self.torch_size(size) for size in value.stride],
                dtype=getattr(torch, value.dtype),
                device="meta" if on_meta else value.device,
                requires_grad=value.requires_grad,
            )
        return self._tensors[key]

    @contextmanager
    def _isolated(self, mode: Mode, on_meta: bool) -> Iterator[None]:
        """Leave whatever dispatcher state the caller is in, which may be the inside of another op."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(compat.forced_dispatch_keys(self._dispatch_keys))
            if on_meta:
                stack.enter_context(torch.set_grad_enabled(mode.grad))
            else:
                stack.enter_context(mode.entered())
                stack.enter_context(self.unguarded())
                stack.enter_context(self._fake_mode)
                if self._shape_env is not None:
                    stack.enter_context(compat.python_dispatcher())
                # A failure here is an answer, not something to show the user.
                stack.callback(setattr, _FAKE_TENSOR_LOG, "disabled", _FAKE_TENSOR_LOG.disabled)
                _FAKE_TENSOR_LOG.disabled = True
            yield


def changes_metadata(op: Op) -> bool:
    """Whether an op changes a tensor's sizes, strides or autograd state in place."""
    in_place = op.name.endswith("_") and "::" not in op.name
    return in_place and torch.Tag.inplace_view in operator_for(op.name, op.overload).tags


def values_of(structure: Any) -> list[Value]:
    return list(values_in(leaves(structure)))


def _twin(value: Value, **changed: Any) -> Value:
    return replace(value, producer=None, users=[], escapes=False, name="", **changed)


def _frozen(argument: Any) -> Any:
    if isinstance(argument, Value):
        return _traits(argument)
    if isinstance(argument, (list, tuple)):
        return tuple(map(_frozen, argument))
    return type(argument), argument  # 1, 1.0 and True are equal, but promote differently


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        (type(tensor) in (torch.Tensor, torch.nn.Parameter) or compat.is_fake(tensor))
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not compat.is_wrapped(tensor)
    )
