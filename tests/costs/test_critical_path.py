"""The model is checked against the builder, which plays the fixed program too."""

import random

import pytest

from tests.support.gpu import true_saving_s
from tests.support.trace_builder import TraceBuilder
from torchtidy.costs.timeline import critical_s
from torchtidy.model.run import Run


def random_program(fixed, steps, *, seed, host, device):
    chance, job = random.Random(seed), TraceBuilder()
    host_scale, device_scale = chance.choice([(30, 600), (200, 200), (600, 60)])
    plan = [
        (chance.random() < 0.4, chance.random() < 0.12, chance.uniform(0.2, 2), chance.uniform(0.2, 2))
        for _ in range(16)
    ]
    for _ in job.steps(steps):
        for is_chosen, syncs, host_work, device_work in plan:
            gone = fixed and is_chosen
            with job.span("chosen" if is_chosen else "other"):
                job.python(host_work * host_scale * (1 - host * gone))
                job.launch("kernel", device_work * device_scale * (1 - device * gone))
                if syncs and not (gone and host == 1):
                    job.item()
    return job


@pytest.mark.parametrize(("host", "device"), [(1, 0), (0, 0.5), (0.5, 0.5), (1, 1)])
@pytest.mark.parametrize("seed", range(12))
def test_the_modelled_saving_is_what_the_fixed_program_saves(seed, host, device):
    options = {"seed": seed, "host": host, "device": device}
    run = random_program(False, 4, **options).run()
    modelled = critical_s(run, run.trace.named("chosen"), host=host, device=device)
    assert modelled == pytest.approx(true_saving_s(random_program, **options), abs=0.03 * run.step_time_s)


def test_host_time_behind_queued_kernels_saves_nothing():
    job = TraceBuilder()
    for _ in job.steps(3):
        job.op("aten::mm", kernel="big", device_us=5000)
        job.op("aten::select", 2000)
        job.item()
    run = job.run()
    assert critical_s(run, run.trace.named("aten::select")) == 0


def test_kernels_that_the_host_never_waits_for_save_nothing():
    job = TraceBuilder()
    for _ in job.steps(3):
        job.op("aten::mm", kernel="big", device_us=1000)
        job.python(3000)
    run = job.run()
    assert critical_s(run, run.trace.named("aten::mm"), host=0) == 0


def test_a_kernel_that_another_stream_overlaps_saves_only_what_sticks_out():
    job = TraceBuilder()
    for _ in job.steps(3):
        job.op("aten::mm", kernel="side", device_us=3000, stream=9)
        job.op("aten::conv2d", kernel="main", device_us=4000)
        job.synchronize()
    run = job.run()
    assert critical_s(run, run.trace.named("aten::conv2d"), host=0) == pytest.approx(1e-3, rel=0.03)


@pytest.mark.parametrize(("host_us", "device_us", "saving_us"), [(60, 2, 65.5), (5, 50, 50)])
def test_one_op_in_a_thousand_saves_its_part_of_whichever_side_sets_the_pace(host_us, device_us, saving_us):
    job = TraceBuilder()
    with job.step():
        for index in range(1000):
            job.op("chosen" if index == 500 else "other", host_us, kernel="kernel", device_us=device_us)
        job.synchronize()
    run = job.run()
    assert critical_s(run, run.trace.named("chosen")) == pytest.approx(saving_us / 1e6, rel=0.05)


def slowed_by_profiler(host_us):
    job = TraceBuilder()
    for _ in job.steps(3):
        for _ in range(10):
            job.op("aten::mm", host_us, kernel="mm", device_us=200)
        job.item()
    return job


def test_savings_are_for_the_step_without_the_profiler():
    plain = slowed_by_profiler(50).run()
    run = Run(slowed_by_profiler(300).trace(), unprofiled_steps_s=(plain.step_time_s,))
    matmuls = run.trace.named("aten::mm")
    assert critical_s(run, matmuls, device=0) < 0.1 * run.step_time_s
    assert critical_s(Run(run.trace), matmuls, device=0) > 0.3 * run.profiled_step_s


def test_on_the_cpu_it_is_the_union_of_the_events():
    job = TraceBuilder(gpu=None)
    for _ in job.steps(3):
        with job.span("aten::linear"):
            job.op("aten::addmm", 3000)
        job.python(1000)
    run = job.run()
    events = run.trace.named("aten::linear", "aten::addmm")
    assert critical_s(run, events) == pytest.approx(3e-3, rel=0.01)
    assert critical_s(run, events, host=0.5) == pytest.approx(1.5e-3, rel=0.01)
    assert critical_s(run, []) == 0
