"""A DataLoader that collates rows, against taking each batch in one call."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from torchtidy.measure.trial import CannotReplay, Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from .waits import Wait, draws_random_numbers

_BATCHES = 4


def build(run: Run, match: Match) -> Trial:
    wait: Wait = match.details
    loader, size = wait.loader, wait.rows
    assert loader is not None and size is not None
    if loader.batch_on_device:
        raise CannotReplay("the dataset is on the device")
    if not loader.batch:
        raise CannotReplay("a batch holds no tensors")
    columns = [
        torch.ones(_BATCHES * size, *tensor.shape[1:], dtype=getattr(torch, tensor.dtype))
        for tensor in loader.batch
    ]
    dataset = TensorDataset(*columns)
    by_row = DataLoader(dataset, batch_size=size, shuffle=not loader.is_sequential)
    by_batch: Iterable[Any]
    if not loader.is_sequential or loader.is_subset or draws_random_numbers(run):
        by_batch = DataLoader(dataset, sampler=by_row.batch_sampler, batch_size=None)
    else:
        by_batch = list(zip(*(column.split(size) for column in columns), strict=True))
    return Trial(
        before=_endless(by_row).__next__,
        after=_endless(by_batch).__next__,
        device="cpu",
        basis=f"the run's own wait for a batch of {size:,} rows, against taking it in one call per column",
        per_step=wait.fetches,
        observed_s=wait.waited_s,
    )


def _endless(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches
