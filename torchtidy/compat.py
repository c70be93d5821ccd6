"""Every private torch name that torchtidy touches. They change between releases, so they stay together."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


class LoaderState(NamedTuple):
    dataset: Any
    index_sampler: Any
    collate: Any
    worker_pids: list[int]
    persistent_workers: bool
    yielded: int


def loader_state(iterator: Any) -> LoaderState:
    return LoaderState(
        iterator._dataset,
        iterator._index_sampler,
        iterator._collate_fn,
        [worker.pid for worker in getattr(iterator, "_workers", ())],
        iterator._persistent_workers,
        iterator._num_yielded,
    )


def is_batch_waiting(iterator: Any) -> bool:
    """Whether workers have surely made the next batch. With several, the queue may hold a later one."""
    workers = len(getattr(iterator, "_workers", ()))
    if not workers or iterator._shutdown:
        return False
    is_buffered = len(iterator._task_info.get(iterator._rcvd_idx, ())) == 2
    return is_buffered or (workers == 1 and not iterator._data_queue.empty())


def loader_fetch_methods() -> list[tuple[type, str]]:
    """What a DataLoader's iterator calls for each batch, as (class, method name)."""
    module = torch.utils.data.dataloader
    return [
        (module._SingleProcessDataLoaderIter, "_next_data"),
        (module._MultiProcessingDataLoaderIter, "_next_data"),
    ]


def empty_cache_functions() -> dict[str, tuple[Any, str]]:
    """What each `empty_cache` of this build calls, however it was imported, as (owner, name)."""
    names = {
        f"torch.{kind}.empty_cache": f"_{kind}_emptyCache" for kind in ("accelerator", "cuda", "mps", "xpu")
    }
    return {call: (torch._C, name) for call, name in names.items() if hasattr(torch._C, name)}


def compilation_metrics() -> list[Any]:
    """Dynamo's record of its latest compilations, without importing it."""
    utils = sys.modules.get("torch._dynamo.utils")
    return list(utils.get_compilation_metrics()) if utils else []


def compile_start_callbacks() -> list[Any] | None:
    """What Dynamo calls as it begins to compile, once it is imported."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    return getattr(handler, "start_callbacks", None)


def graph_break_reasons() -> list[Any]:
    return list(getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ()))


def foreach(name: str) -> Any:
    """The multi-tensor form of an op, such as "lerp_", or None."""
    return getattr(torch, f"_foreach_{name}", None)


def schema_text(overload: Any) -> str:
    return str(overload._schema)


def is_operator(target: Any) -> bool:
    """Whether an FX target is one of `torch.ops`, with or without its overload."""
    return isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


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


def dispatch_keys() -> tuple[Any, Any]:
    """This thread's dispatcher state, for `forced_dispatch_keys`."""
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def forced_dispatch_keys(keys: tuple[Any, Any]) -> Any:
    return torch._C._ForceDispatchKeyGuard(*keys)


def python_dispatcher() -> Any:
    """A context in which ops that C++ can run only on fixed sizes also take symbolic ones."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


class Hollow(torch.Tensor):
    """A tensor with sizes and no data, on which only a dispatch mode can run ops."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: Any, stride: Any, dtype: torch.dtype, device: Any) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return NotImplemented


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
ENTERED_MODES = (torch.autocast, torch._C._InferenceMode)


def is_jit_or_fx_tracing() -> bool:
    module = torch.fx._symbolic_trace
    return bool(torch._C._is_tracing() or getattr(module, "is_fx_symbolic_tracing", module.is_fx_tracing)())


def ends_in_graph_break(gm: Any) -> bool:
    """Whether Dynamo made this graph of a part of a function, which goes on with the graph's results."""
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False))


def is_in_forward_ad() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def native_layer_functions() -> Any:
    """The bindings under `torch.nn.functional`. Dynamo records one where it inlines a wrapper like `pad`."""
    return torch._C._nn


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def aten_names() -> set[str]:
    """The name of every ATen op, without its overload."""
    qualified = torch._C._dispatch_get_all_op_names()
    return {name[6:].partition(".")[0] for name in qualified if name.startswith("aten::")}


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


def add_observer(path: str) -> None:
    """The public ExecutionTraceObserver would also put the process groups' configuration in the file."""
    torch._C._profiler._add_execution_trace_observer(path)


def enable_observer(enabled: bool) -> None:
    if enabled:
        torch._C._profiler._enable_execution_trace_observer()
    else:
        torch._C._profiler._disable_execution_trace_observer()


def remove_observer() -> None:
    torch._C._profiler._remove_execution_trace_observer()


# Bound once, because the recorder calls them for every line.
open_range = torch.autograd._record_function_with_args_enter  # type: ignore[attr-defined]
close_range = torch.autograd._record_function_with_args_exit  # type: ignore[attr-defined]
next_autograd_sequence = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def observe_this_thread(enabled: bool) -> None:
    """Whether profilers and observers hear of this thread's ops."""
    torch._C._autograd._enable_record_function(enabled)


def is_profiler_enabled() -> bool:
    return torch._C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


def profiler_start_methods() -> list[tuple[type, str]]:
    """What each of torch's profilers calls before it takes over, as (class, method name)."""
    module = torch.autograd.profiler
    return [
        (module.profile, "_prepare_trace"),
        (module.emit_nvtx, "__enter__"),
        (module.emit_itt, "__enter__"),
        (torch.profiler.ExecutionTraceObserver, "register_callback"),
    ]


# What `backward` and `autograd.grad` both call, as (owner, name).
AUTOGRAD_ENGINE = (torch.autograd, "_engine_run_backward")


# What `torch.utils.swap_tensors` calls, as (owner, name).
TENSOR_SWAP = (torch._C, "_swap_tensor_impl")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def without_torch_function() -> Any:
    """A context in which reading a tensor's attributes runs no subclass's or mode's code."""
    return torch._C.DisableTorchFunction()


def hide_from_dynamo(function: _Function) -> _Function:
    """Keep torch.compile out of a function and all that it calls, without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def hide_frame_from_dynamo(function: _Function) -> _Function:
    """As `hide_from_dynamo`, but what the function calls is still compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


MODULE_ENTRY = torch.nn.Module._wrapped_call_impl.__code__  # it calls the override, or else `MODULE_CALL`
MODULE_CALL = torch.nn.Module._call_impl.__code__
# Where this entry of a module's `vars` is set, a call goes to it instead. Copies and pickles omit it.
MODULE_CALL_OVERRIDE = "_compiled_call_impl"


@hide_frame_from_dynamo
def call_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def compiler_named(name: Any) -> Any:
    import torch._dynamo

    return torch._dynamo.lookup_backend(name)


def compile_with_gate(function: Any, backend: Any, gate: Any, dynamic: bool | None) -> Any:
    """`torch.compile`, but each frame without compiled code goes to `gate(frame, convert)` instead."""
    import torch._dynamo

    distribution = torch.distributions.Distribution
    validates = distribution._validate_args  # Dynamo switches this off for the whole process
    context: Any = torch._dynamo.optimize(backend, dynamic=dynamic)
    distribution._validate_args = validates
    convert = getattr(context, "callback", None)
    if not callable(convert):  # TORCHDYNAMO_DISABLE
        return function

    def callback(frame: Any, *rest: Any) -> Any:
        return gate(frame, lambda: convert(frame, *rest))

    # Dynamo follows this chain to tell whose compiled code a cache entry is.
    link = "_torchdynamo_orig_backend"
    setattr(callback, link if hasattr(convert, link) else "_torchdynamo_orig_callable", convert)
    context.callback = callback
    return context(function)


def run_frame_as_it_is(*, and_its_callees: bool) -> Any:
    """A gate's answer for one call. It leaves no mark on the code, which others may want to compile."""
    types: Any = torch._dynamo.types
    skip, default = types.FrameAction.SKIP, types.FrameAction.DEFAULT
    strategy = types.FrameExecStrategy(skip, skip if and_its_callees else default)
    return types.ConvertFrameReturn(strategy, apply_to_code=False)


def mark_code(code: Any, answer: Any) -> None:
    """Have Dynamo take a gate's answer for this code without asking, or with None, ask again."""
    frames: Any = torch._C._dynamo.eval_frame
    asking = frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(code, asking if answer is None else answer.frame_exec_strategy)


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


def dynamo_skips(code: Any) -> bool:
    return bool(torch._dynamo.trace_rules.check(code))


def dynamo_settings(**settings: Any) -> Any:
    config = torch._dynamo.config
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def dynamo_refusals() -> dict[str, int]:
    """How often Dynamo has met each thing that it cannot trace."""
    counters = torch._dynamo.utils.counters
    return dict(counters["unimplemented"] + counters["graph_break"])


def dynamo_internals() -> tuple[Any, str, tuple[Any, str], str]:
    """Its lock, its logger's name, the function by which it runs each node on fake tensors as (owner, name),
    and the attribute that keeps it from tracing into a function."""
    lock = torch._dynamo.convert_frame.compile_lock
    return lock, "torch._dynamo", (torch._dynamo.utils, "run_node"), "_torchdynamo_disable"


def custom_function_tracer() -> tuple[type, str]:
    """What Dynamo calls for an `autograd.Function` that needs a backward, as (class, method name)."""
    return torch._dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable, "call_function"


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


def graph_break(reason: str) -> Exception:
    """To be raised while Dynamo traces."""
    return torch._dynamo.exc.Unsupported(reason)


def frame_being_compiled() -> Any:
    """Dynamo's translator, which has the frame's `f_code` and `f_locals`, or None outside Dynamo."""
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)


def skip_frame(reason: str) -> Exception:
    """To be raised by a backend. The code then runs as it is until Dynamo is reset."""
    return torch._dynamo.exc.SkipFrame(reason)


def checkpoint_operator() -> Any:
    """What stands for `torch.utils.checkpoint.checkpoint` in Dynamo's graphs."""
    return torch._higher_order_ops.wrap.tag_activation_checkpoint


def checkpoint_context(body: Any) -> Any:
    return body.meta.get("_checkpoint_context_fn")


def loader_iterator_base() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def only_accumulates(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of `AUTOGRAD_ENGINE` with these arguments fills `.grad`, and builds no graph."""
    creates_graph = args[3] if len(args) > 3 else kwargs.get("create_graph")
    return bool(kwargs.get("accumulate_grad")) and not creates_graph
