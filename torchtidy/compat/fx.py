"""FX graphs, as Dynamo and the other tracers make them."""

from typing import Any

import torch

from torchtidy.compat.binding import late


def symbol_hints(shape_env: Any) -> dict[Any, int]:
    """The example's value of each size symbol."""
    known = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return {symbol: int(value) for symbol, value in known.items() if value.is_Integer}


def evaluate_size(expression: Any, symbols: dict[Any, Any]) -> Any:
    """A sympy size computed with Python's operators, on numbers or on FX proxies."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, symbols, expression)


def mode_switches() -> dict[Any, str]:
    """The calls by which Dynamo's graphs mark grad, inference and autocast regions."""
    return {
        torch._C._set_grad_enabled: "grad",
        torch.autograd.grad_mode._enter_inference_mode: "inference",
        torch.autograd.grad_mode._exit_inference_mode: "exit",
        torch.amp.autocast_mode._enter_autocast: "autocast",
        torch.amp.autocast_mode._exit_autocast: "exit",
    }


# What a graph's calls to enter autocast and inference mode return.
ENTERED_MODES = late(lambda: (torch.autocast, torch._C._InferenceMode))


def is_jit_or_fx_tracing() -> bool:
    module = torch.fx._symbolic_trace
    return bool(torch._C._is_tracing() or getattr(module, "is_fx_symbolic_tracing", module.is_fx_tracing)())


def ends_in_graph_break(gm: Any) -> bool:
    """Whether Dynamo made this graph of a part of a function, which goes on with the graph's results."""
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False))


def module_like(source: Any, graph: Any, kind: type = torch.fx.GraphModule) -> Any:
    """A GraphModule that runs `graph`, with the source's attributes, convention and tracer's notes."""
    module = kind(torch.nn.Module(), torch.fx.Graph())
    module._modules.update(source._modules)
    module._parameters.update(source._parameters)
    module._buffers = source._buffers  # `to` replaces buffers, where it changes parameters in place
    module._non_persistent_buffers_set.update(source._non_persistent_buffers_set)
    module.meta.update(source.meta)
    module.training = source.training
    for name, attribute in vars(source).items():
        if name not in vars(module) and name != "forward":
            vars(module)[name] = attribute
    graph.set_codegen(source.graph._codegen)
    for old, new in zip(*(each.find_nodes(op="placeholder") for each in (source.graph, graph)), strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    module.graph = graph
    return module


def checkpoint_operator() -> Any:
    """What stands for `torch.utils.checkpoint.checkpoint` in Dynamo's graphs."""
    return torch._higher_order_ops.wrap.tag_activation_checkpoint


def checkpoint_context(body: Any) -> Any:
    return body.meta.get("_checkpoint_context_fn")


# Where the calls of `torch.func` and of forward-mode autograd in a graph come from.
TRANSFORM_MODULES = ("torch._C._functorch", "torch._functorch.predispatch", "torch.autograd.forward_ad")
# `export`'s dtype check, and torch's usage log.
TRACER_NOTES = ("_assert_tensor_metadata", "_log_api_usage_once")
