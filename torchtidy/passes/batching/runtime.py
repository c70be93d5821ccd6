"""The few things that a batched graph calls that are not ATen ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtidy.passes.metadata import mapped
from torchtidy.passes.spelling import call_for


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

    def _one_lane(self, *operands: Any) -> Any:
        args = mapped(self.args, lambda leaf: operands[leaf.position] if isinstance(leaf, Slot) else leaf)
        function, positional, keywords = call_for(self.name, self.overload, args)
        return function(*positional, **keywords)


def stack_watched(*groups: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Stack each group of operands so that a lane whose result gets no gradient leaves its operands with None.

    A plain `stack` would give them zeros, on which an optimizer still decays weights and applies momentum. The
    last tensor returned is a witness to hand to `unbind_watched`: its gradient says which lanes had one.
    """
    return tuple(_Stack.apply(len(groups[0]), *(tensor for group in groups for tensor in group)))


def unbind_watched(batch: torch.Tensor, witness: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(_Unbind.apply(batch, witness))


class _Stack(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        stacks = [torch.stack(tensors[start : start + count]) for start in range(0, len(tensors), count)]
        return (*stacks, torch.zeros(count, device="cpu"))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.count = inputs[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        *stacks, witness = gradients
        # A compiler traces with tensors that have no values, and gives unused outputs zeros in any case.
        used = witness.tolist() if type(witness) is torch.Tensor else [True] * ctx.count
        lanes = ([None] * ctx.count if stack is None else stack.contiguous().unbind() for stack in stacks)
        return (
            None,
            *(lane if wanted else None for group in lanes for lane, wanted in zip(group, used, strict=True)),
        )


class _Unbind(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(batch: torch.Tensor, witness: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.unbind_copy(batch))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = next((gradient for gradient in gradients if gradient is not None), None)
        if given is None:
            return None, None
        zeros = torch.zeros_like(given)
        batch = torch.stack([zeros if gradient is None else gradient for gradient in gradients])
        used = [float(gradient is not None) for gradient in gradients]
        return batch, torch.tensor(used, device="cpu")
