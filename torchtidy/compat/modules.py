"""How a module is called, and what it holds."""

from typing import Any

import torch

from torchtidy.compat.binding import attribute, late
from torchtidy.compat.compiled import hide_frame_from_dynamo

# It calls the override, or else `MODULE_CALL`.
MODULE_ENTRY = late(lambda: torch.nn.Module._wrapped_call_impl.__code__)


MODULE_CALL = late(lambda: torch.nn.Module._call_impl.__code__)


# Where this entry of a module's `vars` is set, a call goes to it instead. Copies and pickles omit it.
MODULE_CALL_OVERRIDE = late(lambda: attribute(torch.nn.Module, "_compiled_call_impl")[1])


def _call_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


call_module = late(lambda: hide_frame_from_dynamo(_call_module))


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def own_parameters(module: torch.nn.Module) -> list[Any]:
    """Read without running any of the module's code. One that is still being built has none."""
    parameters = vars(module).get("_parameters")
    return list(parameters.values()) if isinstance(parameters, dict) else []


def has_children(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_modules"))
