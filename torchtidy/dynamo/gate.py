"""Decides, frame by frame, whether Dynamo traces it and whether what it made is worth keeping."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

from torchtidy import compat
from torchtidy.dynamo.backend import Compiler
from torchtidy.dynamo.calls import Idle, Signature, signature_of
from torchtidy.dynamo.record import GraphBreak
from torchtidy.dynamo.tracing import (
    MAX_NODES,
    Retrace,
    TooLarge,
    TracingTimeout,
    is_always_left_alone,
    is_backward,
    is_left_alone,
    tracing,
)
from torchtidy.fx.deadline import time_limit
from torchtidy.source.places import Frame, Site, is_framework

_UPDATER = re.compile(r"(?:Optimizer|GradScaler)\.|<function \w+\.step |_torchdynamo_disable")
_MAX_COMPILES = 8  # of one function, as in Dynamo
# Passes do more with fixed sizes, and a loop's last batch should not cost the others that.
_STATIC_COMPILES = 2
_OFTEN = 32
_OUT_OF_TIME = (
    "tracing ran out of time here, so this and maybe more runs as it is: raise `budget` to reach it"
)
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass
class TracingBudget:
    """The processor time that tracing and rewriting may still take."""

    seconds: float

    @contextmanager
    def spent(self) -> Iterator[None]:
        start = time.thread_time()
        try:
            with time_limit(self.seconds):
                yield
        finally:
            self.seconds -= time.thread_time() - start


class Gate:
    def __init__(self, compiler: Compiler) -> None:
        self.traced = 0
        self._compiler = compiler
        self._budget = TracingBudget(0)
        self._idle = Idle()
        self._compiles: Counter[CodeType] = Counter()
        self._kinds: Counter[Hashable] = Counter()  # compiles, by kind of call
        self._asked: Counter[CodeType] = Counter()  # in this call, about code that runs as it is
        self._frequent: dict[CodeType, Any] = {}
        self._untraceable: dict[CodeType, Any] = {}
        self._skip = compat.run_frame_as_it_is(and_its_callees=False)
        self._skip_all = compat.run_frame_as_it_is(and_its_callees=True)

    @property
    def has_run_backward(self) -> bool:
        """Whether the function is a whole step, with its own backward."""
        return any(map(is_backward, list(self._frequent)))

    def __call__(self, frame: Any, convert: Callable[[], Any]) -> Any:
        answer, code = self._answer(frame, convert), frame.f_code
        is_skipped = answer is self._skip or answer is self._skip_all
        if is_skipped and not self._compiles[code] and not compat.has_dispatch_modes():
            self._asked[code] += 1
            if self._asked[code] > _OFTEN or is_always_left_alone(code):
                compat.mark_code(code, self._frequent.setdefault(code, answer))
        return answer

    @contextmanager
    def call(self, budget: TracingBudget) -> Iterator[None]:
        """Around each call. An answer costs more than a small function does, so frequent ones are marked."""
        self._budget = budget
        self._asked.clear()
        for code, answer in list(self._frequent.items()):
            compat.mark_code(code, answer)
        try:
            yield
        finally:
            for code in list(self._frequent):
                compat.mark_code(code, None)

    def _answer(self, frame: Any, convert: Callable[[], Any]) -> Any:
        code = frame.f_code
        if is_left_alone(frame) or compat.has_dispatch_modes():  # under which Dynamo gives up for good
            return self._skip_all
        if code.co_filename.startswith(_OWN_FOLDER):  # another optimized function is being called
            return self._skip
        if code in self._untraceable:
            return self._untraceable[code]
        if is_framework(code.co_filename) and compat.dynamo_skips(code):
            return convert()
        call = signature_of(code, frame.f_locals.values())
        if call in self._idle:
            return self._skip_all
        if self._compiles[code] >= _MAX_COMPILES:
            self._note(f"traced {_MAX_COMPILES} times; calls of other kinds run as they are", code)
            return self._skip_all
        if self._budget.seconds <= 0:
            self._note_budget(code)
            return self._skip_all
        with self._budget.spent():
            return self._trace(code, call, convert)

    def _trace(self, code: CodeType, call: Signature, convert: Callable[[], Any]) -> Any:
        rewrites = self._compiler.rewrites
        applied, breaks, refusals = (
            len(rewrites.applied),
            len(compat.graph_break_reasons()),
            compat.dynamo_refusals(),
        )
        # Code for all sizes would take over the recomputation of a checkpoint that ran with a fixed size.
        is_checkpointed = compat.saved_tensor_hook() is not None and not compat.is_in_backward()
        try:
            result = self._convert(
                convert, is_static=is_checkpointed or self._kinds[call.kind] < _STATIC_COMPILES
            )
        except TracingTimeout:
            self.traced += 1
            self._note_budget(code)
            return self._untraceable.setdefault(code, self._skip)
        except compat.UnsupportedTorch:
            raise
        except TooLarge:
            self.traced += 1
            self._note(f"it unrolls to more than {MAX_NODES:,} operations", code)
            return self._untraceable.setdefault(code, self._skip_all)
        except Exception as error:  # eager code runs, or raises the user's own error
            if os.environ.get("TORCHTIDY_DEBUG") and "torchtidy" in str(error):
                raise
            if self._compiler.options.backend is not None and hasattr(error, "backend_name"):
                raise  # the user asked for this compiler, and should hear that it fails
            self.traced += 1
            self._note(f"tracing failed: {_summary(str(error))}", code)
            self._idle.add(call)
            return self._skip_all
        new_breaks = compat.graph_break_reasons()[breaks:]
        for found in new_breaks:
            frames = tuple(Frame(each.filename, each.lineno) for each in reversed(found.user_stack))
            self._note(_summary(found.reason), code, Site(frames).statement)
        if result.guarded_code is None:
            refused = [
                reason
                for reason, count in compat.dynamo_refusals().items()
                if count > refusals.get(reason, 0)
            ]
            if not refused:
                return result
            self.traced += 1
            self._note(f"the whole function runs as it is: {_summary(refused[0])}", code)
            return self._untraceable.setdefault(code, self._skip)
        self.traced += 1
        if len(rewrites.applied) == applied and not new_breaks and self._compiler.options.backend is None:
            self._idle.add(call)
            return self._skip_all
        self._compiles[code] += 1
        self._kinds[call.kind] += 1
        return result

    def _convert(self, convert: Callable[[], Any], *, is_static: bool) -> Any:
        for_compiler = self._compiler.options.backend is not None
        traced = partial(tracing, for_compiler=for_compiler, is_static=is_static)
        self._compiler.may_retrace = True
        try:
            with traced(through_tensor_indices=True):
                return convert()
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", None), Retrace):
                raise
        self._compiler.may_retrace = False
        with traced(through_tensor_indices=False):
            return convert()

    def _note_budget(self, code: CodeType) -> None:
        if all(found.reason != _OUT_OF_TIME for found in self._compiler.rewrites.graph_breaks):
            self._note(_OUT_OF_TIME, code)

    def _note(self, reason: str, code: CodeType, statement: Frame | None = None) -> None:
        file, line, _ = statement or Frame(code.co_filename, code.co_firstlineno)
        found = GraphBreak(reason, file, line)
        if found not in self._compiler.rewrites.graph_breaks:
            self._compiler.rewrites.graph_breaks.append(found)


def _summary(message: str) -> str:
    """Dynamo's messages run to many lines, of which the first says what happened."""
    if _UPDATER.search(message):
        return "an optimizer, scheduler or scaler, which is never traced"
    return next((line.strip() for line in message.splitlines() if line.strip()), "no reason given")
