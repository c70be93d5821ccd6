"""Stand-ins for recorded tensors: the same shape, strides, dtype and device, with made-up values."""

import math
from collections.abc import Collection

import torch

from torchtidy.dataflow.graph import Op, Value, values_in

_LOSSES = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"})
# Ops whose result holds the numbers of their input, so a limit on the result is a limit on the input.
_CARRIERS = frozenset({"item", "_local_scalar_dense", "to", "clone", "contiguous", "reshape", "flatten", "repeat"})


def make_tensor(
    value: Value, *, dtype: str | None = None, device: str | None = None, below: int | None = None
) -> torch.Tensor:
    """A tensor laid out like `value`, without gradients. Integers are valid for what the graph indexes with them."""
    kind = getattr(torch, dtype or value.dtype)
    extent = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride, strict=True))
    count = extent if value.numel else 0
    where = device or value.device
    if kind.is_floating_point or kind.is_complex:
        flat = _real_numbers(value, count, where).to(kind)
    else:
        limit = 2 if kind == torch.bool else min(below or index_limit(value), torch.iinfo(kind).max)
        flat = torch.randint(limit, (count,), device=where).to(kind)
    # Detached, so that it is a tensor of its own and not a view of `flat`.
    return flat.as_strided(value.shape, value.stride).detach()


def _real_numbers(value: Value, count: int, device: str) -> torch.Tensor:
    numbers = torch.empty(count, device=device)
    if any(user.name.startswith(("log", "sqrt", "rsqrt", "binary_cross")) for user in value.users):
        return numbers.uniform_(0.1, 0.9)
    # Weights are scaled as initialisers scale them, or deep chains overflow and time the wrong arithmetic.
    fan_in = math.prod(value.shape[1:]) if value.is_parameter else 1
    reach = 1.5 / math.sqrt(max(fan_in, 1))
    return numbers.uniform_(-reach, reach)


def index_limit(value: Value, ops: Collection[Op] | None = None) -> int:
    """The size of the smallest thing that these integers index."""
    limits, pending, seen = [], [value], {value}
    while pending:
        current = pending.pop()
        for user in current.users:
            if ops is not None and user not in ops:
                continue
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
