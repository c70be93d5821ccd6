import gc
from itertools import count

import pytest
import torch

from tests.support.advice import (
    Programs,
    built,
    check_advice,
    check_silence,
    descend,
    found_in_own_trace,
    fused_sgd,
    mlp,
)
from tests.support.gpu import found, true_saving_s
from tests.support.trace_builder import TraceBuilder

SLUG = "per-step-cleanup"
programs = Programs()


@programs.slow
def collection_after_the_update(fixed):
    model, x = mlp(8, 8), torch.randn(4, 8)
    optimizer = fused_sgd(model.parameters())

    def step():
        loss = descend(optimizer, model(x))
        if not fixed:
            gc.collect()  # slow
            torch.cuda.empty_cache()
        return loss

    return step


@programs.slow
def collection_in_a_helper_under_another_name(fixed):
    from gc import collect as free_memory

    def flush():
        if not fixed:
            free_memory(generation=2)  # slow

    def step():
        flush()
        return torch.ones(4).sum()

    return step


@programs.near_miss
def collection_now_and_then():
    steps = count()
    return lambda: (torch.ones(4).sum(), next(steps) % 5 == 2 and gc.collect())


@programs.near_miss
def collections_that_python_starts():
    kept = []
    return lambda: (torch.ones(4).sum(), kept.append([[] for _ in range(100_000)]))


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


def test_a_trace_with_stacks_shows_the_collection():
    (finding,) = found_in_own_trace(built(collection_after_the_update, False), SLUG)
    assert finding.function == "step"


def program(fixed, steps):
    job = TraceBuilder()
    with job.frame("train.py", 1, "<module>"):
        for _ in job.steps(steps):
            with job.span("aten::empty"):
                if not fixed:
                    job.call("Malloc", 700)
            job.op("aten::mm", kernel="gemm", device_us=5000)
            if not fixed:
                with job.span("<built-in function _cuda_emptyCache>", category="python_function"):
                    job.synchronize()
                    job.call("Free", 300)
    return job


def test_emptying_the_cache_saves_the_allocations_and_not_the_wait_for_kernels():
    (finding,) = found(program(False, 4), SLUG)
    assert "torch.cuda.empty_cache" in finding.message
    assert finding.saving_s == pytest.approx(true_saving_s(program), rel=0.1)
