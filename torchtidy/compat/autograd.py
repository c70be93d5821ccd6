"""The autograd engine."""

from typing import Any

import torch

from torchtidy.compat.binding import attribute, late

# What `backward` and `autograd.grad` both call, as (owner, name).
AUTOGRAD_ENGINE = late(lambda: attribute(torch.autograd, "_engine_run_backward"))


def only_accumulates(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of `AUTOGRAD_ENGINE` with these arguments fills `.grad`, and builds no graph."""
    creates_graph = args[3] if len(args) > 3 else kwargs.get("create_graph")
    return bool(kwargs.get("accumulate_grad")) and not creates_graph


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_forward_ad() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)
