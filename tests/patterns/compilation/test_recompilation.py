from itertools import count, cycle

import pytest
import torch
from torch import nn

from tests.support.advice import (
    Programs,
    causes_of,
    check_advice,
    check_silence,
)
from tests.support.gpu import found
from tests.support.trace_builder import TraceBuilder

SLUG = "recompilation"
programs = Programs()


@programs.slow
def new_length_in_each_step(fixed):
    model, lengths = torch.compile(nn.Linear(4, 4), backend="eager", dynamic=fixed), count(5)

    def step():
        x = torch.ones(next(lengths), 4)
        return model(x).detach()  # slow

    return step


@programs.slow
def counter_in_a_module(fixed):
    class Annealed(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = torch.tensor(0) if fixed else 0

        def forward(self, x):
            self.calls += 1
            return x / self.calls

    model = torch.compile(Annealed(), backend="eager")
    return lambda: model(torch.ones(4))  # slow


@programs.near_miss
def size_that_is_learnt_to_vary():
    double, lengths = torch.compile(lambda x: x * 2, backend="eager"), count(5)
    return lambda: double(torch.ones(next(lengths)))


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


def test_a_few_fixed_sizes_settle():
    halve, lengths = torch.compile(lambda x: x / 2, backend="eager", dynamic=False), cycle(range(2, 6))
    assert causes_of(lambda: halve(torch.ones(next(lengths))), SLUG, steps=12) == []


@pytest.mark.parametrize(("compiling_steps", "findings"), [({0}, 0), ({0, 1}, 0), ({0, 1, 2, 3}, 1)])
def test_on_a_trace_warm_up_is_no_recompilation(compiling_steps, findings):
    job = TraceBuilder()
    for index in job.steps(4):
        if index in compiling_steps:
            with job.span("_compile.compile_inner (dynamo_timed)"):
                job.python(50_000)
        job.op("aten::mm", kernel="gemm", device_us=1000)
    assert len(found(job, SLUG)) == findings
