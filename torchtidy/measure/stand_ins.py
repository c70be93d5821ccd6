"""Stand-ins for recorded tensors: the same shape, strides, dtype and device, with made-up values."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
from msgspec import Struct

from torchtidy.graph.ops import Op, Size, Value, values_in

Hint = Callable[[Size], int]  # gives a dynamic size its value in the example

_LOSSES = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"})
_NEED_POSITIVE = frozenset({"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "binary_cross_entropy"})
# Ops whose result holds the numbers of their input, so a limit on the result is a limit on the input.
_CARRIERS = frozenset(
    {"item", "_local_scalar_dense", "to", "clone", "contiguous", "reshape", "flatten", "repeat"}
)


class Fill(NamedTuple):
    """How stand-ins are filled. The first is the most lifelike, and the others suit ops that refuse it."""

    positive_data: bool = False  # floats lie inside (0, 1), as a probability or a target must
    positive_weights: bool = False
    integers: Literal["from zero", "from one", "zero"] = "from zero"


FILLS = (Fill(), Fill(True, False, "from one"), Fill(True, True, "from one"), Fill(True, True, "zero"))
_fill = ContextVar("fill", default=FILLS[0])
_INSIDE_UNIT = (0.1, 0.9)


@contextmanager
def filled(fill: Fill) -> Iterator[None]:
    token = _fill.set(fill)
    try:
        yield
    finally:
        _fill.reset(token)


class TensorSpec(Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str
    requires_grad: bool
    low: float
    high: float
    passes_on: bool | None = None  # for a mask: its value where it lets an element through

    @classmethod
    def of(cls, value: Value, hint: Hint = int) -> "TensorSpec":
        layout = (tuple(map(hint, value.shape)), tuple(map(hint, value.stride)), value.dtype, value.device)
        return cls(*layout, value.requires_grad, *_range_of(value, hint), _passes_on(value))

    @property
    def extent(self) -> int:
        """How many elements its memory spans."""
        steps = zip(self.shape, self.stride, strict=True)
        return 1 + sum((size - 1) * step for size, step in steps) if math.prod(self.shape) else 0

    def make(self, *, dtype: str | None = None, device: str | None = None) -> torch.Tensor:
        kind, fill = getattr(torch, dtype or self.dtype), _fill.get()
        count, where = self.extent, device or self.device
        if kind.is_floating_point or kind.is_complex:
            is_positive = fill.positive_weights if self.requires_grad else fill.positive_data
            drawn = kind if kind in (torch.float16, torch.bfloat16) else torch.float32
            flat = torch.empty(count, dtype=drawn, device=where)
            flat.uniform_(*(_INSIDE_UNIT if is_positive else (self.low, self.high)))
        else:
            high = 1 if fill.integers == "zero" and kind != torch.bool else int(self.high)
            low = min(1, high - 1) if fill.integers == "from one" else int(self.low)
            flat = torch.randint(low, high, (count,), dtype=kind if kind == torch.bool else None).to(where)
        if self.passes_on is not None and count and self.shape:
            self._draw_mask(flat)
        # Detached, so that it is a tensor of its own and not a view of `flat`.
        return flat.to(kind).as_strided(self.shape, self.stride).detach()

    def _draw_mask(self, flat: torch.Tensor) -> None:
        """Causal if it is square, and else padding. A random mask would take a CPU far longer."""
        shape = [size if step else 1 for size, step in zip(self.shape, self.stride, strict=True)]
        columns = torch.arange(shape[-1], device=flat.device)
        is_square = len(shape) > 1 and shape[-2] == shape[-1]
        passing = columns <= (columns[:, None] if is_square else shape[-1] * 3 // 4)
        flat.as_strided(shape, self.stride).copy_(passing if self.passes_on else ~passing)


def make_tensor(value: Value, *, dtype: str | None = None, device: str | None = None) -> torch.Tensor:
    """A tensor laid out like `value`, without gradients. Integers are valid for whatever they index."""
    return TensorSpec.of(value).make(dtype=dtype, device=device)


def make_input(value: Value, hint: Hint) -> Any:
    """An input for ops of an FX graph: a number, or a tensor that requires gradients where `value` does."""
    if value.is_number:
        return 0.5 if value.is_floating else 0
    return TensorSpec.of(value, hint).make().requires_grad_(value.requires_grad)


def _range_of(value: Value, hint: Hint) -> tuple[float, float]:
    if value.dtype == "bool":
        return 0, 2
    if "int" in value.dtype:
        return 0, min(_index_limit(value, hint), torch.iinfo(getattr(torch, value.dtype)).max)
    if any(user.name in _NEED_POSITIVE for user in value.users):
        return _INSIDE_UNIT
    # Weights are scaled as initialisers scale them, or deep chains overflow and time the wrong arithmetic.
    fan_in = hint(math.prod(value.shape[1:])) if value.is_parameter else 1
    reach = 1.5 / math.sqrt(max(fan_in, 1))
    return -reach, reach


def _passes_on(value: Value) -> bool | None:
    op = value.users[0] if value.users and not value.requires_grad else None
    if op is None or not op.outputs:
        return None
    if op.name in ("masked_fill", "masked_fill_"):
        return False if op.args["mask"] is value else None
    if op.name == "where" and op.args["condition"] is value:
        return bool(getattr(op.args.get("self"), "ndim", 0))
    if op.name in ("logical_not", "bitwise_not") or (op.name == "eq" and op.args["other"] == 0):
        negated = _passes_on(op.output)
        return None if negated is None else not negated
    return _passes_on(op.output) if op.name in ("slice", "view", "unsqueeze", "expand") else None


def _index_limit(value: Value, hint: Hint) -> int:
    """The size of the smallest thing that these integers index."""
    limits, pending, seen = [], [value], {value}
    while pending:
        current = pending.pop()
        for user in current.users:
            limit = _indexed_size(user, current, hint)
            if limit is not None:
                limits.append(limit)
                continue
            for output in user.outputs:
                if output not in seen and (output.storage == current.storage or user.name in _CARRIERS):
                    seen.add(output)
                    pending.append(output)
    return max(1, min(limits, default=2))


def _indexed_size(op: Op, index: Value, hint: Hint) -> int | None:
    args = op.args
    if op.name == "one_hot":
        return hint(op.output.shape[-1])
    source = args.get("weight") if op.name.startswith("embedding") else args.get("self")
    if not isinstance(source, Value) or not source.shape or source is index:
        return None
    if op.name.startswith("embedding") and args.get("indices") is index:
        return hint(source.shape[0])
    if op.name in _LOSSES and args.get("target") is index:
        return hint(source.shape[min(1, source.ndim - 1)])
    if index in values_in([args.get("index")]) or args.get("indices") is index:
        return hint(source.numel if args.get("dim") is None else source.shape[args["dim"]])
    if isinstance(args.get("indices"), (list, tuple)):
        sizes = [size for size, entry in zip(source.shape, args["indices"], strict=False) if entry is index]
        return min(map(hint, sizes), default=None)
    return None
