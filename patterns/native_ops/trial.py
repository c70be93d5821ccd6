"""A hand-written kernel against the native op as a person would call it, without the pass's precautions."""

from typing import Any

import torch
from torch.nn import functional

from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import exercise_of, module_of
from torchtidy.graph.ops import Value
from torchtidy.graph.regions import outside_inputs
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from .attention import Attention
from .attention_walk import Arranged
from .formulas import Activation, HandWritten, Norm
from .softmaxes import LogSoftmax

_Tensors = dict[Value | None, Any]


def build(kernel: HandWritten, run: Run, match: Match) -> Trial:
    recipe = Recipe.of(match.ops, run.dataflow(), match.assumed)
    # Only the result takes a gradient, not what is made on the side.
    last = sum(len(op.outputs) for op in match.ops if op.index >= kernel.ops[-1].index)
    recipe.outputs = [output for output in recipe.outputs if output.at == -last]
    exercise = exercise_of(recipe)
    values = [value for value in outside_inputs(match.ops) if not value.is_number]

    class Native(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
            return (_native(kernel, {None: None, **dict(zip(values, inputs, strict=True))}),)

    return Trial(
        before=exercise.callable(module_of(recipe)),
        after=exercise.callable(Native()),
        device=recipe.device,
        basis="the matched ops were replayed at the recorded shapes against the native op, "
        + ("forward and backward" if exercise.has_backward else "forward"),
    )


def _native(kernel: HandWritten, tensors: _Tensors) -> Any:
    if isinstance(kernel, Attention):
        return _attention(kernel, tensors)
    if isinstance(kernel, LogSoftmax):
        result = tensors[kernel.softmax.source].log_softmax(kernel.softmax.dim)
        return result.flatten()[: kernel.result.numel].view(kernel.result.shape)
    if isinstance(kernel, Norm):
        x = tensors[kernel.source] if kernel.is_trailing else tensors[kernel.source].movedim(1, -1)
        affine = [tensors[v].view(kernel.shape).to(x.dtype) for v in (kernel.weight, kernel.bias) if v]
        result = getattr(functional, kernel.function)(x, kernel.shape, *affine)
        result = result if kernel.is_trailing else result.movedim(-1, 1)
    else:
        assert isinstance(kernel, Activation)
        name, _, approximate = kernel.function.partition("_")
        result = getattr(functional, name)(
            tensors[kernel.source], **({"approximate": "tanh"} if approximate else {})
        )
    for factor in kernel.factors:
        result = result * tensors[factor]
    return result.to(getattr(torch, kernel.result.dtype))


def _attention(attention: Attention, tensors: _Tensors) -> torch.Tensor:
    def four_dims(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[(None,) * (4 - tensor.ndim)].flatten(0, -4)

    def heads(part: Arranged) -> torch.Tensor:
        tensor = tensors[part.value].permute(part.order).expand(*attention.product_batch, -1, -1)
        tensor = four_dims(tensor.reshape(*attention.batch, *tensor.shape[-2:]))
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    query, key, value = map(heads, (attention.query, attention.key, attention.value))
    is_causal, mask = attention.is_causal or attention.may_be_causal, None
    for step in () if is_causal else attention.masks:
        given = tensors[step.mask]
        given = given.to(query.dtype) if step.action == "add" or len(attention.masks) > 1 else given
        mask = given if mask is None else mask + given
    if mask is not None:
        mask = four_dims(mask.expand(*attention.batch, -1, -1) if len(attention.batch) > 2 else mask)
    result = functional.scaled_dot_product_attention(query, key, value, mask, attention.dropout, is_causal)
    shape = [
        attention.result.shape[attention.result_order.index(dim)] for dim in range(attention.result.ndim)
    ]
    return result.reshape(shape).permute(attention.result_order)
