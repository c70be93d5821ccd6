"""Driving Dynamo frame by frame."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
        with _keeping_other_threads_draws():
            return gate(frame, lambda: convert(frame, *rest))

    # Dynamo follows this chain to tell whose compiled code a cache entry is.
    link = "_torchdynamo_orig_backend"
    setattr(callback, link if hasattr(convert, link) else "_torchdynamo_orig_callable", convert)
    context.callback = callback
    return context(function)


@contextmanager
def _keeping_other_threads_draws() -> Iterator[None]:
    """As a callback returns, Dynamo's C++ calls `random.setstate` with the state from before it."""
    before = random.getstate() if threading.active_count() > 1 else None
    try:
        yield
    finally:
        if before is not None and random.getstate() != before and not _rewinds_in_python():
            setstate = random.setstate

            def once(state: Any) -> None:
                random.setstate = setstate
                if state != before:
                    setstate(state)

            random.setstate = once


def _rewinds_in_python() -> bool:
    """As earlier releases do, where a patch of the tracer's is enough."""
    constants = torch._dynamo.convert_frame.preserve_global_state.__code__.co_consts
    return any("setstate" in getattr(each, "co_names", ()) for each in constants)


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


def dynamo_skips(code: Any) -> bool:
    return bool(torch._dynamo.trace_rules.check(code))


def dynamo_settings(**settings: Any) -> Any:
    config = torch._dynamo.config
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def dynamo_refusals() -> dict[str, int]:
    """How often Dynamo has met each thing that it cannot trace."""
    counters = torch._dynamo.utils.counters
    return dict(counters["unimplemented"] + counters["graph_break"])


def graph_break(reason: str) -> Exception:
    """To be raised while Dynamo traces."""
    return torch._dynamo.exc.Unsupported(reason)


def frame_being_compiled() -> Any:
    """Dynamo's translator, which has the frame's `f_code` and `f_locals`, or None outside Dynamo."""
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)


def skip_frame(reason: str) -> Exception:
    """To be raised by a backend. The code then runs as it is until Dynamo is reset."""
    return torch._dynamo.exc.SkipFrame(reason)
