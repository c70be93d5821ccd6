"""What rewritten attention calls at run time, where the native op alone would not behave as the original did."""

from dataclasses import dataclass
from math import inf, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Below this, a row's largest bias takes so many digits that the fused backward no longer recovers its weights.
_DROWNING_BIAS = -64.0


def maybe_causal_attention(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, scale: float
) -> Tensor:
    """Skips the hidden half if the mask turns out to be the causal one."""
    if _is_readable(allowed) and torch.equal(allowed, torch.ones_like(allowed).tril_()):
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    return scaled_dot_product_attention(query, key, value, allowed, scale=scale)


@dataclass(frozen=True)
class Plan:
    """What the original does to the scores. Each step but "scale" takes the next mask."""

    steps: tuple[tuple[str, float], ...]
    dropout: float
    checks_rows: bool

    def biased_attention(self, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> Tensor:
        """The native op, unless the masks hide a whole row: then the original's steps."""
        bias = self._apply(query.new_zeros(()), masks)
        if self.checks_rows and not (_is_readable(bias) and bool(bias.amax(-1).min() > _DROWNING_BIAS)):
            return self._apply(query @ key.mT, masks).softmax(-1) @ value
        scale = prod(number for action, number in self.steps if action == "scale")
        result = scaled_dot_product_attention(query, key, value, bias, self.dropout, scale=scale)
        if result.requires_grad:
            return twice_differentiable(result, query, key, value, bias, False, scale)
        return result.contiguous()

    def _apply(self, scores: Tensor, masks: tuple[Tensor, ...]) -> Tensor:
        remaining = iter(masks)
        for action, number in self.steps:
            if action == "scale":
                scores = scores * number
            elif action == "add":
                scores = scores.add(next(remaining).to(scores.dtype), alpha=number)
            elif action == "hide":
                scores = torch.where(next(remaining), number, scores)
            else:
                scores = torch.where(next(remaining), scores, number)
        return scores


def _is_readable(tensor: Tensor) -> bool:
    """False while a compiler traces, when a tensor has no data."""
    return type(tensor) is Tensor


def twice_differentiable(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """A copy of the native op's result, whose gradient can be differentiated again, as a gradient penalty does."""
    copy: Tensor = _TwiceDifferentiable.apply(result, query, key, value, mask, is_causal, scale)
    return copy


class _TwiceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, *arguments: Any) -> Tensor:
        *tensors, context.is_causal, context.scale = arguments
        context.save_for_backward(*tensors)
        return result.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradient, None, None, None, None, None, None
        # Fused kernels have no second derivative, so under create_graph the gradient goes round them.
        query, key, value, mask = context.saved_tensors
        scores = query @ key.mT * context.scale
        if context.is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if mask is not None:
            scores = scores.masked_fill(~mask, -inf) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(-1)
        to_weights = gradient @ value.mT
        to_scores = weights * (to_weights - (weights * to_weights).sum(-1, keepdim=True)) * context.scale
        return None, to_scores @ key, to_scores.mT @ query, weights.mT @ gradient, None, None, None
