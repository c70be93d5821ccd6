"""Finds where one step ends and the next begins, where the user does not say.

Optimizers and loaders are heard through the ranges that they open for profilers. Torch's global hooks would
do harm: Dynamo traces them and compiles again once they go, and a hook on a module turns its fast path off.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import record_function

from torchtidy import compat
from torchtidy.capture.backward import around_backward
from torchtidy.capture.clock import active_device, is_capturing_graph
from torchtidy.capture.cuda_graphs import GraphWatch
from torchtidy.capture.heap import instances_of
from torchtidy.capture.loops import Block
from torchtidy.capture.module_calls import before_each_call
from torchtidy.capture.patches import wrapped
from torchtidy.capture.roles import is_in_compiled_call
from torchtidy.capture.tracing import TraceHook, frames_from

_FETCH = "enumerate(DataLoader)#"
_OPTIMIZER_STEP = "Optimizer.step#"
_MOST_MODULES = 8
# An optimizer that first steps later than this is a new stage, not part of the step.
_MOST_ROUNDS_TO_JOIN = 10
_SCOUT_S = 30.0


class Signal(IntEnum):
    """What marks the steps. Each outranks those before it."""

    NONE = 0
    LOOP = 1
    MODULE = 2
    GRAPH = 3
    LOADER = 4
    OPTIMIZER = 5
    EXPLICIT = 6


class StepDetector:
    """Calls `on_step(is_new_signal)` between steps. With a new signal, earlier steps were not real ones."""

    def __init__(
        self,
        *,
        on_step: Callable[[bool], None],
        on_fetch: Callable[[], None],
        on_fault: Callable[[Exception], None],
        block: Block | None,
    ) -> None:
        self.signal = Signal.NONE
        self.heard_other_thread = False  # step an optimizer
        self.epochs = 0  # how often a loader has come to its end
        self.on_first_work: Callable[[], None] | None = (
            None  # hears when the scout finds a module or a device
        )
        self._on_step = on_step
        self._graphs = GraphWatch(partial(self._guarded, self._graph_replayed))
        self._on_fetch = on_fetch
        self._on_fault = on_fault
        self._block = block
        self._thread: int | None = None
        self._undo = ExitStack()
        self._modules = ExitStack()
        self._open_ranges: dict[int, record_function] = {}
        self._optimizer_depth = 0
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._marker: Callable[[], object] = lambda: None  # the optimizer whose steps count
        self._optimized: set[int] | None = None  # parameters
        self._rounds = 0
        self._seen: set[int] = set()  # datasets and modules
        self._source: int | None = None  # the one of them that marks the steps
        self._is_exhausted = False
        self._has_run_backward = False  # since a watched module was last called
        self._scout = TraceHook(self._on_scouted_call)
        self._scout_until = 0.0

    def start(self) -> None:
        if self._thread is not None:
            return
        self._thread = threading.get_ident()
        self._undo.enter_context(wrapped(record_function, "__enter__", self._enter_range))
        self._undo.enter_context(wrapped(record_function, "__exit__", self._exit_range))
        self._undo.enter_context(around_backward(self._run_backward))
        self._undo.enter_context(self._graphs.attached())

    def settle(self) -> None:
        """Keeps only what it takes to count steps at no cost, and to hear of a better signal."""
        if self.signal is not Signal.LOOP:
            self._modules.close()
        if self.signal is Signal.EXPLICIT:
            self.stop()

    def stop(self) -> None:
        self._thread = None
        self._scout.remove()
        self._modules.close()
        self._undo.close()
        self._open_ranges.clear()

    @property
    def is_mid_step(self) -> bool:
        """Whether what ran since the last signal is a step of its own. Loaders and modules begin theirs."""
        return self.signal in (Signal.MODULE, Signal.LOADER) and not self._is_exhausted

    @property
    def has_candidate(self) -> bool:
        """Whether a module or a loader has been seen, whose next use would mark a step."""
        return bool(self._seen)

    def step(self, signal: Signal, *, is_new: bool = False) -> None:
        if signal < self.signal:
            return
        is_new = is_new or signal > self.signal
        self.signal = signal
        self._scout.remove()
        if signal > Signal.MODULE:
            self._modules.close()
        self._on_step(is_new)

    def end_open_ranges(self) -> None:
        """Before the profiler stops. A range that outlived it would write to its freed events."""
        # They are set aside meanwhile, as the call that opened each is still running.
        running, self._open_ranges = self._open_ranges, {}
        try:
            for opened in reversed(running.values()):
                opened.__exit__(None, None, None)  # ending it a second time does nothing
        finally:
            self._open_ranges = running

    def scout(self) -> None:
        """Look out for the first module call, where no recorder is there to report it."""
        if self.signal <= Signal.LOOP and not self._seen:
            self._scout_until = monotonic() + _SCOUT_S
            self._scout.remove()
            self._scout.install()

    def on_outermost_module(self, module: torch.nn.Module) -> None:
        """Have its next call end a step."""
        if self.signal > Signal.LOOP or id(module) in self._seen or len(self._seen) >= _MOST_MODULES:
            return
        self._seen.add(id(module))
        self._modules.enter_context(before_each_call(module, partial(self._guarded, self._module_called)))

    @compat.hide_from_dynamo
    def _on_scouted_call(self, frame: FrameType, event: str, arg: Any) -> None:
        is_module = frame.f_code is compat.MODULE_ENTRY
        if is_module or monotonic() > self._scout_until:
            self._scout.remove()
        if is_module and not is_in_compiled_call(frame):
            self.on_outermost_module(frame.f_locals["self"])
        if self.on_first_work and (is_module or active_device()) and not is_in_compiled_call(frame):
            self._scout.remove()
            self.on_first_work()

    def _module_called(self, module: torch.nn.Module) -> None:
        if self._optimizer_depth:  # in a closure, which LBFGS calls many times in one step
            return
        if self.signal <= Signal.LOOP:
            if not self._begins_a_step(module):
                return
            self._source = id(module)
        if self.signal <= Signal.MODULE and self._source == id(module):
            self.step(Signal.MODULE)

    def _begins_a_step(self, module: torch.nn.Module) -> bool:
        """With gradients on and no loop in the block itself, it may be one step's cell or micro-batch."""
        if not torch.is_grad_enabled() or self._is_looping(at_any_depth=False):
            return True
        has_run_backward, self._has_run_backward = self._has_run_backward, False
        if not (has_run_backward and self._is_looping(at_any_depth=True)):
            return False
        if self._optimized is None:
            optimizers = instances_of(torch.optim.Optimizer)
            groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
            self._optimized = {id(parameter) for group in groups for parameter in group["params"]}
        return self._optimized.isdisjoint(map(id, torch.nn.Module.parameters(module)))

    def _run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_run_backward = True
        return run(*args, **kwargs)

    def _enter_range(self, enter: Callable[..., Any], opened: record_function) -> Any:
        name = str(opened.name)
        if threading.get_ident() != self._thread:
            self.heard_other_thread |= name.startswith(_OPTIMIZER_STEP)
            return enter(opened)
        if name.startswith(_OPTIMIZER_STEP):
            self._optimizer_depth += 1
        elif name.startswith(_FETCH):
            self._guarded(self._fetching, _self_of_caller())
        self._open_ranges[id(opened)] = opened
        return enter(opened)

    def _exit_range(
        self, leave: Callable[..., Any], opened: record_function, *raised: Any, **named: Any
    ) -> Any:
        result = leave(opened, *raised, **named)
        if self._open_ranges.pop(id(opened), None) is None:
            return result
        name = str(opened.name)
        if name.startswith(_OPTIMIZER_STEP):
            self._optimizer_depth -= 1
            self._graphs.has_captured_optimizer |= is_capturing_graph()
            if self._optimizer_depth == 0 and self.signal <= Signal.OPTIMIZER and not any(raised):
                self._guarded(self._optimizer_stepped, _self_of_caller())
        elif name.startswith(_FETCH) and raised and raised[0] is StopIteration:
            self._is_exhausted = self.signal is Signal.LOADER
            self.epochs += 1
        return result

    def _fetching(self, iterator: Any) -> None:
        self._on_fetch()
        if iterator is None or self.signal > Signal.LOADER:
            return
        dataset = id(compat.loader_state(iterator).dataset)
        if self.signal < Signal.LOADER:
            if dataset not in self._seen:  # the first fetch begins the first step
                self._seen.add(dataset)
                return
            self._source = dataset
        if self._is_exhausted:  # the fetch that found the end has begun this step, whichever loader is next
            self._is_exhausted, self._source = False, dataset
        elif self._source == dataset:
            self.step(Signal.LOADER)

    def _optimizer_stepped(self, optimizer: Any) -> None:
        if optimizer is None:
            return
        marker = self._marker()
        is_new = False
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            if self.signal is Signal.NONE and not self._is_looping(at_any_depth=True):
                return  # the block may be this one step, and what follows the optimizer belongs to it
            if marker is None or self._rounds <= _MOST_ROUNDS_TO_JOIN:
                # Of several, the last to join steps least often, so that its round holds the others.
                is_new, marker = marker is not None, optimizer
        if marker is None or marker is optimizer:
            self._marker = weakref.ref(optimizer)
            self._rounds += 1
            self.step(Signal.OPTIMIZER, is_new=is_new)

    def _graph_replayed(self, graph: object) -> None:
        if self.signal > Signal.OPTIMIZER:
            return
        if graph in self._graphs.with_optimizer:  # the eager steps before it were its warm-up
            is_new = self._marker() not in self._graphs.with_optimizer
            if is_new:
                self._marker = weakref.ref(graph)
            if self._marker() is graph:
                self.step(Signal.OPTIMIZER, is_new=is_new)
        elif self.signal < Signal.GRAPH:
            self._source = id(graph)
            self.step(Signal.GRAPH)
        elif self.signal is Signal.GRAPH and self._source == id(graph):
            self.step(Signal.GRAPH)

    def _is_looping(self, *, at_any_depth: bool) -> bool:
        return self._block is None or self._block.is_looping(sys._getframe(), at_any_depth=at_any_depth)

    def _guarded(self, handler: Callable[[Any], None], source: Any) -> None:
        try:
            if threading.get_ident() == self._thread and not (
                compat.is_in_backward() or is_capturing_graph()
            ):
                handler(source)
        except Exception as error:
            self._on_fault(error)


def _self_of_caller() -> Any:
    """The optimizer or the loader's iterator that opened the range."""
    for frame in frames_from(sys._getframe(2)):
        if frame.f_globals.get("__name__") in ("torch.optim.optimizer", "torch.utils.data.dataloader"):
            return frame.f_locals.get("self")
    return None
