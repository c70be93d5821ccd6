"""A DataLoader over a TensorDataset, against taking each batch in one call."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from torchtidy.analysis.loading import Wait
from torchtidy.analysis.pattern import Match
from torchtidy.analysis.run import Run
from torchtidy.estimate.trial import CannotReplay, Trial

_BATCHES = 8


def build(run: Run, match: Match) -> Trial:
    wait: Wait = match.details
    loader, size = wait.loader, wait.rows
    assert loader is not None and size is not None
    if loader.batch_on_device:
        raise CannotReplay("the dataset is on the device")
    rows = min(loader.columns[0].shape[0] // size, _BATCHES) * size
    columns = [
        torch.ones(rows, *column.shape[1:], dtype=getattr(torch, column.dtype)) for column in loader.columns
    ]
    dataset = TensorDataset(*columns)
    by_row = DataLoader(dataset, batch_size=size, shuffle=loader.shuffles)
    by_batch: Iterable[Any]
    if loader.shuffles:
        by_batch = DataLoader(dataset, sampler=by_row.batch_sampler, batch_size=None)
    else:
        by_batch = list(zip(*(column.split(size) for column in columns), strict=True))
    return Trial(
        before=_endless(by_row).__next__,
        after=_endless(by_batch).__next__,
        device="cpu",
        basis=f"a batch of {size:,} rows collated, against taken in one call per column",
        per_step=wait.fetches,
    )


def _endless(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches
