"""The few things that a batched graph calls that are not ATen ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torchtidy.fx.call_text import Text, call_text
from torchtidy.fx.calls import call_for


@dataclass(frozen=True)
class Slot:
    """The place of a tensor or a size among an op's arguments."""

    position: int


@dataclass(eq=False)
class Vmapped:
    """One op under `torch.vmap`."""

    name: str
    overload: str
    args: dict[str, Any]
    in_dims: tuple[int | None, ...]
    _run: Callable[..., Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._run = torch.vmap(self._one_lane, self.in_dims, randomness="different")

    def __call__(self, *operands: Any) -> Any:
        return self._run(*operands)

    def as_python(self, operands: Sequence[Text]) -> str:
        names = [Text(f"arg{position}") for position in range(len(operands))]
        args = map_aggregate(self.args, lambda leaf: names[leaf.position] if isinstance(leaf, Slot) else leaf)
        body = (
            f"lambda {', '.join(name.source for name in names)}: {call_text(self.name, self.overload, args)}"
        )
        mapped = f"torch.vmap({body}, {self.in_dims}, randomness='different')"
        return f"{mapped}({', '.join(map(repr, operands))})"

    def _one_lane(self, *operands: Any) -> Any:
        args = map_aggregate(
            self.args, lambda leaf: operands[leaf.position] if isinstance(leaf, Slot) else leaf
        )
        function, positional, keywords = call_for(self.name, self.overload, args)
        return function(*positional, **keywords)


def join_watched(*groups: Sequence[torch.Tensor], stacked: bool = True) -> tuple[torch.Tensor, ...]:
    """Stack or concatenate each group, so that a lane whose result gets no gradient leaves its own at None.

    A plain join would give them zeros, on which an optimizer still decays weights and applies momentum. The
    last tensor returned is a witness to hand to `part_watched`: its gradient says which lanes had one.
    """
    return tuple(_Join.apply(len(groups[0]), stacked, *(tensor for group in groups for tensor in group)))


def part_watched(
    batch: torch.Tensor, witness: torch.Tensor, widths: list[int] | None = None
) -> tuple[torch.Tensor, ...]:
    """Copies of the lanes: of the first dim's entries, or with `widths`, of those parts of the last dim."""
    return tuple(_Part.apply(batch, witness, widths))


class _Join(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, stacked: bool, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        groups = (tensors[start : start + count] for start in range(0, len(tensors), count))
        return (*map(torch.stack if stacked else torch.cat, groups), torch.zeros(count, device="cpu"))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.count, stacked, *tensors = inputs
        ctx.lengths = None if stacked else [len(tensor) for tensor in tensors[: ctx.count]]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        *joined, witness = gradients
        # A compiler traces with tensors that have no values, and gives unused outputs zeros in any case.
        used = witness.tolist() if type(witness) is torch.Tensor else [True] * ctx.count
        results: list[torch.Tensor | None] = [None, None]
        for gradient in joined:
            if gradient is None:
                results += [None] * ctx.count
                continue
            dense = gradient.contiguous()  # or each parameter would copy its own part
            lanes = dense.unbind() if ctx.lengths is None else dense.split(ctx.lengths)
            results += (lane if wanted else None for lane, wanted in zip(lanes, used, strict=True))
        return tuple(results)


class _Part(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(batch: torch.Tensor, witness: torch.Tensor, widths: Any) -> tuple[torch.Tensor, ...]:
        if widths:
            return tuple(torch.ops.aten.split_with_sizes_copy(batch, widths, -1))
        return tuple(torch.ops.aten.unbind_copy(batch))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.widths, ctx.shapes = inputs[2], [lane.shape for lane in output]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return None, None, None
        pairs = zip(gradients, ctx.shapes, strict=True)
        lanes = [given.new_zeros(shape) if gradient is None else gradient for gradient, shape in pairs]
        used = torch.tensor([float(gradient is not None) for gradient in gradients], device="cpu")
        return torch.cat(lanes, -1) if ctx.widths else torch.stack(lanes), used, None
