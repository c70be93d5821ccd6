"""The probes, and the replays of what they find, leave a run as it would have been."""

import gc
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchtidy
from torchtidy import compat
from torchtidy.capture.probes.gather import Probes, available_cores

SLOW_SETTINGS = {
    *("anomaly-mode", "conv-bias-before-norm", "float64-compute", "per-parameter-loop", "per-row-dataloader"),
    *("per-step-cleanup", "scalar-reads", "single-tensor-optimizer", "unused-gradients", "zero-grad-fill"),
}


def train(after_step):
    """A run that has most of what the probes look for. Returns a function that gives its state."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    layers = [nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout(), *(nn.Linear(4, 4) for _ in range(4))]
    model = nn.Sequential(*layers).double()
    optimizer = torch.optim.Adam(model[1:].parameters())
    rows = TensorDataset(torch.from_numpy(np.random.rand(64, 2, 4)), torch.arange(64))
    loader, order = DataLoader(rows, batch_size=16, shuffle=True), []
    for _ in range(2):
        for x, indices in loader:
            order += [index.item() for index in indices]
            optimizer.zero_grad(set_to_none=False)
            with torch.autograd.set_detect_anomaly(True):
                (model(x) * random.random() * np.random.rand()).sum().backward()
            optimizer.step()
            for p in model.parameters():
                p.data.clamp_(-1, 1)
            gc.collect()
            after_step()

    def state():
        tensors = [model.state_dict(), optimizer.state_dict()["state"], [p.grad for p in model.parameters()]]
        flags = (
            torch.is_anomaly_enabled(),
            torch.is_grad_enabled(),
            gc.isenabled(),
            hasattr(sys, "tracebacklimit"),
        )
        return tensors, order, flags, torch.rand(1), random.random(), np.random.rand()

    return state


def test_a_profiled_and_replayed_run_ends_as_a_plain_one_does():
    expected = train(lambda: None)()
    with torchtidy.profile(select=sorted(SLOW_SETTINGS), threshold=0) as prof:
        state = train(prof.step)
    assert {slug for slug, found in _matches(prof).items() if found} == SLOW_SETTINGS
    assert not [warning for warning in prof.report(budget_s=2).to_dict()["warnings"] if "failed" in warning]
    torch.testing.assert_close(state(), expected, rtol=0, atol=0)


def _matches(prof):
    prof.report(benchmark=False)
    return prof.run().matches


def test_stopping_takes_every_hook_away():
    def hooks():
        patched = [*compat.loader_fetch_methods(), compat.AUTOGRAD_ENGINE]
        return (
            [getattr(*place) for place in patched],
            [*gc.callbacks],
            [*(compat.compile_start_callbacks() or ())],
        )

    before, probes = hooks(), Probes()
    probes.start()
    assert hooks() != before
    probes.step()
    probes.stop()
    assert hooks() == before


def test_a_loaders_own_error_comes_through():
    probes = Probes()
    probes.start()
    try:
        with pytest.raises(ZeroDivisionError):
            next(iter(DataLoader([1], collate_fn=lambda _: 1 / 0)))
    finally:
        probes.stop()
    assert probes.warnings == []


def test_a_step_of_many_batches_is_counted_in_little_memory():
    probes = Probes()
    probes.start()
    for _ in range(3):
        assert sum(DataLoader(range(500), batch_size=None)) == sum(range(500))
        probes.step(timed=True)
    facts = probes.stop()
    fetches = [fetch for loader in facts.loaders for fetch in loader.fetches]
    assert facts.by_step((fetch.step, fetch.count) for fetch in fetches) == [500] * 3
    assert len(fetches) < 200


def test_a_batch_that_a_worker_has_finished_is_not_waited_for():
    batches = iter(DataLoader(range(4), num_workers=1))
    deadline = time.monotonic() + 60
    while not compat.is_batch_waiting(batches) and time.monotonic() < deadline:
        time.sleep(0.01)
    probes = Probes()
    probes.start()
    assert next(batches) == 0
    assert [fetch.waited_s for fetch in probes.stop().loaders[0].fetches] == [0]


def test_skipped_steps_leave_no_facts():
    with torchtidy.profile(skip=3) as prof:
        for step in range(9):
            with torch.autograd.set_detect_anomaly(step < 3):
                torch.ones(2, requires_grad=True).sum().backward()
            prof.step()
    facts = prof.run().facts
    assert (facts.steps, facts.anomaly_mode) == (6, False)


def test_ranks_on_one_machine_share_its_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "100000")
    assert available_cores() == 1
