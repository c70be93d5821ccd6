"""Benchmarks of the passes: on their own cases, or on the shapes of a finding."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from tqdm.auto import tqdm

from torchtidy import compat
from torchtidy.capture.kineto import KinetoSession
from torchtidy.capture.quiet import filtered_stderr
from torchtidy.dynamo.tracing import tracing
from torchtidy.errors import TorchtidyError, one_line
from torchtidy.estimate.agreement import Disagreement, agreement
from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import apply_pass, harness_of, module_of
from torchtidy.estimate.vetting import SizeLimit, vet
from torchtidy.fx.base import Case
from torchtidy.fx.registry import select_passes
from torchtidy.measure.footprint import footprint
from torchtidy.measure.harness import Harness
from torchtidy.measure.paired import Timer, compare
from torchtidy.measure.rehearsal import Function, InvalidStandIns, rehearse, rehearsing, with_valid_stand_ins
from torchtidy.measure.sandbox import sandbox
from torchtidy.measure.timers import hardware_name, timer_for
from torchtidy.measure.trial import CannotReplay
from torchtidy.report import stored
from torchtidy.report.benchmarks import Benchmarks, CaseResult, Kernel, Side
from torchtidy.trace.trace import Trace

_TIMING_S = 0.7  # for each comparison


@dataclass
class _Job:
    pass_name: str
    case: str
    prepare: Callable[[str], tuple[fx.GraphModule, Harness]]  # for a device


def bench(
    *passes: str, device: str = "cpu", compile: bool = False, shapes: str | os.PathLike[str] | None = None
) -> Benchmarks:
    """Check and time the named passes, or all of them.

    `compile` adds Inductor, with and without the pass. `shapes` runs a finding's own ops instead of the
    pass's cases: it is a saved `report.json`, or the text after `--shapes` in the finding's command.
    """
    where = _usable(device)
    chosen = select_passes(passes or None)
    if shapes is None:
        jobs = [
            _Job(each.name, case.name, partial(_traced, case)) for each in chosen for case in each.cases()
        ]
    else:
        jobs = list(_finding_jobs(os.fspath(shapes), [each.name for each in chosen], where))
    with sandbox(where):
        progress = tqdm(jobs, "torchtidy: benchmarks", unit="case", leave=False, delay=1, disable=None)
        results = [_result(job, where, compile) for job in progress]
    return Benchmarks(results, hardware=hardware_name(where), torch_version=str(torch.__version__))


def _usable(device: str) -> str:
    try:
        where = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise TorchtidyError(f"{device!r} is not a device: use cpu, cuda or cuda:N") from error
    if where.type == "meta":
        raise TorchtidyError("the meta device runs no kernels, so there is nothing to time")
    if where.type != "cpu":
        backend = getattr(torch, where.type, None)
        count = backend.device_count() if backend is not None and backend.is_available() else 0
        if (where.index or 0) >= count:
            found = f"only {count} of them" if count else f"no {where.type.upper()} device (GPU)"
            raise TorchtidyError(f"cannot run on {device}: torch {torch.__version__} finds {found} here")
    return str(where)


def _finding_jobs(shapes: str, names: Sequence[str], device: str) -> Iterator[_Job]:
    if not (shapes.endswith(".json") or os.path.exists(shapes)):
        if len(names) != 1:
            raise TorchtidyError("name the one pass that these shapes are for")
        yield _Job(names[0], "your shapes", _vetted(shapes, device))
        return
    if not os.path.exists(shapes):
        raise TorchtidyError(f"{shapes} does not exist: give the report of the run, saved as .json")
    summary = stored.load(shapes)
    findings = [
        found for found in summary.findings + summary.minor if found.fix_pass in names and found.subgraph
    ]
    if not findings:
        raise TorchtidyError(
            f"{shapes} has no replayed finding for {names[0] if len(names) == 1 else 'a pass'}"
        )
    for finding in findings:
        place = f"{os.path.basename(finding.file)}:{finding.line}" if finding.file else finding.pattern
        yield _Job(finding.fix_pass or "", place, _vetted(finding.subgraph or "", device))


def _vetted(token: str, device: str) -> Callable[[str], tuple[fx.GraphModule, Harness]]:
    recipe = Recipe.decode(token)
    vet(recipe, device)
    return partial(_recorded, recipe)


def _recorded(recipe: Recipe, device: str) -> tuple[fx.GraphModule, Harness]:
    try:
        module, harness = module_of(recipe, device), harness_of(recipe, device)
        if device != "meta":
            with rehearsing(device), SizeLimit(device):
                harness.callable(module.forward, backward=False)()
    except (TypeError, OverflowError) as error:
        raise TorchtidyError(f"these shapes are damaged: {one_line(error)}") from None
    return module, harness


def _traced(case: Case, device: str) -> tuple[fx.GraphModule, Harness]:
    inputs = [torch.randn(shape, device=device).requires_grad_(case.backward) for shape in case.shapes]
    captured = []

    def keep(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        captured.append((module, list(example_inputs)))
        return module.forward

    with torch.set_grad_enabled(case.backward), tracing(through_tensor_indices=True, for_compiler=False):
        torch.compile(case.function, backend=keep, fullgraph=True, dynamic=False)(*inputs)
    ((module, inputs),) = captured
    return module, Harness(inputs, device, gets_gradient=case.backward, grad_enabled=case.backward)


def _result(job: _Job, device: str, with_inductor: bool) -> CaseResult:
    result = CaseResult(pass_name=job.pass_name, case=job.case)
    try:
        with_valid_stand_ins(lambda: _fill(result, *job.prepare(device), with_inductor))
        if result.rewritten is None and result.note is None:
            result.note = _on_a_second_device(job) or f"not applied: nothing to rewrite on {device}"
    except Disagreement as problem:
        result.check, result.note = "failed", str(problem)
    except InvalidStandIns as problem:
        result.note = f"not run: {problem}"
    except (CannotReplay, RuntimeError, AttributeError, LookupError) as error:
        result.check, result.note = "failed", one_line(error)
    return result


def _on_a_second_device(job: _Job) -> str | None:
    """A pass about copies to a device has work only where there is one, and `meta` always is."""
    module, harness = job.prepare("meta")
    rewritten = apply_pass(harness, module, job.pass_name)
    if not rewritten.modified:
        return None
    before, after = (footprint(harness.callable(each.forward)) for each in (module, rewritten.graph_module))
    return (
        f"needs --device cuda to be timed. On the meta device it goes from {before.ops} to {after.ops} "
        f"ops, and copies {after.copied_bytes:,} bytes instead of {before.copied_bytes:,}"
    )


def _fill(result: CaseResult, module: fx.GraphModule, harness: Harness, with_inductor: bool) -> None:
    rewritten = apply_pass(harness, module, result.pass_name)
    modules = [module]
    if rewritten.modified:
        result.check = agreement(module, rewritten.graph_module, harness)
        modules.append(rewritten.graph_module)
    elif rewritten.declined:
        result.note = f"not applied: {rewritten.declined[0].detail}"
    safely = rehearse([harness.callable(each.forward) for each in modules], harness.device)
    sides = _sides(modules, harness, safely)
    result.eager, result.rewritten = sides[0], sides[1] if rewritten.modified else None
    if with_inductor:
        timer = timer_for(harness.device, cold_cache=True)
        compiled = [harness.callable(torch.compile(each.forward, dynamic=False)) for each in modules]
        comparison = compare([*map(safely, compiled)], timer, _TIMING_S)
        for position, side in enumerate(sides):
            side.inductor_s = comparison.time(position).median


def _sides(
    modules: list[fx.GraphModule], harness: Harness, safely: Callable[[Function], Function]
) -> list[Side]:
    timer = timer_for(harness.device, cold_cache=True)
    whole = [safely(harness.callable(module.forward)) for module in modules]
    forward = (
        [safely(harness.callable(module.forward, backward=False)) for module in modules]
        if harness.has_backward
        else []
    )
    # All in one comparison, so that backward, a difference of two of them, is paired too.
    comparison = compare([*whole, *forward], timer, _TIMING_S)
    sides = []
    for position, call in enumerate(whole):
        total, counted = comparison.time(position), footprint(call)
        forward_s = comparison.time(len(whole) + position).median if forward else total.median
        sides.append(
            Side(
                total_s=total.median,
                forward_s=forward_s,
                backward_s=max(total.median - forward_s, 0.0) if forward else None,
                spread=(total.high - total.low) / 2 / total.median,
                ops=counted.ops,
                copied_bytes=counted.copied_bytes,
                peak_bytes=counted.peak_bytes,
                kernels=[]
                if harness.device == "cpu"
                else kernels_in(_profiled(call, timer_for(harness.device))),
            )
        )
    return sides


def _profiled(call: Callable[[], object], timer: Timer) -> Trace:
    if compat.is_profiler_enabled():
        raise TorchtidyError("cannot list kernels while another profiler is active: it would lose its data")
    session = KinetoSession()
    with filtered_stderr():
        session.start()
        try:
            timer(call, 1)  # which waits for the device
        finally:
            session.stop()
    return session.read()


def kernels_in(trace: Trace) -> list[Kernel]:
    """The device's work by name, longest first."""
    launches: Counter[str] = Counter()
    nanoseconds: Counter[str] = Counter()
    for event in trace.device_events():
        launches[event.name] += 1
        nanoseconds[event.name] += event.duration
    return [Kernel(name, launches[name], total / 1e9) for name, total in nanoseconds.most_common()]
