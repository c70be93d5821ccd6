"""The inside of Dynamo's tracer, and the patches that it takes while it traces for `optimize`."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torchtidy.compat.dynamo import frame_being_compiled

DYNAMO_LOGGERS = ("torch._dynamo", "torch._guards", "torch._subclasses.fake_tensor")


class Patch(NamedTuple):
    owner: Any
    name: str
    replacement: Any


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Patch:
    """A patch that calls `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    return Patch(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def compile_lock() -> Any:
    return torch._dynamo.convert_frame.compile_lock


def untraced(function: Any) -> Patch:
    """Dynamo breaks the graph at a call of this function."""
    return Patch(function, "_torchdynamo_disable", True)


def node_runner(run: Callable[..., Any]) -> Patch:
    """`run(run_node, output_graph, node, args, *rest)` runs each new node on fake tensors."""
    return _around(torch._dynamo.utils, "run_node", run)


def instruction_tracer(check: Callable[[], None]) -> Patch:
    """`check()` comes before each bytecode instruction that Dynamo traces."""

    def step(original: Any, translator: Any) -> Any:
        check()
        return original(translator)

    return _around(torch._dynamo.symbolic_convert.InstructionTranslatorBase, "step", step)


def object_tracer(on_read: Callable[[Any], None], on_change: Callable[[Any], None]) -> list[Patch]:
    """They hear of each object from outside the trace, as Dynamo first meets it and before it changes it."""
    met: dict[Any, Any] = {}

    def wrap(original: Any, builder: Any, value: Any) -> Any:
        on_read(value)
        met[builder.source] = value
        return original(builder, value)

    def check(original: Any, effects: Any, variable: Any) -> Any:
        source = variable.source
        if getattr(source, "member", None) == "__dict__":
            source = source.base
        if source in met:
            on_change(met[source])
        return original(effects, variable)

    return [
        _around(torch._dynamo.variables.builder.VariableBuilder, "_wrap", wrap),
        _around(torch._dynamo.side_effects.SideEffects, "check_allowed_side_effect", check),
    ]


def cached_function_tracer(trace: Callable[[Any, Callable[[], Any]], Any]) -> Patch:
    """`trace(function, go_on)` handles a call through `lru_cache`, where `go_on()` traces the function."""

    def call(original: Any, variable: Any, *rest: Any) -> Any:
        go_on = partial(original, variable, *rest)
        wrapper = variable.wrapper_obj
        return trace(wrapper.__wrapped__, go_on) if hasattr(wrapper, "cache_info") else go_on()

    return _around(torch._dynamo.variables.functions.WrapperUserFunctionVariable, "call_function", call)


def is_traced_literal(variable: Any) -> bool:
    """Whether the tracer knows this result as a plain constant, such as a number or a string."""
    is_literal = torch._dynamo.variables.ConstantVariable.is_literal
    return bool(variable.is_python_constant() and is_literal(variable.as_python_constant()))


def lazy_module_tracer(refuse: Callable[[], None]) -> Patch:
    """`refuse()` comes in place of making a lazy module's weights."""

    def initialize(_: Any, translator: Any, module: Any, *rest: Any) -> None:
        if hasattr(module, "_initialize_hook"):
            refuse()

    return _around(torch._dynamo.variables.nn_module, "initialize_lazy_module", initialize)


def without_tracers_warnings() -> Patch:
    return _around(torch._dynamo.utils, "warn_once", lambda *_, **__: None)


def without_rewinding_random_streams() -> list[Patch]:
    """Dynamo would set the generators back after it traces, and other threads would draw numbers twice."""

    def restore(original: Any, *args: Any, **kwargs: Any) -> None:
        if not sys._getframe(2).f_globals.get("__name__", "").startswith("torch._dynamo."):
            original(*args, **kwargs)

    setters = ((random, "setstate"), (torch.random, "set_rng_state"), (torch.cuda, "set_rng_state"))
    return [_around(owner, name, restore) for owner, name in setters]


def is_tracing_padded_inference(output_graph: Any) -> bool:
    """Whether Dynamo is inside a TransformerEncoder that is in eval mode and was given a padding mask."""
    frame = output_graph.current_tx
    while frame is not None and frame.f_code is not torch.nn.TransformerEncoder.forward.__code__:
        frame = getattr(frame, "parent", None)
    if frame is None:
        return False
    encoder, mask = (frame.symbolic_locals.get(name) for name in ("self", "src_key_padding_mask"))
    is_training = getattr(getattr(encoder, "value", None), "training", False)
    return mask is not None and not (is_training or mask.is_python_constant())


def custom_function_tracer(refuse: Callable[[], None]) -> Patch:
    """`refuse()` comes in place of tracing an `autograd.Function` that needs a backward."""
    kind = torch._dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable
    return _around(kind, "call_function", lambda *_, **__: refuse())


def numpy_tracer(fold: Any) -> Patch:
    """`fold(function, *constants)` can give a call's result.

    Where it gives None, or an argument is not a constant, Dynamo goes on as it would have.
    """
    variables: Any = torch._dynamo.variables
    call_function = variables.NumpyVariable.call_function

    def folding(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_constant = not kwargs and all(each.is_python_constant() for each in args)
        result = fold(self.value, *(each.as_python_constant() for each in args)) if is_constant else None
        if result is None:
            return call_function(self, tx, args, kwargs)
        return variables.ConstantVariable.create(result)

    return Patch(variables.NumpyVariable, "call_function", folding)


def index_tracer(is_index: Any) -> Patch:
    """An op takes an object as the int that its `__index__` gives."""
    kind: Any = torch._dynamo.variables.UserDefinedObjectVariable
    as_proxy = kind.as_proxy

    def indexing(self: Any) -> Any:
        if not is_index(type(self.value)):
            return as_proxy(self)
        return self.call_method(frame_being_compiled(), "__index__", [], {}).as_proxy()

    return Patch(kind, "as_proxy", indexing)
