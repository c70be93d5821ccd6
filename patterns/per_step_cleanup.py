import ast
import gc
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np

from torchtidy.costs.timeline import breakdown, critical_s
from torchtidy.measure.trial import Trial
from torchtidy.model.facts import Facts
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.edits import editable
from torchtidy.rules.negligible import is_negligible
from torchtidy.rules.pattern import Pattern
from torchtidy.source.edits import Edit, NoEdit
from torchtidy.source.places import Site, is_framework
from torchtidy.trace import vocabulary

_COLLECT = "gc.collect"
_BUILT_INS = {
    "<built-in function collect>": _COLLECT,
    "<built-in function _cuda_emptyCache>": "torch.cuda.empty_cache",
    "<built-in function _accelerator_emptyCache>": "torch.accelerator.empty_cache",
    "<built-in function _xpu_emptyCache>": "torch.xpu.empty_cache",
}
_FEWEST_STEPS = 2
_FEWEST_CALLS_WITHOUT_STEPS = 3


@dataclass
class _Calls:
    """Of one function from one line."""

    name: str
    site: Site
    steps: list[int] = field(default_factory=list)
    took_s: list[float] = field(default_factory=list)


class PerStepCleanup(Pattern):
    """`gc.collect()` or `empty_cache()` runs in every step.

    ## Why it is slow

    A full collection visits every Python object in the process, and importing torch alone makes hundreds of
    thousands. `empty_cache()` waits for the device and hands cached memory back to the driver, from which the
    next step has to allocate it all again. Neither frees a tensor that is still in use.

    ## Example

    ```python
    for batch in loader:
        train_step(batch)
        gc.collect()
        torch.cuda.empty_cache()
    ```

    ## Fix

    Delete the calls, or keep them for a change of phase, such as before validation. If memory grows without
    them, look for tensors that are kept with their graph, as in `total += loss`.

    ```python
    for batch in loader:
        train_step(batch)
    ```
    """

    slug = "per-step-cleanup"
    title = "Memory cleanup in every step"
    explains = ("allocator-churn",)

    def check(self, run: Run) -> Iterator[Match]:
        steps = len(run.trace.steps) if run.facts is None else run.facts.steps
        refills = [*run.trace.matching(vocabulary.MALLOC), *run.trace.matching(vocabulary.FREE)]
        for calls in _traced_calls(run) if run.facts is None else _live_calls(run.facts):
            if steps:
                seen_in = len(set(calls.steps))
                if seen_in < max(min(_FEWEST_STEPS, steps), steps / 2):
                    continue
                # The capture may begin or end between a step and its cleanup.
                is_in_each = seen_in >= steps - 1
                per_step = median(Counter(calls.steps).values()) if is_in_each else len(calls.steps) / steps
            elif len(calls.steps) >= _FEWEST_CALLS_WITHOUT_STEPS:
                per_step = len(calls.steps)
            else:
                continue
            saving_s = median(calls.took_s) * per_step
            basis = "the time of the calls themselves"
            events = []
            if calls.name != _COLLECT and refills:
                # The call's own time is mostly a wait for queued kernels, which would still have to run.
                events, refills = refills, []
                saving_s = critical_s(run, events)
                basis = "the device's idle time while its memory is freed and allocated again"
            elif run.trace.kernel_count:
                saving_s = min(saving_s, _idle_s(run))
            if is_negligible(run, saving_s):
                continue
            yield Match(
                message=f"`{calls.name}()` runs in every step.",
                fix=f"# Delete the call, or make it rare:\nif step % 1000 == 0:\n    {calls.name}()",
                events=events,
                edit=partial(_delete, calls),
                site=calls.site,
                count=per_step,
                evidence="likely" if run.facts is None else "proven",
                trial=_trial if calls.name == _COLLECT and not run.trace.kernel_count else None,
                modelled_s=saving_s,
                basis=basis,
            )


def _delete(calls: _Calls) -> Edit:
    editor, statement = editable(calls.site)
    node = statement.node
    if not isinstance(node, ast.Expr) or node.value not in statement.calls(calls.name.rpartition(".")[2]):
        raise NoEdit("the call is not a statement of its own")
    parent = editor.source.parents[node]
    is_guard = isinstance(parent, ast.If) and parent.body == [node] and not parent.orelse
    editor.delete(
        parent if isinstance(parent, ast.If) and is_guard and ":=" not in editor.text(parent) else node
    )
    return editor.done(f"Delete the call of `{calls.name}`", is_setting=True)


def _idle_s(run: Run) -> float:
    parts = breakdown(run)
    return run.step_time_s if parts is None else parts.parts_s.get("idle", run.step_time_s)


def _live_calls(facts: Facts) -> list[_Calls]:
    found: dict[object, _Calls] = {}
    for cleanup in facts.cleanups:
        calls = found.setdefault((cleanup.call, cleanup.site.statement), _Calls(cleanup.call, cleanup.site))
        calls.steps.append(cleanup.step)
        calls.took_s.append(cleanup.took_s)
    return list(found.values())


def _traced_calls(run: Run) -> list[_Calls]:
    frames = run.trace.frames
    starts = np.array([step.start for step in run.trace.steps])
    found: dict[object, _Calls] = {}
    for row in np.flatnonzero(frames.named(*_BUILT_INS)).tolist():
        name = _BUILT_INS[frames.names[frames.name[row]]]
        site = frames.site_at(int(frames.thread[row]), int(frames.start[row]))
        callers = [frame for frame in site.frames if frame.function != "empty_cache"]
        if not callers or is_framework(callers[0].file):
            continue  # torch's own, as when it captures a CUDA graph
        calls = found.setdefault((name, site.statement), _Calls(name, site))
        calls.steps.append(int(starts.searchsorted(frames.start[row], side="right")))
        calls.took_s.append(int(frames.duration[row]) / 1e9)
    return list(found.values())


def _trial(run: Run, match: Match) -> Trial:
    """A full garbage collection, against none."""
    return Trial(
        before=gc.collect,
        after=lambda: None,
        device="cpu",
        basis="the run's own collections, against none",
        per_step=match.count or 1,
        observed_s=match.modelled_s,  # the heap now holds the capture too
    )
