"""A label is exact or close only where pasting the advice keeps the results."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from tests.support.advice import causes_of
from torchtidy.capture.probes.dataset_code import keeps_state, may_draw_random, takes_plain_rows

CHANGES = "changes-training"


def label(slug, step):
    (cause,) = causes_of(step, slug)
    compile(cause.lead.fix, "<the advice>", "exec")
    return cause.lead.safety or cause.pattern.safety


def encoder_features(padded):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [2]])
    return lambda: encoder(x, src_key_padding_mask=padding if padded else None).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("padded", "expected"), [(True, CHANGES), (False, "close")])
def test_an_encoder_without_autograd_takes_its_fast_path(padded, expected):
    features, head = encoder_features(padded), nn.Linear(16, 2)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    assert label("unused-gradients", lambda: features().argmax().item()) == expected
    assert (
        label("unused-gradients", lambda: (head(features()).sum().backward(), optimizer.step())) == expected
    )
    assert torch.allclose(features(), torch.no_grad()(features)(), atol=1e-5) != padded


def grown(piece_of):
    result = torch.empty(0, 4)
    for number in range(5):
        result = torch.cat([result, piece_of(number)])
    return result


def filled(array, number):
    array[:] = number
    return torch.from_numpy(array)


def test_pieces_in_reused_memory():
    buffer, array = torch.zeros(2, 4), np.zeros((2, 4), np.float32)
    assert label("growing-cat", lambda: grown(buffer.add)) == "exact"
    assert label("growing-cat", lambda: grown(buffer.fill_)) == CHANGES
    assert label("growing-cat", lambda: grown(lambda number: filled(array, number))) == CHANGES
    # The finding of a line is as safe as the least safe of its matches.
    assert (
        label("growing-cat", lambda: [grown(each) for each in (buffer.repeat(999, 1).add, buffer.fill_)])
        == CHANGES
    )


@pytest.mark.parametrize(("piece", "expected"), [(torch.cos, "exact"), (torch.Tensor.cos_, CHANGES)])
def test_a_history_of_one_buffer(piece, expected):
    x, kept = torch.ones(2, 4), [torch.ones(4, 4)]
    assert label("growing-cat", lambda: kept.append(torch.cat([kept.pop(), piece(x)]))) == expected


class Rows(Dataset):
    def __init__(self):
        self.x, self.y = torch.rand(2000, 4), np.arange(2000)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], torch.tensor(self.y[i]).float()


class NextValue(Rows):
    def __getitem__(self, i):
        return self.x[i], self.y[i + 1]


class AllButTheLast(Rows):
    def __len__(self):
        return len(self.x) - 1


@pytest.mark.parametrize(
    ("dataset", "use", "expected"),
    [
        (Rows(), torch.neg, "exact"),
        (NextValue(), torch.neg, CHANGES),
        (AllButTheLast(), torch.neg, CHANGES),
        (TensorDataset(torch.rand(2000, 4)), torch.neg_, CHANGES),
        (TensorDataset(torch.rand(2000, 4)), torch.Tensor.numpy, CHANGES),
    ],
)
def test_rows_in_memory(dataset, use, expected):
    batches = iter(DataLoader(dataset, 64))
    assert label("per-row-dataloader", lambda: use(next(batches)[0])) == expected


def test_a_loader_keeps_its_own_generator():
    def epoch(fix):
        dataset, generator = TensorDataset(torch.arange(500)), torch.Generator().manual_seed(0)
        loader = DataLoader(dataset, 64, shuffle=True, generator=generator)
        names = {"dataset": dataset, "loader": loader, "DataLoader": DataLoader}
        exec(fix, names)
        return torch.cat([batch for (batch,) in names["loader"]])

    batches = iter(DataLoader(TensorDataset(torch.arange(2000)), 64, shuffle=True))
    (cause,) = causes_of(batches.__next__, "per-row-dataloader")
    assert torch.equal(epoch(cause.lead.fix), epoch(""))


def test_what_a_datasets_code_shows():
    class Curriculum(Rows):
        def set_epoch(self, epoch):
            self.epoch = epoch

    augmented = Rows()
    augmented.transforms = [abs, lambda row: row * random.random()]
    assert [keeps_state(each) for each in (Rows(), Curriculum())] == [False, True]
    assert [may_draw_random(each) for each in (Rows(), augmented)] == [False, True]
    assert [takes_plain_rows(each) for each in (Rows(), [1, 2], NextValue())] == [True, True, False]


def masked(keep, multiply):
    mask = torch.ones(8, 8).tril().cumsum(0).sqrt()
    return multiply(mask, keep)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.rand(8))

    def forward(self):
        return self.rates.exp() * torch.rand(8)


def test_a_constant_that_is_written_or_may_change():
    keep, schedule = torch.rand(8), iter([0.5] * 99)
    assert label("rebuilt-constant", Table()) == CHANGES
    assert label("rebuilt-constant", lambda: masked(keep, torch.mul)) == "exact"
    assert label("rebuilt-constant", lambda: masked(keep, torch.Tensor.mul_)) == CHANGES
    assert label("rebuilt-constant", lambda: keep + torch.full((8,), next(schedule)).cumsum(0)) == CHANGES


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, "close"), (torch.bfloat16, CHANGES)])
def test_gradients_that_are_added_in_another_order(dtype, expected):
    x, w = (torch.randn(8, 8, dtype=dtype, requires_grad=True) for _ in range(2))
    assert label("repeated-computation", lambda: ((x @ w).sum() + (x @ w).amax()).backward()) == expected
    assert label("needless-materialization", lambda: (x[:1].repeat(8, 1) * w).sum().backward()) == expected


def test_a_copy_whose_source_changes():
    x, y = torch.rand(1, 8), torch.rand(8, 8)

    def step():
        before = x.repeat(8, 1)
        x.add_(1)
        return before * y

    assert label("needless-materialization", step) == CHANGES


def averaged(averages, params, decay, share):
    for average, param in zip(averages, params, strict=True):
        average.mul_(decay).add_(param.detach(), alpha=share)


@pytest.mark.parametrize(("share", "expected"), [(0.25, "close"), (1.0, CHANGES)])
def test_a_momentum_sum_is_no_average(share, expected):
    params = [nn.Parameter(torch.rand(4)) for _ in range(10)]
    averages = [torch.zeros(4) for _ in params]
    assert label("per-parameter-loop", lambda: averaged(averages, params, 0.75, share)) == expected


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, "close"), (torch.bfloat16, CHANGES)])
def test_a_fused_optimizer(dtype, expected):
    params = [nn.Parameter(torch.rand(4, dtype=dtype)) for _ in range(6)]
    for param in params:
        param.grad = torch.ones_like(param)
    assert label("single-tensor-optimizer", torch.optim.Adam(params).step) == expected
