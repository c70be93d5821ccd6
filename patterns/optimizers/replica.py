"""A copy of the user's optimizer over tensors of our own, for trials."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchtidy.graph.gradients import is_tracked
from torchtidy.graph.ops import Graph
from torchtidy.measure.sandbox import free_bytes
from torchtidy.measure.trial import CannotReplay
from torchtidy.model.facts import Optimizer, Parameter

_TENSORS_PER_PARAMETER = 10  # two copies of it, its gradient, its state and temporaries


def replica(
    described: Optimizer,
    graph: Graph,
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
    used_rows = _looked_up_rows(graph)
    groups = []
    for group in described.groups:
        chosen = [p for p in group.parameters if p.requires_grad and (not updated or p.object_id in updated)]
        if chosen:
            _check_room(chosen[0].device, sum(torch.Size(p.shape).numel() for p in chosen))
            options = {**group.settings, **(settings or {})}
            tensors = [_with_gradient(p, dtype or p.dtype, used_rows.get(p.object_id)) for p in chosen]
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


def _looked_up_rows(graph: Graph) -> dict[int | None, int]:
    """For each embedding table that nothing else reads, how many of its rows get a gradient at most."""
    rows = {}
    for table in {op.args["weight"] for op in graph.named("embedding")}:
        readers = [op for op in table.users if is_tracked(op)]
        if all(op.name == "embedding" for op in readers):
            rows[table.object_id] = sum(op.args["indices"].numel for op in readers)
    return rows


def _with_gradient(like: Parameter, dtype: str, used_rows: int | None) -> torch.Tensor:
    parameter = torch.randn(like.shape, dtype=getattr(torch, dtype), device=like.device, requires_grad=True)
    parameter.grad = torch.randn_like(parameter)
    if used_rows is not None:
        # The other rows' state stays at zero, whose square root takes a CPU several times as long.
        parameter.grad[used_rows:] = 0
    return parameter
