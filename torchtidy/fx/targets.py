"""Which FX targets are no more than the ATen ops they call. Anything else may hide a side effect."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from torchtidy import compat

_PURE_MODULES = ("_operator", "math", "torch.nn.functional", "torch.functional")
_PURE_BUILTINS = (abs, len, max, min, pow, torch.sym_max, torch.sym_min, torch.sym_int, torch.sym_sum)
_PLAIN_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "T", "mT", "H", "mH", "real", "imag")
# These read or change what a dataless tensor does not have: its address, its layout or its place in autograd.
_HIDDEN_EFFECTS = frozenset(
    [
        "backward",
        "data_ptr",
        "is_contiguous",
        "is_inference",
        "is_set_to",
        "numpy",
        "record_stream",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "retain_grad",
        "storage",
        "storage_offset",
        "stride",
        "tolist",
        "untyped_storage",
    ]
)
_STATE_CHANGES = frozenset(
    [
        "as_strided_",
        "detach_",
        "requires_grad_",
        "resize_",
        "resize_as_",
        "set_",
        "setattr",
        "squeeze_",
        "swapaxes_",
        "swapdims_",
        "t_",
        "transpose_",
        "unsqueeze_",
    ]
)
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def transparent_callable(node: fx.Node, module: fx.GraphModule) -> Callable[..., Any] | None:
    """What to run in order to learn a node's ops, or None where that would not tell the whole story."""
    target: Any = node.target
    if changes_tensor_state(node) or _name(node) in _HIDDEN_EFFECTS or node.kwargs.get("requires_grad"):
        return None
    if node.op == "call_method":
        return getattr(torch.Tensor, target, None)
    if node.op == "call_module":
        called = module.get_submodule(target)
        is_stock = type(called).__module__.startswith("torch.nn.modules.") and not any(called.children())
        return called if is_stock and not compat.has_hooks(called) else None
    if target is getattr:
        return getattr if node.args[1] in _PLAIN_ATTRIBUTES else None
    is_pure = compat.is_operator(target) or getattr(target, "__module__", None) in _PURE_MODULES
    return target if is_pure or target in _PURE_BUILTINS or target in _torch_functions() else None


def changes_tensor_state(node: fx.Node) -> bool:
    """Whether a node gives its first argument other sizes, strides or autograd state."""
    return _name(node) in _STATE_CHANGES


def is_tracers_note(node: fx.Node) -> bool:
    """Not the program's work: `export`'s dtype checks, `make_fx`'s saved tensors, torch's usage log."""
    is_idle_detach = node.target in _ALIASES and all(map(is_tracers_note, node.users))
    return is_idle_detach or _name(node) in compat.TRACER_NOTES


def is_transform(target: Any) -> bool:
    """Whether a call belongs to `torch.func` or to forward-mode autograd."""
    return str(getattr(target, "__module__", "")).startswith(compat.TRANSFORM_MODULES)


def _name(node: fx.Node) -> str:
    if node.op == "call_module":
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


@lru_cache(maxsize=1)
def _torch_functions() -> frozenset[Any]:
    """The bindings of ATen ops: the public functions that are named after one."""
    prefixes: dict[Any, str] = {torch.linalg: "linalg_", torch.special: "special_", torch.fft: "fft_"}
    homes = (torch, torch.Tensor, torch.nn.functional, compat.native_layer_functions(), *prefixes)
    names = compat.aten_names()
    found = {
        function
        for home in homes
        for name, function in (vars(home) if home is not torch.Tensor else _methods()).items()
        if callable(function) and (prefixes.get(home, "") + name in names or name in ("logsigmoid", "tensor"))
    }
    return frozenset({*found, torch.as_tensor, operator.getitem})


def _methods() -> dict[str, Any]:
    return {name: getattr(torch.Tensor, name) for name in dir(torch.Tensor) if not name.startswith("_")}
