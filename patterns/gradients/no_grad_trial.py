"""Forward ops with autograd on, against under `no_grad`."""

from collections.abc import Callable
from functools import cache

import torch

from torchtidy.estimate.subgraph import Subgraph
from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from .encoder_layers import EncoderLayerCall


def build(run: Run, match: Match) -> Trial:
    # These take another path without autograd, which their recorded ops cannot show, so the real layer runs.
    fusable: list[EncoderLayerCall] = match.details
    layer_like = cache(_layer)
    calls = [
        (layer_like(*_settings(call)), make_tensor(call.output).contiguous().requires_grad_())
        for call in fusable
    ]
    in_layers = {op for call in fusable for op in call.ops}
    others = [op for op in match.ops if op not in in_layers]

    def forward(*, gradients: bool) -> Callable[[], object]:
        rest = Subgraph(others, run.dataflow()).callable(gradients=gradients) if others else list

        def call() -> object:
            with torch.set_grad_enabled(gradients):
                return [layer(batch) for layer, batch in calls], rest()

        return call

    return Trial(
        before=forward(gradients=True),
        after=forward(gradients=False),
        device=match.ops[0].output.device,
        basis=f"{len(match.ops):,} ops at the recorded shapes, with autograd and without",
    )


def _settings(call: EncoderLayerCall) -> tuple[int, int, int, str, bool, str, str]:
    output = call.output
    return (
        output.shape[-1],
        call.heads,
        call.hidden,
        call.activation,
        call.norm_first,
        output.device,
        output.dtype,
    )


def _layer(
    width: int, heads: int, hidden: int, activation: str, norm_first: bool, device: str, dtype: str
) -> torch.nn.Module:
    return torch.nn.TransformerEncoderLayer(
        width,
        heads,
        hidden,
        activation=activation,
        batch_first=True,
        norm_first=norm_first,
        device=device,
        dtype=getattr(torch, dtype),
    ).eval()
