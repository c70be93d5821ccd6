import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.support.advice import (
    causes_of,
    found_in,
)
from tests.support.gpu import LOADER, found, of_pattern, real_summary, summary_of
from tests.support.trace_builder import TraceBuilder
from torchtidy.model.facts import Facts, Fetch, Loader
from torchtidy.model.run import Run
from torchtidy.source.places import Site

SLUG = "sync-dataloader"
WORKERS = LOADER.replace("SingleProcess", "MultiProcessing")
READ_S = 0.01  # asleep, so that neither a busy machine nor its number of cores decides

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Files(Dataset):
    def __init__(self, augment=lambda: 0.0):
        self.augment = augment

    def __len__(self):
        return 1000

    def __getitem__(self, i):
        time.sleep(READ_S)
        return torch.full((4,), i + float(self.augment()))


class Stream(IterableDataset):
    def __iter__(self):
        return map(Files().__getitem__, range(1000))


def iterator_made_before_profiling(_):
    batches = iter(DataLoader(Files(), batch_size=2))
    return lambda: next(batches).sum()  # slow


def stream_behind_a_generator(_):
    def forever(loader):
        while True:
            yield from loader  # slow

    return forever(DataLoader(Stream(), batch_size=2)).__next__


def too_few_workers(_):
    batches = iter(DataLoader(Files(), batch_size=25, num_workers=1))
    return lambda: next(batches).sum()  # slow


def workers_started_for_each_batch(_):
    loader = DataLoader(Files(), batch_size=4, num_workers=1, prefetch_factor=1)
    return lambda: next(iter(loader)).sum()  # slow


@pytest.mark.parametrize(
    ("program", "message", "fix", "safety"),
    [
        (iterator_made_before_profiling, "With no workers", "num_workers=", "exact"),
        (stream_behind_a_generator, "`Stream`", "get_worker_info()", "changes-training"),
        (too_few_workers, "`num_workers=1` cannot keep up", "num_workers=", "exact"),
        (workers_started_for_each_batch, "afresh", "Make the iterator once", "exact"),
    ],
)
def test_the_wait_is_found(program, message, fix, safety):
    match = found_in(program, SLUG)
    assert message in match.message
    assert fix in match.fix
    assert match.safety == safety


@pytest.mark.parametrize("is_step_an_epoch", [True, False])
def test_short_epochs_are_told_to_keep_their_workers(is_step_an_epoch):
    def step_over(loader):
        if is_step_an_epoch:
            return lambda: [batch.sum() for batch in loader]
        return (batch.sum() for _ in range(99) for batch in loader).__next__

    def loader(**options):
        return DataLoader(range(6), 2, num_workers=1, worker_init_fn=lambda _: time.sleep(0.1), **options)

    (cause,) = causes_of(step_over(loader()), SLUG, steps=9)
    assert "Each epoch starts the workers" in cause.lead.message
    assert "persistent_workers=True" in cause.lead.fix and "num_workers" not in cause.lead.fix
    kept = causes_of(step_over(loader(persistent_workers=True)), SLUG, steps=9)
    assert not any("Each epoch" in cause.lead.message for cause in kept)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_workers_change_training_where_loading_draws_random_numbers(draw):
    (cause,) = causes_of(iter(DataLoader(Files(draw))).__next__, SLUG)
    assert cause.lead.safety == "changes-training"


def test_a_worker_that_keeps_up_gets_silence():
    batches = iter(DataLoader(range(100), batch_size=2, num_workers=1, collate_fn=sum))
    assert causes_of(lambda: (next(batches), time.sleep(0.2), torch.ones(1)), SLUG, steps=4) == []


def test_workers_that_got_ahead_during_the_captures_pauses_are_still_too_few():
    waits_s = [0.1, 0, 0, 0, 0.02, 0.02, 0, 0, 0.02, 0, 0]
    loader = Loader(
        site=Site(),
        dataset="Files",
        is_iterable=False,
        workers=1,
        persistent_workers=False,
        batch_size=8,
        is_sequential=True,
        fetches=[Fetch(step=step, waited_s=wait, is_first=not step) for step, wait in enumerate(waits_s)],
    )
    job = TraceBuilder(gpu=None)
    job.op("aten::mm", 10_000)
    facts = Facts(steps=11, timed_steps=[2, 6, 7, 9, 10], cores=8, loaders=[loader])
    run = Run(job.trace(), facts=facts, unprofiled_steps_s=(0.01,) * 5)
    (finding,) = of_pattern(summary_of(run, select=SLUG), SLUG)
    assert "cannot keep up" in finding.message


def loading(name, waits_us, device_us=10_000, synchronizes=True):
    job = TraceBuilder()
    for index in job.steps(len(waits_us)):
        with job.span(name):
            job.python(waits_us[index])
        job.op("aten::mm", kernel="gemm", device_us=device_us)
        if synchronizes:
            job.item()
    return job


def test_on_a_trace_the_saving_is_the_time_that_the_device_waits():
    (finding,) = found(loading(LOADER, [25_000] * 4), SLUG)
    assert finding.saving_s == pytest.approx(0.025, rel=0.05)
    assert "num_workers=4" in finding.fix
    assert finding.safety == "changes-training"


def test_a_trace_shows_too_few_workers():
    (finding,) = found(loading(WORKERS, [9_000, 100] * 3), SLUG)
    assert "cannot keep up" in finding.message


@pytest.mark.parametrize(
    "job",
    [loading(LOADER, [3_000] * 8, synchronizes=False), loading(WORKERS, [500_000, 100, 100, 100])],
    ids=["hidden behind kernels", "workers starting"],
)
def test_a_wait_that_costs_nothing_in_the_long_run_gets_silence(job):
    assert found(job, SLUG) == []


def test_the_same_real_script_without_workers_and_with_them():
    without, with_four = real_summary("v100-resnet50-workers0"), real_summary("v100-resnet50-workers4")
    top = without.findings[0]
    assert (top.pattern, top.line) == (SLUG, 42)
    assert top.saving_s == pytest.approx(without.step_time_s - with_four.step_time_s, rel=0.2)
    assert of_pattern(with_four, SLUG) == []
