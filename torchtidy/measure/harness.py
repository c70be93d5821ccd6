"""Calling a graph forward and backward, with the same inputs, modes and gradients each time."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Harness:
    """The inputs, modes and output gradients that a graph and its rewrites share."""

    inputs: list[Any]
    device: str
    gets_gradient: Sequence[bool] | bool  # by output
    written: Collection[int] = ()
    grad_enabled: bool = True
    autocast: str | None = None
    _seeds: dict[int, torch.Tensor] = field(default_factory=dict)

    def modes(self) -> AbstractContextManager[Any]:
        if self.autocast is None or self.device == "meta":
            return nullcontext()
        return torch.autocast(torch.device(self.device).type, getattr(torch, self.autocast))

    @property
    def has_backward(self) -> bool:
        wanted = self.gets_gradient if isinstance(self.gets_gradient, bool) else any(self.gets_gradient)
        return self.grad_enabled and bool(self._leaves) and (wanted or bool(self.written))

    @property
    def _leaves(self) -> list[torch.Tensor]:
        return [given for given in self.inputs if isinstance(given, torch.Tensor) and given.requires_grad]

    def callable(self, forward: Callable[..., Any], *, backward: bool = True) -> Callable[[], object]:
        # A module's own call runs the user's global hooks, and a GraphModule's prints its errors.
        forward, leaves = getattr(forward, "forward", forward), self._leaves
        backward = backward and self.has_backward
        # A write would tie an input into this call's autograd graph, so each call writes to a copy.
        copied = self.written if self.grad_enabled and leaves else ()

        def call() -> object:
            with torch.set_grad_enabled(self.grad_enabled), self.modes():
                inputs = list(self.inputs)
                for position in copied:
                    inputs[position] = inputs[position].clone()
                outputs = forward(*inputs)
            if not backward:
                return outputs
            roots, seeds = self._roots([*outputs, *(inputs[position] for position in copied)])
            return torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else outputs

        return call

    def _roots(self, outputs: list[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        wanted = () if isinstance(self.gets_gradient, bool) else self.gets_gradient
        roots, seeds = [], []
        for position, output in enumerate(outputs):
            if getattr(output, "requires_grad", False) and (position >= len(wanted) or wanted[position]):
                if position not in self._seeds:
                    self._seeds[position] = torch.randn(output.shape, device=output.device).to(output.dtype)
                roots.append(output)
                seeds.append(self._seeds[position])
        return roots, seeds
