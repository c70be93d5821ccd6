"""needless-materialization, growing-cat, repeated-computation and rebuilt-constant."""

import itertools
import math
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtidy
from tests.support import spellings
from tests.support.live import findings, matches
from tests.support.spellings import found_in_each


def matrices(*rows, requires_grad=True):
    return [torch.randn(count, 8, requires_grad=requires_grad) for count in rows]


def assert_found_only_in(slug, slow, fine, make_inputs):
    found = found_in_each(slug, [*slow, *fine], make_inputs)
    assert [n for n, each in enumerate(found) if bool(each) != (n < len(slow))] == []
    return found


def test_materializations():
    found = assert_found_only_in(
        "needless-materialization",
        spellings.MATERIALIZATIONS,
        spellings.NEEDED_TENSORS,
        lambda: [*matrices(6, 5), torch.tensor([4, 0, 2, 2, 1, 4])],
    )
    assert found[0][0].fix.splitlines() == [
        "x.expand(-1, 5, -1)  # for x.repeat(...)",
        "x.expand(6, -1, -1)  # for x.repeat(...)",
    ]


def dense_block(x):
    for _ in range(4):
        x = torch.cat([x, x.tanh()[:, :2]], 1)
    return x


def written_out(x):
    x = torch.cat([x, x[:1] * 2])
    x = torch.cat([x * 1, x[:1]])
    return torch.cat([x, torch.ones(1, 8)])


def averaged_history(x):
    states = [x]
    for _ in range(4):
        states.append(torch.stack(states, 1).mean(1).cos())
    return states[-1]


def test_growths():
    fine = [spellings.with_a_key_cache, averaged_history, dense_block, written_out]
    found = assert_found_only_in("growing-cat", spellings.GROWTHS, fine, lambda: matrices(3))
    assert all(len(each) == 1 for each in found[: len(spellings.GROWTHS)])
    assert "insert(0" in found[spellings.GROWTHS.index(spellings.prepended)][0].fix


def test_what_is_read_as_it_grows_gets_a_buffer_where_no_gradient_flows():
    slow = [spellings.with_a_key_cache, averaged_history]
    found = assert_found_only_in("growing-cat", slow, [dense_block], lambda: matrices(3, requires_grad=False))
    assert "piece.new_empty((7, 8))" in found[0][0].fix


def test_a_history_that_grows_with_each_step():
    x, kept = torch.randn(4, 8), {"history": torch.empty(0, 8), "window": torch.zeros(8, 8)}

    def step():
        kept["history"] = torch.cat([kept["history"], x.cos()])
        kept["window"] = torch.cat([kept["window"][4:], x.sin()])

    ((_, match),) = matches(step, "growing-cat")
    assert match.site.statement.line == step.__code__.co_firstlineno + 1


def around_backward(x, w):
    (x @ w).sum().backward()
    return x @ w


def test_repeats():
    fine = [
        *spellings.NOT_REPEATS,
        around_backward,
        lambda x, w: (x - (u := x.mean(1, True))) / ((x - u).pow(2).mean(1, True) + 1e-5).sqrt(),
        lambda x, w: checkpoint(torch.mm, x, w, use_reentrant=False),
    ]
    assert_found_only_in("repeated-computation", spellings.REPEATS, fine, lambda: matrices(4, 8))


def test_a_module_called_twice_is_blamed_at_the_second_call():
    encoder, (x,) = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), matrices(4)

    def step():
        loss = encoder(x).sum()
        (loss + encoder(x).amax()).backward()

    ((_, match),) = matches(step, "repeated-computation")
    assert match.site.statement.line == step.__code__.co_firstlineno + 2


def test_a_forward_pass_after_the_update_is_no_repeat():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def step():
        with torch.no_grad():
            before = layer(x)
            layer.weight.data.mul_(0.99)
            (layer(x) - before).norm()

    assert not matches(step, "repeated-computation")


class Changing(nn.Module):
    """Each of its tables looks constant within one step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.ones(8))
        self.register_buffer("replaced", torch.ones(8))
        self.rates = nn.Parameter(torch.ones(8))
        self.lengths = itertools.count(9)
        self.calls, self.temperature = 0, 1.0

    def forward(self, x):
        x = x + self.written.exp() + self.replaced.exp() + self.rates.exp()
        self.written.mul_(0.9)
        self.replaced = x.detach().mean(0).tanh()
        x = x + torch.arange(next(self.lengths)).cumsum(0)[:8] + torch.full((8,), self.calls).exp()
        x = x + (torch.arange(8) / self.temperature).cos()
        shift = self.calls % 5
        x = x + (torch.arange(8) + shift).sin()
        self.calls += 1
        self.temperature = max(0.1, self.temperature * 0.99)
        return x + torch.rand(4, 8).tril()


def shifted(x, by):
    return x + (torch.arange(8) + by).sin()


def with_a_counter():
    calls = 0

    def fn(x):
        nonlocal calls
        calls += 1
        return shifted(x, calls)

    return fn


def padded(x):
    batch = torch.zeros(4, 8)
    for row, token in enumerate(torch.rand(4).tolist()):
        batch[row, 0] = token
    return x * batch.exp()


def test_a_table_of_the_step_number_is_no_constant():
    x = torch.randn(4, 8)
    with torchtidy.profile(select=["rebuilt-constant"]) as prof:
        for step in range(12):
            shifted(x, step / 10)
            shifted(x, 0.5)
            prof.step()
    report = prof.report(benchmark=False)
    assert [finding.count for finding in report.findings + report.minor] == [1]


def test_constants():
    fine = [Changing(), with_a_counter(), padded, lambda x: shifted(x, random.random())]
    fine += [lambda x: x + torch.zeros(4, 8), lambda x: x * torch.tensor(x.tolist()).exp()]
    assert_found_only_in("rebuilt-constant", spellings.CONSTANTS, fine, lambda: matrices(4))


def with_slopes(x):
    slopes = [2 ** -(head + 1) for head in range(x.shape[0])]
    return x + torch.tensor(slopes)[:, None] * torch.arange(8)


def test_a_formula_in_a_list_is_a_constant_and_data_in_one_is_not():
    rewards, lengths = [0.5] * 8, [3, 1, 4, 1]

    def with_padding(x):
        mask = torch.zeros(4, 8)
        for row in range(4):
            length = lengths[row]
            mask[row, :length] = 1
        return x * mask.exp()

    def filled_by_numpy(x):
        mask = torch.zeros(8)
        mask.numpy()[random.randrange(8)] = 1
        return x * mask.exp()

    slow = [with_slopes, lambda x: x * torch.Tensor([math.exp(-i * i / 2) for i in range(8)]).sqrt()]
    fine = [
        lambda x: x * torch.tensor(rewards).exp(),
        lambda x: x * torch.tensor([2 * reward for reward in rewards]).exp(),
        lambda x: x * torch.tensor([rewards[i] for i in range(8)]).exp(),
        lambda x: x * torch.tensor([random.random() for _ in range(8)]).exp(),
        with_padding,
        filled_by_numpy,
    ]
    found = assert_found_only_in("rebuilt-constant", slow, fine, lambda: matrices(4))
    assert found[0][0].evidence == "likely"


def test_a_constant_that_a_loop_fills_is_one_finding():
    (x,) = matrices(16)

    def step():
        band = torch.zeros(16, 16)
        for i in range(16):
            band[i, max(0, i - 4) : i + 1] = 1
        return band @ x

    assert [slug for slug, _ in matches(step)] == ["rebuilt-constant"]


def test_an_input_that_numpy_updates_is_not_unchanged():
    policy, state = nn.Linear(8, 8).requires_grad_(False), np.zeros((4, 8), np.float32)
    observation = torch.from_numpy(state)

    def step():
        for _ in range(3):
            state[:] = policy(observation).tanh().numpy()

    assert not matches(step, "repeated-computation")


def test_replay_measures_each_and_says_what_optimize_saves():
    x, w = matrices(256, 8)
    square = torch.randn(256, 256)

    def step():
        grown = x[:0]
        for _ in range(20):
            grown = torch.cat([grown, (x @ w) * torch.rand(())])
        table = (torch.arange(256.0)[:, None] * torch.arange(64.0)).sin()
        (grown.sum() + (x.detach()[:, 0].diag() @ square).sum() + (x * table[:, :8]).sum()).backward()

    slugs = ["growing-cat", "needless-materialization", "rebuilt-constant", "repeated-computation"]
    found = findings(step, benchmark=True, select=slugs, threshold=0)
    assert sorted(finding.pattern for finding in found) == slugs
    assert [(finding.estimate, finding.pass_note) for finding in found] == [("measured", None)] * 4
