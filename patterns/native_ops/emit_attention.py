"""How `fuse-native` writes attention as `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from torchtidy.fx.base import Declined, NotFaster
from torchtidy.fx.emitting import cast, expand, permute, private, reshape
from torchtidy.graph.ops import Size, Value

from .attention import Attention
from .attention_walk import Arranged

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

# A CPU's fused backward gains where ops are so small that calling them is the cost, and where the scores far
# outnumber the queries' features. In between it can lose.
_FEW_SCORES = 4096
_MANY_KEYS, _MANY_CAUSAL_KEYS, _KEYS_PER_FEATURE = 512, 256, 8


def emit_attention(match: Attention, edit: Editor) -> Value:
    from . import runtime

    _decide(match, edit)
    query, key, value = (_heads(match, part, edit) for part in (match.query, match.key, match.value))
    for name, factor in match.query_scales:
        is_tensor = isinstance(factor, Value) and factor.ndim
        query = edit.call(name, query, _four_dims(edit, factor, match.batch) if is_tensor else factor)
    masks = [] if match.is_causal else match.masks
    is_trained = match.result.requires_grad
    if not masks:
        options = (None, match.dropout, match.is_causal)
        result = edit.call("scaled_dot_product_attention", query, key, value, *options, scale=match.scale)
        if is_trained:
            finish = partial(
                runtime.finished, scale=match.scale, dropout=match.dropout, is_causal=match.is_causal
            )
            (result,) = edit.function(finish, result, query, key, value)
    else:
        adds = any(step.action == "add" for step in masks) or len({step.number for step in masks}) > 1
        if adds and query.device != "cpu" and (is_trained or len(masks) > 1):
            raise Declined(
                "the mask may hide a whole row, where the native op differs, and a check would stall"
            )
        plan = runtime.Plan(tuple((step.action, step.number) for step in match.steps), match.dropout)
        tensors = [_four_dims(edit, step.mask, match.batch) for step in match.steps if step.mask]
        attend = (
            plan.biased_scaled_dot_product_attention if adds else plan.masked_scaled_dot_product_attention
        )
        (result,) = edit.function(attend, query, key, value, *tensors)
    edit.note("scaled_dot_product_attention" + (", causal" if match.is_causal else ""))
    shape = [match.result.shape[match.result_order.index(dim)] for dim in range(match.result.ndim)]
    return permute(edit, reshape(edit, result, shape), match.result_order)


def _decide(match: Attention, edit: Editor) -> None:
    if (reason := match.unfused_because) is not None:
        raise NotFaster(reason)
    if match.dropout and not edit.allow_random:
        raise Declined("the native op would drop other weights: allow_random=True permits that")
    if 0 in (*match.result.shape, *match.key.shape):
        raise Declined("a tensor is empty")
    if match.result.device == "cpu" and match.result.requires_grad:
        scores = edit.graph.hint(match.anchor.output.numel)
        queries, keys, features = map(edit.graph.hint, (match.query.shape[-2], *match.key.shape[-2:]))
        many = _MANY_CAUSAL_KEYS if match.is_causal or match.may_be_causal else _MANY_KEYS
        if scores > _FEW_SCORES and min(queries, keys) < max(many, _KEYS_PER_FEATURE * features):
            edit.require_faster()


def _heads(match: Attention, part: Arranged, edit: Editor) -> Value:
    """The operand as (batch, heads, rows, features) with dense rows, which is what fused kernels take."""
    value = part.value
    if match.result.requires_grad:
        value = private(edit, value, since=match.ops[-1], from_caller=True)
    value = permute(edit, cast(edit, value, match.result.dtype), part.order)
    value = expand(edit, value, (*match.product_batch, *value.shape[-2:]))
    value = reshape(edit, value, (*_two_dims(match.batch), *value.shape[-2:]))
    return value if value.stride[-1] == 1 else edit.call("contiguous", value)


def _two_dims(batch: Sequence[Size]) -> tuple[Size, Size]:
    return prod(batch[:-1]), prod(batch[-1:])


def _four_dims(edit: Editor, value: Value, batch: Sequence[Size]) -> Value:
    """Something that broadcasts against the scores, for scores whose batch has become two dims."""
    shape = [1] * (len(batch) + 2 - value.ndim) + list(value.shape)
    if len(batch) > 2 and any(size != 1 for size in shape[:-3]):
        shape[:-3] = batch[:-1]
        value = expand(edit, value, shape)
    return reshape(edit, value, (*_two_dims(shape[:-2]), *shape[-2:]))
