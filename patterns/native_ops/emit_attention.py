"""How `fuse-native` writes attention as `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import inf, isclose, prod
from typing import TYPE_CHECKING

from torchtidy.fx.base import Declined, NotFaster
from torchtidy.fx.emitting import cast, expand, permute, private, reshape
from torchtidy.graph.ops import Size, Value

from .attention import Attention
from .attention_walk import Arranged, ScoreOp

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

# A CPU's fused backward gains where ops are so small that calling them is the cost, and where the scores far
# outnumber the queries' features. In between it can lose.
_FEW_SCORES = 4096
_MANY_KEYS, _MANY_CAUSAL_KEYS, _KEYS_PER_FEATURE = 512, 256, 8
_WEAK_FILL = "large scores could outweigh the number that hides others"


def emit_attention(match: Attention, edit: Editor) -> Value:
    from . import runtime

    _decide(match, edit)
    query, key, value = (_heads(match, part, edit) for part in (match.query, match.key, match.value))
    for name, factor in match.query_scales:
        is_tensor = isinstance(factor, Value) and factor.ndim
        query = edit.call(name, query, _four_dims(edit, factor, match.batch) if is_tensor else factor)
    masks = [] if match.is_causal else match.masks
    is_trained = match.result.requires_grad
    if edit.by_hand:
        result = _in_plain_pytorch(match, masks, (query, key, value), edit)
    elif not masks:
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
        if match.has_weak_fill and query.device != "cpu":
            raise Declined(f"{_WEAK_FILL}, and a check would stall")
        plan = runtime.Plan(tuple((step.action, step.number) for step in match.steps), match.dropout)
        tensors = [_four_dims(edit, step.mask, match.batch) for step in match.steps if step.mask]
        attend = (
            plan.biased_scaled_dot_product_attention if adds else plan.masked_scaled_dot_product_attention
        )
        (result,) = edit.function(attend, query, key, value, *tensors)
    edit.note("scaled_dot_product_attention" + (", causal" if match.is_causal else ""))
    shape = [match.result.shape[match.result_order.index(dim)] for dim in range(match.result.ndim)]
    return permute(edit, reshape(edit, result, shape), match.result_order)


def _in_plain_pytorch(
    match: Attention, masks: list[ScoreOp], heads: tuple[Value, Value, Value], edit: Editor
) -> Value:
    """The native op without the checks that the pass makes in each call."""
    query, key, value = heads
    if match.assumed and sum(step.action == "scale" for step in match.steps) > 1:
        raise Declined("the factors on the scores were not recorded")
    if match.has_weak_fill:
        edit.may_differ(_WEAK_FILL)
    if -inf in match.assumed.values():
        edit.may_differ("the number that hides scores was not recorded")
    if match.result.requires_grad and any(op.begins and not op.begins.is_plain for op in edit.graph.ops):
        edit.may_differ("the native op has no second derivative")
    tensors = [_four_dims(edit, step.mask, match.batch) for step in masks if step.mask]
    if any(step.action == "add" for step in masks) or len({step.number for step in masks}) > 1:
        edit.may_differ("where the mask hides a whole row, the native op gives other results")
        mask = _as_bias(masks, tensors, query, edit)
    elif masks:
        pairs = zip(masks, tensors, strict=True)
        shown = [edit.call("bitwise_not", each) if step.action == "hide" else each for step, each in pairs]
        mask = reduce(partial(edit.call, "__and__"), shown)
        if masks[0].number != -inf:  # a row that is hidden whole attends evenly, as a query of zeros does
            blind = edit.call("bitwise_not", edit.call("any.dim", mask, -1, True))
            query, mask = edit.call("masked_fill", query, blind, 0), edit.call("__or__", mask, blind)
    else:
        mask = None
    if mask is not None and (mask.shape[-1] != key.shape[-2] or mask.stride[-1] != 1):
        mask = edit.call("contiguous", expand(edit, mask, (*mask.shape[:-1], key.shape[-2])))
    is_usual = not match.assumed and isclose(match.scale**2 * key.shape[-1], 1)
    options = (mask, match.dropout, match.is_causal)
    scale = None if is_usual else match.scale
    return edit.call("scaled_dot_product_attention", query, key, value, *options, scale=scale)


def _as_bias(masks: list[ScoreOp], tensors: list[Value], query: Value, edit: Editor) -> Value:
    bias = None
    for step, mask in zip(masks, tensors, strict=True):
        if step.action == "add":
            mask = cast(edit, mask, query.dtype)
            mask = mask if step.number == 1 else edit.call("mul.Scalar", mask, step.number)
            bias = mask if bias is None else edit.call("add", bias, mask)
        else:
            shown = edit.call("bitwise_not", mask) if step.action == "hide" else mask
            bias = edit.call("where", shown, bias or edit.call("new_zeros", query, []), step.number)
    assert bias is not None
    return bias


def _decide(match: Attention, edit: Editor) -> None:
    if (reason := match.unfused_because) is not None:
        raise NotFaster(reason)
    if match.dropout and not edit.allow_random:
        edit.may_differ("the native op would drop other weights", ": allow_random=True permits that")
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
    if edit.by_hand and len(batch) == 2 and value.ndim == 2:
        return value
    shape = [1] * (len(batch) + 2 - value.ndim) + list(value.shape)
    if len(batch) > 2 and any(size != 1 for size in shape[:-3]):
        shape[:-3] = batch[:-1]
        value = expand(edit, value, shape)
    return reshape(edit, value, (*_two_dims(shape[:-2]), *shape[-2:]))
