"""Checking a finding whose fix is a setting or an edit.

A program is `build(fixed) -> step`. Unfixed, it is slow at the lines marked `# slow`; fixed, it follows the
advice. A near miss is `build() -> step`.
"""

import inspect
from itertools import pairwise

import numpy as np
import torch
import torch._dynamo  # during collection, so that it is frozen out of the heap that each profile scans
import torch.nn.functional as F
from torch import nn

import torchtidy
from tests.support.live import profiled
from torchtidy.measure.sandbox import sandbox
from torchtidy.rules.causes import check_patterns
from torchtidy.rules.settings import Settings


def mlp(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def fused_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, fused=True)


def descend(optimizer, output):
    loss = F.mse_loss(output, torch.ones_like(output))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def built(program, *args):
    if torch._dynamo.utils.get_compilation_metrics():
        torch.compiler.reset()
    torch.manual_seed(0)
    np.random.seed(0)
    return program(*args)


def causes_of(step, slug, steps=6):
    """Six steps hold a recorded one, a timed one and three profiled ones."""
    run = profiled(step, steps).run()
    checked = check_patterns(run, Settings.load(select=slug))
    problems = [*checked.warnings, *checked.skipped, *(text for text in run.warnings if "could not" in text)]
    assert not problems, problems
    return checked.causes()


def marked_lines(program):
    lines, first = inspect.getsourcelines(program)
    return {first + offset for offset, text in enumerate(lines) if text.rstrip().endswith("# slow")}


def found_in(program, slug, steps=6):
    """The one finding's match. It lies at a marked line, and its trial, where it has one, runs."""
    (cause,) = causes_of(built(program, False), slug, steps)
    statement = cause.lead.site.statement
    assert statement.file == inspect.getsourcefile(program)
    assert statement.line in marked_lines(program)
    compile(cause.lead.fix, "<the advice>", "exec")
    with sandbox("cpu"):
        if cause.lead.trial and (trial := cause.lead.trial(cause.run, cause.lead)):
            for _ in range(2):
                trial.before(), trial.after()
    match = cause.lead
    match.safety = match.safety or cause.pattern.safety
    return match


def check_advice(program, slug, steps=6, compare=False):
    """The pattern is found, goes with the fix, and the fix is as safe as the finding says.

    `compare` checks the results even where the label promises nothing.
    """
    match = found_in(program, slug, steps)
    assert causes_of(built(program, True), slug, steps) == []
    if compare or match.safety != "changes-training":
        tolerance = {"rtol": 0, "atol": 0} if match.safety == "exact" else {}
        torch.testing.assert_close(_results(program, True), _results(program, False), **tolerance)
    return match


def found_in_own_trace(step, slug):
    """In what `torch.profiler` records, which holds no dataflow."""
    step()
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=True, with_stack=True) as prof:
        for _ in range(4):
            step()
            prof.step()
    report = torchtidy.analyze(prof, select=slug)
    assert not [warning for warning in report.to_dict()["warnings"] if "failed" in warning]
    return report.findings + report.minor


def check_silence(near_miss, slug, steps=6):
    assert [cause.lead.message for cause in causes_of(built(near_miss), slug, steps)] == []


def _results(program, fixed):
    step = built(program, fixed)
    return [step() for _ in range(3)]


class Programs:
    """Gathers a test module's programs: `@programs.slow` and `@programs.near_miss`."""

    def __init__(self):
        self.slow_ones, self.near_misses = [], []

    def slow(self, program):
        self.slow_ones.append(program)
        return program

    def near_miss(self, program):
        self.near_misses.append(program)
        return program
