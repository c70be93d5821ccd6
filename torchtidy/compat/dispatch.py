"""Operators, dispatch modes, and tensors that hold no data."""

from typing import Any

import torch

from torchtidy.compat.binding import late


def foreach(name: str) -> Any:
    """The multi-tensor form of an op, such as "lerp_", or None."""
    return getattr(torch, f"_foreach_{name}", None)


def schema_text(overload: Any) -> str:
    return str(overload._schema)


def is_operator(target: Any) -> bool:
    """Whether an FX target is one of `torch.ops`, with or without its overload."""
    return isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def aten_names() -> set[str]:
    """The name of every ATen op, without its overload."""
    qualified = torch._C._dispatch_get_all_op_names()
    return {name[6:].partition(".")[0] for name in qualified if name.startswith("aten::")}


def native_layer_functions() -> Any:
    """The bindings under `torch.nn.functional`. Dynamo records one where it inlines a wrapper like `pad`."""
    return torch._C._nn


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether a `torch.func` transform or functionalization wraps this tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def fake_mode(shape_env: Any = None) -> Any:
    return torch._subclasses.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)


def dispatch_mode_base() -> Any:
    return torch.utils._python_dispatch.TorchDispatchMode


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def without_torch_function() -> Any:
    """A context in which reading a tensor's attributes runs no subclass's or mode's code."""
    return torch._C.DisableTorchFunction()


def dispatch_keys() -> tuple[Any, Any]:
    """This thread's dispatcher state, for `forced_dispatch_keys`."""
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def forced_dispatch_keys(keys: tuple[Any, Any]) -> Any:
    return torch._C._ForceDispatchKeyGuard(*keys)


def python_dispatcher() -> Any:
    """A context in which ops that C++ can run only on fixed sizes also take symbolic ones."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def _dataless_tensor_class() -> Any:
    class DatalessTensor(torch.Tensor):
        """A tensor with sizes and no data, on which only a dispatch mode can run ops."""

        __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

        @staticmethod
        def __new__(cls: Any, shape: Any, stride: Any, dtype: torch.dtype, device: Any) -> Any:
            return make(cls, shape, stride, dtype=dtype, device=device)

        @classmethod
        def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            return NotImplemented

    make = torch.Tensor._make_wrapper_subclass
    return DatalessTensor


DatalessTensor = late(_dataless_tensor_class)


def is_compilers_tensor(tensor: Any) -> bool:
    """Whether it is a fake or functional tensor, such as a compilation leaves behind."""
    return type(tensor).__module__.startswith("torch._subclasses")


def has_function_modes() -> bool:
    """Other than the one that sets a default device."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def stored_elements(sparse: torch.Tensor) -> int:
    """Of a COO tensor, which need not be coalesced."""
    return int(sparse._nnz())
