"""The inside of Dynamo's tracer, and the patches that it takes while it traces for `optimize`."""

from typing import Any

import torch

from torchtidy.compat.binding import attribute
from torchtidy.compat.dynamo import frame_being_compiled


def dynamo_internals() -> tuple[Any, str, tuple[Any, str], str]:
    """Its lock, its logger's name, the function by which it runs each node on fake tensors as (owner, name),
    and the attribute that keeps it from tracing into a function."""
    lock = torch._dynamo.convert_frame.compile_lock
    return lock, "torch._dynamo", attribute(torch._dynamo.utils, "run_node"), "_torchdynamo_disable"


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


def custom_function_tracer() -> tuple[type, str]:
    """What Dynamo calls for an `autograd.Function` that needs a backward, as (class, method name)."""
    return attribute(torch._dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable, "call_function")


def numpy_tracer(fold: Any) -> tuple[type, str, Any]:
    """A patch, as (class, name, method), by which `fold(function, *constants)` can give a call's result.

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

    return variables.NumpyVariable, "call_function", folding


def index_tracer(is_index: Any) -> tuple[type, str, Any]:
    """A patch like `numpy_tracer`'s, by which an op takes an object as the int that its `__index__` gives."""
    kind: Any = torch._dynamo.variables.UserDefinedObjectVariable
    as_proxy = kind.as_proxy

    def indexing(self: Any) -> Any:
        if not is_index(type(self.value)):
            return as_proxy(self)
        return self.call_method(frame_being_compiled(), "__index__", [], {}).as_proxy()

    return kind, "as_proxy", indexing
