"""The autograd engine."""

from collections.abc import Callable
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


def is_in_custom_forward() -> bool:
    """Whether an `autograd.Function` is running its `forward`, as a reentrant checkpoint does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def after_backward(callback: Callable[[], None]) -> None:
    """Call it as the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hook() -> Any:
    """The `pack` of the innermost `saved_tensors_hooks`, such as a checkpoint's, or None."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
