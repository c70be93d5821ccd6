"""Keeps the gradients of a join's inputs tied to each other once the join is gone."""

from typing import Any

import torch


class _Together(torch.autograd.Function):
    """Hands its tensors back. If one gets a gradient, the others get zeros, as a `cat` gives them."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients


def together(*tensors: torch.Tensor) -> Any:
    return _Together.apply(*tensors)  # type: ignore[no-untyped-call]
