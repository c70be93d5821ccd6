import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from tests.support.advice import (
    Programs,
    causes_of,
    check_advice,
    check_silence,
    found_in,
)
from tests.support.gpu import LOADER, summary_of
from tests.support.live import matches
from tests.support.trace_builder import TraceBuilder
from torchtidy.capture.probes.dataset import columns_of

SLUG = "per-row-dataloader"
programs = Programs()


@programs.slow
def shuffled_split_of_a_tensor_dataset(fixed):
    dataset, _ = random_split(TensorDataset(torch.randn(2000, 8), torch.arange(2000)), [1800, 200])
    loader = DataLoader(dataset, batch_size=128, shuffle=True)
    if fixed:
        columns = [column[dataset.indices] for column in dataset.dataset.tensors]
        loader = DataLoader(TensorDataset(*columns), sampler=loader.batch_sampler, batch_size=None)
    batches = iter(loader)
    return lambda: list(next(batches))  # slow


@programs.slow
def arrays_converted_row_by_row(fixed):
    class Table(Dataset):
        def __init__(self, x, y, transform=None):
            self.x, self.y, self.transform = x, y, transform

        def __len__(self):
            return len(self.x)

        def __getitem__(self, i):
            row = torch.tensor(self.x[i], dtype=torch.float32)
            return self.transform(row) if self.transform else row, torch.tensor(self.y[i])

    x, y = np.random.rand(4000, 8), np.arange(4000)
    whole = torch.tensor(x, dtype=torch.float32), torch.tensor(y)
    batches = (
        zip(*(c.split(128) for c in whole), strict=True) if fixed else iter(DataLoader(Table(x, y), 128))
    )
    return lambda: list(next(batches))  # slow


@programs.slow
def columns_of_an_enclosing_scope(fixed):
    x, y = torch.randn(4000, 8), torch.arange(4000)

    class Rows(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, i):
            return {"x": x[i], "y": y[i]}

    loader = DataLoader(Rows(), batch_size=128)
    batches = iter(DataLoader(Rows(), sampler=loader.batch_sampler, batch_size=None) if fixed else loader)
    return lambda: next(batches)  # slow


@programs.slow
def windows_of_a_series(fixed):
    class Windows(Dataset):
        def __init__(self, series, length):
            self.series, self.length = series, length

        def __len__(self):
            return len(self.series) - self.length + 1

        def __getitem__(self, i):
            return self.series[i : i + self.length]

    series = torch.randn(4000, 2)
    windows = series.unfold(0, 8, 1).movedim(-1, 1)
    batches = iter(windows.split(128) if fixed else DataLoader(Windows(series, 8), 128))
    return lambda: next(batches)  # slow


@programs.slow
def list_of_pairs(fixed):
    x, y = torch.randn(4000, 8), torch.arange(4000)
    pairs = list(zip(x, y, strict=True))
    batches = zip(x.split(128), y.split(128), strict=True) if fixed else iter(DataLoader(pairs, 128))
    return lambda: list(next(batches))  # slow


@programs.near_miss
def rows_augmented_one_by_one():
    class Jittered(TensorDataset):
        def __getitem__(self, i):
            return self.tensors[0][i].roll(i % 3)

    return iter(DataLoader(Jittered(torch.randn(1000, 8)), 32)).__next__


@programs.near_miss
def ragged_rows_padded_by_a_collator():
    rows = [torch.ones(1 + i % 5) for i in range(1000)]
    return iter(DataLoader(rows, 32, collate_fn=nn.utils.rnn.pad_sequence)).__next__


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


def test_the_advice_runs_as_given_and_keeps_a_subset_to_its_own_rows():
    dataset, _ = random_split(TensorDataset(torch.arange(1000)), [800, 200])
    names = {"dataset": dataset, "DataLoader": DataLoader, "loader": DataLoader(dataset, 64, shuffle=True)}

    def epoch():
        torch.manual_seed(0)
        return [list(batch) for batch in names["loader"]], torch.rand(1)

    before = epoch()
    (cause,) = causes_of(iter(names["loader"]).__next__, SLUG)
    exec(cause.lead.fix, names)
    torch.testing.assert_close(epoch(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("dropout", "advice"), [(0.0, "column.split(64)"), (0.5, "loader.batch_sampler")])
def test_slices_are_advised_only_where_the_loaders_seed_is_not_missed(dropout, advice):
    batches = iter(DataLoader(TensorDataset(torch.ones(1000, 2)), 64))
    (cause,) = causes_of(lambda: F.dropout(next(batches)[0], dropout), SLUG)
    assert advice in cause.lead.fix


def test_the_rows_and_their_stack_are_not_reported_again():
    batches = iter(DataLoader(TensorDataset(torch.ones(1000, 2), torch.ones(1000)), 64))
    assert [slug for slug, _ in matches(batches.__next__)] == [SLUG]


def test_windows_are_told_apart_from_rows():
    assert "unfold" in found_in(windows_of_a_series, SLUG).fix


def test_a_data_frame_is_in_memory_too():
    class Frame(Dataset):
        def __init__(self):
            self.table, self.features = pd.DataFrame(np.ones((200, 3)), columns=list("abc")), ["a", "b"]

        def __len__(self):
            return len(self.table)

        def __getitem__(self, i):
            row = self.table.iloc[i]
            return torch.tensor(row[self.features].to_numpy()), row["c"]

    assert [(column.name, column.shape) for column in columns_of(Frame())] == [("dataset.table", (200, 3))]


def fetching(decoding_us):
    job = TraceBuilder()
    for _ in job.steps(3):
        with job.span(LOADER):
            for _ in range(2 * 64):
                job.python(decoding_us)
                job.op("aten::select", 2)
            job.op("aten::stack", 20), job.op("aten::stack", 20)
        job.op("aten::mm", kernel="gemm", device_us=100)
    return job


@pytest.mark.parametrize(("decoding_us", "slug"), [(1, SLUG), (100, "sync-dataloader")])
def test_on_a_trace_one_loader_pattern_speaks(decoding_us, slug):
    summary = summary_of(fetching(decoding_us).run())
    assert [each.pattern for each in summary.findings + summary.minor if "dataloader" in each.pattern] == [
        slug
    ]
