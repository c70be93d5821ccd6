"""Calls of `nn.TransformerEncoderLayer` that would be one fused op without autograd."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from torchtidy.graph.ops import Op, Value

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class EncoderLayerCall:
    ops: list[Op]
    output: Value
    heads: int
    hidden: int
    activation: str
    norm_first: bool

    @property
    def settings(self) -> tuple[object, ...]:
        output = self.output
        return (
            output.shape[-1],
            self.heads,
            self.hidden,
            self.activation,
            self.norm_first,
            output.device,
            output.dtype,
        )

    def layer(self) -> torch.nn.Module:
        """One like the user's, with weights of its own."""
        import torch

        sizes = self.output.shape[-1], self.heads, self.hidden
        layer = torch.nn.TransformerEncoderLayer(
            *sizes, activation=self.activation, batch_first=True, norm_first=self.norm_first
        )
        return layer.to(self.output.device, getattr(torch, self.output.dtype)).eval()


def encoder_layer_calls(ops: Sequence[Op], in_eval_mode: Collection[int]) -> list[EncoderLayerCall]:
    calls = []
    for path, group in groupby(ops, _layer_path):
        if path is not None:
            calls += [call for body in _one_per_call(list(group)) if (call := _describe(body, in_eval_mode))]
    return calls


def _layer_path(op: Op) -> str | None:
    if not any(
        frame.file.replace("\\", "/").endswith("torch/nn/modules/transformer.py") for frame in op.site.frames
    ):
        return None
    path = op.site.module
    last = path.rpartition(".")[2]
    is_part = last.rstrip("0123456789") in (
        "self_attn",
        "multihead_attn",
        "linear",
        "norm",
        "dropout",
        "activation",
    )
    return path.rpartition(".")[0] if is_part else path


def _one_per_call(ops: list[Op]) -> list[list[Op]]:
    """A model of one layer may be called several times in a row."""
    calls = sum(op.name == "scaled_dot_product_attention" for op in ops)
    length = len(ops) // max(calls, 1)
    return [ops[start : start + length] for start in range(0, len(ops), length)]


def _describe(ops: list[Op], in_eval_mode: Collection[int]) -> EncoderLayerCall | None:
    names = [op.name for op in ops]
    activation = next((name for name in ("relu", "gelu") if name in names), None)
    if names.count("scaled_dot_product_attention") != 1 or names.count("layer_norm") != 2 or not activation:
        return None
    attention = ops[names.index("scaled_dot_product_attention")]
    heads = attention.args["query"].shape[1]
    weights = [value for op in ops for value in op.inputs if value.is_parameter]
    # With `batch_first`, the attention module itself transposes its input.
    batch_first = any(
        op.name == "transpose" and op.site.frames[0].file.endswith("activation.py") for op in ops
    )
    in_eval = all(weight.object_id in in_eval_mode for weight in weights)
    if not batch_first or not in_eval or heads % 2 or attention.autocast or ops[-1].output.ndim != 3:
        return None
    hidden = ops[names.index(activation)].output.shape[-1]
    return EncoderLayerCall(ops, ops[-1].output, heads, hidden, activation, names[0] == "layer_norm")
