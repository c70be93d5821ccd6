"""Setting aside what the caller has installed on this thread, and intercepting this thread's random ops."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

# No kernel of torch's is registered under this key, and it is on only where a thread includes it.
_SPARE_KEY = "TESTING_ONLY_GenericMode"

# Called as `handler(op, run, args, kwargs)`, where `run(*args, **kwargs)` goes on with the op.
RandomOpHandler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def without_callers_hooks() -> Iterator[None]:
    """No saved-tensor hooks, function modes, dispatch modes or `torch.func` transforms."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    autograd: Any = torch._C._autograd
    with ExitStack() as stack:
        while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        while torch._C._len_torch_function_stack():
            stack.callback(torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack())
        stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        stack.enter_context(temporarily_clear_interpreter_stack())
        yield


def intercepting_random_ops(handler: RandomOpHandler) -> Any:
    """A context for this thread alone. Unlike a dispatch mode, it costs the other ops nothing."""
    _register(handler)
    return torch._C._IncludeDispatchKeyGuard(_spare_key())


def is_intercepting_random_ops() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_spare_key())


def _spare_key() -> Any:
    return torch._C._parse_dispatch_key(_SPARE_KEY)


@cache  # which keeps the libraries, and so their kernels, alive
def _register(handler: RandomOpHandler) -> list[Any]:
    key = _spare_key()

    def kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(op, partial(op.redispatch, keys.remove(key)), args, kwargs)

    every_op, aten = (torch.library.Library(namespace, "IMPL", _SPARE_KEY) for namespace in ("_", "aten"))
    every_op.fallback(torch.library.fallthrough_kernel)
    for op in _ops_that_draw():
        aten.impl(op, partial(kernel, op), with_keyset=True)
    return [every_op, aten]


def _ops_that_draw() -> Iterator[Any]:
    """Those that take a generator, and the fused kernels that do dropout with a device's default one."""
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments]
        has_dropout = any("dropout" in name for name in (schema.name, *names))
        qualified = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if not (schema.name.startswith("aten::") and (has_dropout or "generator" in names)):
            continue
        if not torch._C._dispatch_has_kernel(qualified):  # TorchScript's own
            continue
        op = getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")
        is_leaf = not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CompositeImplicitAutograd")
        if "generator" in names or (is_leaf and torch.Tag.nondeterministic_seeded in op.tags):
            yield op
