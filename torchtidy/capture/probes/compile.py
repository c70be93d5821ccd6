"""Notes what torch.compile does during a run, from Dynamo's own records."""

import sys
from time import time_ns
from typing import Any

from torchtidy import compat
from torchtidy.model.facts import Compilation, Facts, SeenGraphBreak
from torchtidy.source.places import Frame, Site, site_from


class CompileProbe:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._seen_until_us = time_ns() // 1000
        self._callers: dict[str, Site] = {}

    def listen(self) -> None:
        """In every step, since Dynamo may be imported late, and a reset drops its callbacks."""
        callbacks = compat.compile_start_callbacks()
        if callbacks is not None and self._on_start not in callbacks:
            callbacks.append(self._on_start)

    def stop_listening(self) -> None:
        callbacks = compat.compile_start_callbacks()
        if callbacks is not None and self._on_start in callbacks:
            callbacks.remove(self._on_start)

    def note_compilations(self) -> None:
        for metrics in compat.compilation_metrics():
            if metrics.co_filename and (metrics.start_time_us or 0) > self._seen_until_us:
                self._seen_until_us = metrics.start_time_us
                compilation = Compilation(
                    function=_function_of(metrics),
                    caller=self._callers.pop(str(metrics.compile_id), None),
                    step=self._facts.steps,
                    took_s=(metrics.duration_us or 0) / 1e6,
                    earlier=metrics.cache_size or 0,
                    reason=metrics.recompile_reason or "",
                )
                self._facts.compilations.append(compilation)

    def note_graph_breaks(self) -> None:
        """Of the whole process, as warm-up may have come before the capture."""
        for cause in compat.graph_break_reasons():
            frames = (Frame(at.filename, at.lineno or 0, at.name) for at in reversed(cause.user_stack))
            self._facts.graph_breaks.append(SeenGraphBreak(site=Site(tuple(frames)), reason=cause.reason))
        for metrics in compat.compilation_metrics():
            number = str(metrics.compile_id).partition("/")[0]
            if metrics.co_filename and number.isdigit():
                self._facts.compiled_functions[int(number)] = _function_of(metrics)
                if metrics.graph_op_count is None:
                    self._facts.graph_breaks.append(_abandonment(metrics))

    def _on_start(self, compilation: Any) -> None:
        self._callers[str(compilation.compile_id)] = site_from(sys._getframe())


def _function_of(metrics: Any) -> Frame:
    return Frame(metrics.co_filename, metrics.co_firstlineno, metrics.co_name)


def _abandonment(metrics: Any) -> SeenGraphBreak:
    function = _function_of(metrics)
    file, line = metrics.fail_user_frame_filename, metrics.fail_user_frame_lineno
    site = Site((Frame(file, line), function)) if file and line else Site((function,), exact=False)
    return SeenGraphBreak(site=site, reason=metrics.fail_reason or "", abandons=True)
