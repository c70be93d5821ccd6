"""An optimizer as the run has it, against the same with `fused` or `foreach`."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchtidy.analysis.facts import Optimizer
from torchtidy.analysis.pattern import Match
from torchtidy.analysis.run import Run
from torchtidy.dataflow.gradients import parameter_ids
from torchtidy.estimate.sandbox import free_bytes
from torchtidy.estimate.trial import CannotReplay, Trial

_TENSORS_PER_PARAMETER = 10  # two copies of it, its gradient, its state and temporaries


def build(run: Run, match: Match) -> Trial:
    described, option, ops = match.details
    updated = parameter_ids(run.dataflow(), ops)
    changes = {"foreach": None, "fused": None, option: True}
    before, after = replica(described, updated), replica(described, updated, settings=changes)
    parameters = [parameter for group in before.param_groups for parameter in group["params"]]
    return Trial(
        before=before.step,
        after=after.step,
        device=str(parameters[0].device),
        basis=f"{described.stock} over {len(parameters)} parameters of the recorded shapes, {option} or not",
        per_step=match.count or 1,
    )


def replica(
    described: Optimizer,
    updated: Collection[int] = (),
    *,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
) -> torch.optim.Optimizer:
    """The optimizer over our own tensors, with gradients. `updated` picks parameters, where it is known."""
    kind = getattr(torch.optim, described.stock or "", None)
    if kind is None:
        raise CannotReplay(f"{described.name} is not one of torch's optimizers")
    accepted = inspect.signature(kind).parameters
    groups = []
    for group in described.groups:
        chosen = [p for p in group.parameters if p.requires_grad and (not updated or p.object_id in updated)]
        if chosen:
            _check_room(chosen[0].device, sum(torch.Size(p.shape).numel() for p in chosen))
            options = {**group.settings, **(settings or {})}
            tensors = [_with_gradient(p.shape, dtype or p.dtype, p.device) for p in chosen]
            groups.append(({name: options[name] for name in options if name in accepted}, tensors))
    if not groups:
        raise CannotReplay("the recorded step updated none of the optimizer's parameters")
    optimizer: torch.optim.Optimizer = kind(
        [{**options, "params": tensors} for options, tensors in groups], **groups[0][0]
    )
    return optimizer


def _check_room(device: str, elements: int) -> None:
    free = free_bytes(device)
    if free is not None and elements * 4 * _TENSORS_PER_PARAMETER > free:
        raise CannotReplay("there is not enough free memory for a second optimizer")


def _with_gradient(shape: tuple[int, ...], dtype: str, device: str) -> torch.Tensor:
    parameter = torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True)
    parameter.grad = torch.randn_like(parameter)
    return parameter
