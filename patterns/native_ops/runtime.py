"""What `fuse-native` calls at run time, where the native op alone would differ from the original."""

from dataclasses import dataclass
from functools import lru_cache, reduce
from math import inf, log, nan, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .attention import HIDING_FILL, hides_any_score

# Below this, a row's largest bias takes so many digits that the fused backward cannot recover its weights.
_DROWNING_BIAS = -64.0
_NO_WEIGHT = 200.0  # a score this far below its row's best, drowning bias included, counts for nothing


@dataclass(frozen=True)
class Plan:
    """What the original does to the scores. Each step but "scale" takes the next mask."""

    steps: tuple[tuple[str, float], ...]
    dropout: float

    def masked_scaled_dot_product_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor
    ) -> Tensor:
        """For masks that all fill the scores that they hide with one number."""
        actions, fills = zip(*(step for step in self.steps if step[0] != "scale"), strict=True)
        shown = (
            ~mask if action == "hide" else mask.clone() for action, mask in zip(actions, masks, strict=True)
        )
        if self._may_outweigh(self._weakest_fill, query, key):
            return self._as_written(query, key, value, masks)
        allowed = reduce(torch.logical_and, shown)
        can_check = _is_readable(allowed)
        if can_check and _is_causal(allowed, query, key):
            result = self._native(query, key, value, None)
        elif can_check and _bytes(allowed).amax(-1).min():
            result = self._native(query, key, value, allowed)
        else:
            # A finite fill of a whole row makes it attend evenly, as a query of zeros does.
            blind = ~allowed.any(-1, keepdim=True)
            result = self._native(query.masked_fill(blind, 0), key, value, allowed | blind)
            result = result.masked_fill(blind, nan) if fills[0] == -inf else result
        # The native op lets a NaN through from a key that is hidden.
        if can_check and result.detach().sum().isnan():
            return self._as_written(query, key, value, masks)
        return result

    def biased_scaled_dot_product_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor
    ) -> Tensor:
        """The native op, unless the masks hide a whole row: then the original's steps."""
        bias = self._apply(query.new_zeros(()), masks)
        if not query.is_cpu:
            return self._native(query, key, value, bias)
        is_drowned = not _is_readable(bias) or not bias.amax(-1).min() > _DROWNING_BIAS
        if is_drowned or self._may_outweigh(self._weakest_fill, query, key):
            return self._as_written(query, key, value, masks)
        is_causal = _is_causal(bias > HIDING_FILL, query, key) and not bias.tril().count_nonzero()
        if is_causal:
            highest = bias.masked_fill(bias == 0, -inf).max().item()
            is_causal = not self._may_outweigh(highest, query, key)
        return self._native(query, key, value, None if is_causal else bias)

    @property
    def _scale(self) -> float:
        return prod(number for action, number in self.steps if action == "scale")

    @property
    def _weakest_fill(self) -> float:
        """The highest number that a hidden score has by the time of the softmax."""
        fill = -inf
        for action, number in self.steps:
            fill = fill * number if action == "scale" else fill if action == "add" else max(fill, number)
        return fill

    def _may_outweigh(self, fill: float, query: Tensor, key: Tensor) -> bool:
        """Whether scores can be so large that one which was hidden with this number still gets weight."""
        if hides_any_score(fill, str(query.dtype).removeprefix("torch.")):
            return False
        if not _is_readable(query):
            return True
        longest_query, longest_key = (each.detach().norm(dim=-1).max().item() for each in (query, key))
        return not 2 * self._scale * longest_query * longest_key + _NO_WEIGHT < -fill

    def _native(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Without a mask, it is causal."""
        scale = self._scale
        if mask is not None and (mask.size(-1) != key.size(-2) or mask.stride(-1) != 1):
            # CUDA's fused kernels read a mask's keys side by side in memory.
            mask = mask.expand(*mask.shape[:-1], key.size(-2)).clone(memory_format=torch.contiguous_format)
        result = scaled_dot_product_attention(
            query, key, value, mask, self.dropout, mask is None, scale=scale
        )
        return finished(
            result, query, key, value, mask, scale=scale, dropout=self.dropout, is_causal=mask is None
        )

    def _as_written(self, query: Tensor, key: Tensor, value: Tensor, masks: tuple[Tensor, ...]) -> Tensor:
        return self._apply(query @ key.mT, masks).softmax(-1) @ value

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


def checked_log_softmax(source: Tensor, *, dim: int, dtype: str) -> Tensor:
    """`log_softmax`, unless a probability underflows: then its log is -inf or imprecise, as it was."""
    kind = getattr(torch, dtype)
    result = source.log_softmax(dim, kind)
    if _is_readable(result) and (not result.numel() or result.detach().min() > log(torch.finfo(kind).tiny)):
        return result
    return source.softmax(dim, kind).log()


def _is_readable(tensor: Tensor) -> bool:
    """False while a compiler traces, when a tensor has no data, and where a read would stall a device."""
    return type(tensor) is Tensor and tensor.is_cpu


def _bytes(mask: Tensor) -> Tensor:
    """The same mask, which a CPU reduces many times faster as bytes than as booleans."""
    return mask.view(torch.uint8)


def _is_causal(allowed: Tensor, query: Tensor, key: Tensor) -> bool:
    square = (query.size(-2), key.size(-2))
    if allowed.shape != (1, 1, *square):
        return False
    return not _bytes(allowed).bitwise_xor(_causal_mask(*square)).max()


@lru_cache(maxsize=4)
def _causal_mask(queries: int, keys: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.uint8, device="cpu").tril_()


def finished(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    """The native op's result made like the original's: dense, free to change, twice differentiable."""
    if not result.requires_grad:
        return result.contiguous()
    if dropout:
        return result.clone(memory_format=torch.contiguous_format)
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
