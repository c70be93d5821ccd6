"""Stand-ins for recorded tensors: the same shape, strides, dtype and device, with made-up values."""

import math

import torch
from msgspec import Struct

from torchtidy.dataflow.graph import Op, Value, values_in

_LOSSES = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"})
_NEED_POSITIVE = frozenset({"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "binary_cross_entropy"})
# Ops whose result holds the numbers of their input, so a limit on the result is a limit on the input.
_CARRIERS = frozenset(
    {"item", "_local_scalar_dense", "to", "clone", "contiguous", "reshape", "flatten", "repeat"}
)


class TensorSpec(Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str
    requires_grad: bool
    low: float
    high: float

    @classmethod
    def of(cls, value: Value) -> "TensorSpec":
        low, high = _range_of(value)
        return cls(value.shape, value.stride, value.dtype, value.device, value.requires_grad, low, high)

    def make(self, *, dtype: str | None = None, device: str | None = None) -> torch.Tensor:
        kind = getattr(torch, dtype or self.dtype)
        extent = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        count, where = extent if math.prod(self.shape) else 0, device or self.device
        if kind.is_floating_point or kind.is_complex:
            flat = torch.empty(count, dtype=torch.float32, device=where).uniform_(self.low, self.high)
        else:
            flat = torch.randint(int(self.low), int(self.high), (count,), device=where)
        # Detached, so that it is a tensor of its own and not a view of `flat`.
        return flat.to(kind).as_strided(self.shape, self.stride).detach()


def make_tensor(value: Value, *, dtype: str | None = None, device: str | None = None) -> torch.Tensor:
    """A tensor laid out like `value`, without gradients. Integers are valid for whatever they index."""
    return TensorSpec.of(value).make(dtype=dtype, device=device)


def _range_of(value: Value) -> tuple[float, float]:
    if value.dtype == "bool":
        return 0, 2
    if "int" in value.dtype:
        return 0, min(_index_limit(value), torch.iinfo(getattr(torch, value.dtype)).max)
    if any(user.name in _NEED_POSITIVE for user in value.users):
        return 0.1, 0.9
    # Weights are scaled as initialisers scale them, or deep chains overflow and time the wrong arithmetic.
    fan_in = math.prod(value.shape[1:]) if value.is_parameter else 1
    reach = 1.5 / math.sqrt(max(fan_in, 1))
    return -reach, reach


def _index_limit(value: Value) -> int:
    """The size of the smallest thing that these integers index."""
    limits, pending, seen = [], [value], {value}
    while pending:
        current = pending.pop()
        for user in current.users:
            limit = _indexed_size(user, current)
            if limit is not None:
                limits.append(limit)
                continue
            for output in user.outputs:
                if output not in seen and (output.storage == current.storage or user.name in _CARRIERS):
                    seen.add(output)
                    pending.append(output)
    return max(1, min(limits, default=2))


def _indexed_size(op: Op, index: Value) -> int | None:
    args = op.args
    if op.name == "one_hot":
        return int(args["num_classes"] if args["num_classes"] > 0 else op.output.shape[-1])
    source = args.get("weight") if op.name.startswith("embedding") else args.get("self")
    if not isinstance(source, Value) or not source.shape or source is index:
        return None
    if op.name.startswith("embedding") and args.get("indices") is index:
        return int(source.shape[0])
    if op.name in _LOSSES and args.get("target") is index:
        return int(source.shape[min(1, source.ndim - 1)])
    if index in values_in([args.get("index")]) or args.get("indices") is index:
        return int(source.numel if args.get("dim") is None else source.shape[args["dim"]])
    if isinstance(args.get("indices"), (list, tuple)):
        sizes = [size for size, entry in zip(source.shape, args["indices"], strict=False) if entry is index]
        return min(sizes, default=None)
    return None
