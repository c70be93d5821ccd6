"""Advice is pasted into the function that it was given for, and run at other sizes than the recorded ones."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.live import profiled
from tests.support.printed import pasted
from torchtidy.rules.discovery import patterns

PROGRAMS = {}


class Model(nn.Module):
    """Its settings differ between the recorded instance and the one that the advice is run on."""

    def __init__(self, width, heads, eps):
        super().__init__()
        self.eps, self.group, self.decay, self.scale = eps, width // 4, 1 - eps, 30 * eps
        self.gain, self.shift = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(width))
        self.linear = nn.Linear(width, width)
        self.heads = nn.ModuleList(nn.Linear(width, 3) for _ in range(heads))
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(width, 5), nn.Tanh()) for _ in range(heads))

    def forward(self, function, *inputs):
        return function(self, *inputs)


def advised_by(slug):
    def register(function):
        PROGRAMS[function.__name__] = slug, function
        return function

    return register


loop, chunks, linears = map(advised_by, ("for-loop-indexing", "per-chunk-ops", "sibling-linears"))
native, round_trip = map(advised_by, ("hand-written-kernel", "split-cat"))


@loop
def summed(self, x, other, labels):
    total = 0
    for i in range(len(x)):
        total = total + F.cosine_similarity(x[i], other[labels[i]], dim=0)  # slow
    return total


@loop
def zipped(self, x, other, labels):
    loss = sum(
        F.cross_entropy(self.linear(row).tanh()[None], label[None])  # slow
        for row, label in zip(x, labels, strict=True)
    )
    return loss


@loop
def discounted(self, x, other, labels):
    returns = torch.stack([x[t].exp() * self.decay**t for t in range(len(x))], 1)  # slow
    return returns


@loop
def filled(self, x, other, labels):
    out = x.new_zeros(len(x), len(x))
    for i in range(len(x)):
        for j in range(len(x)):
            out[i, j] = (x[i] - other[j]).abs().sum()  # slow
    return out


@loop
def counted(self, x, other, labels):
    sums = torch.zeros_like(x)
    for row, label in zip(x, labels, strict=True):
        sums[label] += row.sin()  # slow
    return sums


@loop
def invariant_inside(self, x, other, labels):
    rows = []
    for row in x:
        centre = other.mean(0)
        rows.append((row - centre).square())  # slow
    spread = torch.stack(rows)  # slow
    return spread


@loop
def under_vmap(self, x, other, labels):
    shifted = torch.stack([torch.diff(row).cos() for row in x])  # slow
    return shifted


@chunks
def grouped(self, x, other, labels):
    x = torch.cat([part.softmax(-1) * part for part in x.split(self.group, 1)], 1)  # slow
    return x


@chunks
def quartered(self, x, other, labels):
    pairs = zip(torch.chunk(x, 4, 1), torch.chunk(other, 4, 1), strict=True)  # slow
    products = torch.stack([(a * b).sum(1) for a, b in pairs])  # slow
    return products


@linears
def heads(self, x, other, labels):
    scores = torch.stack([head(x).relu() for head in self.heads], 1)  # slow
    return scores


@linears
def towers(self, x, other, labels):
    outputs = []
    for i in range(len(self.towers)):
        outputs.append(self.towers[i](x))  # slow
    features = torch.cat(outputs, 1)  # slow
    return features


@native
def normalized(self, x, other, labels):
    centred = x - x.mean(-1, keepdim=True)  # slow
    variance = centred.pow(2).mean(-1, keepdim=True)
    x = self.gain * centred / torch.sqrt(variance + self.eps) + self.shift  # slow
    return x


@native
def activated(self, x, other, labels):
    hidden = self.linear(x)
    hidden = hidden * 0.5 * (1.0 + torch.erf(hidden / math.sqrt(2.0)))  # slow
    return hidden


@native
def attended(self, x, other, labels):
    query, key = x[None, None], other[None, None]
    padding = (labels > 2)[:, None] | (labels == 1)  # hides some rows whole
    scores = query @ key.mT * self.scale  # slow
    mixed = scores.masked_fill(padding, -1e9).softmax(-1) @ key  # slow
    return mixed


@round_trip
def regrouped(self, x, other, labels):
    fields = x.split(self.group, dim=1)  # slow
    grid = torch.stack(fields, dim=1)  # slow
    return grid


@round_trip
def swapped(self, x, other, labels):
    x, other = torch.cat([other, x]).chunk(2)  # slow
    return x * other.cos()


def arguments(rows, width, heads, eps):
    torch.manual_seed(rows)
    x, other = (torch.randn(rows, width, requires_grad=True) for _ in range(2))
    return Model(width, heads, eps), x, other, torch.arange(rows) * 3 % 5


def match_in(slug, function):
    model, *inputs = arguments(rows=9, width=16, heads=7, eps=1e-2)
    run = profiled(lambda: model(function, *inputs).sum().backward(), steps=1).run()
    (match,) = patterns()[slug]().check(run)
    return match


def values_and_gradients(function):
    model, *inputs = arguments(rows=6, width=24, heads=5, eps=1e-3)
    result = function(model, *inputs)
    leaves = [*inputs[:2], *model.parameters()]
    return result, torch.autograd.grad(result.cos().sum(), leaves, allow_unused=True)


@pytest.fixture(autouse=True)
def faults_are_raised(monkeypatch):
    monkeypatch.setenv("TORCHTIDY_DEBUG", "1")


@pytest.mark.parametrize("name", PROGRAMS)
def test_pasted_advice_gives_the_same_values_and_gradients_at_other_sizes(name):
    slug, function = PROGRAMS[name]
    match = match_in(slug, function)
    assert match.safety != "changes-training" and not match.draft.code.missing, match.fix
    torch.testing.assert_close(
        values_and_gradients(pasted(function, match.fix)),
        values_and_gradients(function),
        rtol=1e-4,
        atol=1e-4,
        msg=lambda problem: f"{problem}\n{match.fix}",
    )


def test_a_size_that_the_source_does_not_give_is_listed_as_fixed():
    def some_fields(self, x, other, labels):
        return torch.cat([x[:, 0:3], x[:, 3:7], x[:, 7:11]], 1).cos()

    code = match_in("split-cat", some_fields).draft.code
    assert (code.statements, code.fixed) == (["result = x[:, :11].contiguous()"], [11])


def test_a_tensor_that_the_function_has_no_name_for_is_listed_as_missing():
    def halves(tensor):
        return tensor.chunk(2, 1)

    code = match_in("split-cat", lambda self, x, *_: torch.cat(halves(x.sin()), 1).cos()).draft.code
    assert list(code.missing.values()) == ["a tensor, 9×16"]


def test_a_view_of_a_buffer_that_each_step_refills_is_copied():
    buffer = torch.zeros(9, 16)

    def buffered(self, x, other, labels):
        buffer.copy_(x.detach())
        kept = torch.cat(buffer.chunk(2, 1), 1)
        return kept * other

    assert match_in("split-cat", buffered).fix == "kept = buffer.clone()"


def mild_fill(self, x, other, labels):
    return (x @ other.T).masked_fill(torch.ones(9, 9).triu(1).bool(), -1e4).softmax(-1) @ x


def added_mask(self, x, other, labels):
    return (x @ other.T + labels * -1e9).softmax(-1) @ x


def guarded_log(self, x, other, labels):
    return x.softmax(-1).log().clamp(min=-1000)


def medians(self, x, other, labels):
    return torch.stack([x[i].relu().median() for i in range(9)])


def last_write_wins(self, x, other, labels):
    out = torch.zeros(9, 16)
    for i in range(9):
        out[labels[i]] = x[i].exp()
    return out


def one_head_unused(self, x, other, labels):
    scores = [head(x) for head in self.heads]
    return scores[0] + scores[1].exp()


def one_part_unused(self, x, other, labels):
    first, second = torch.cat([x, other]).chunk(2)
    second.argmax()
    return first.cos()


def in_half_precision(self, x, other, labels):
    rows = x.bfloat16()
    return sum(rows[i].abs() for i in range(9))


@pytest.mark.parametrize(
    ("slug", "function", "reason"),
    [
        ("hand-written-kernel", mild_fill, "outweigh"),
        ("hand-written-kernel", added_mask, "whole row"),
        ("hand-written-kernel", guarded_log, "`clamp`"),
        ("for-loop-indexing", medians, "ties"),
        ("for-loop-indexing", last_write_wins, "last write"),
        ("for-loop-indexing", in_half_precision, "half precision"),
        ("sibling-linears", one_head_unused, "in place of None"),
        ("split-cat", one_part_unused, "None for its gradient"),
    ],
)
def test_what_the_pass_would_decline_or_guard_gets_the_weakest_label(slug, function, reason):
    match = match_in(slug, function)
    assert match.safety == "changes-training"
    assert reason in match.fix
    assert (match.draft is None) == match.fix.startswith("# A sketch")
