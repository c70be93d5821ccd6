import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchtidy
from tests.support.loops import assert_batched, assert_declined, at_any_cost, randn, rewritten
from tests.support.printed import assert_printed_code_agrees
from tests.support.quick_trace import traced

HEADS = 5


def layers(parameters):
    return list(zip(parameters[::2], parameters[1::2], strict=True))


def parameters(width=4):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape)) for shape in [(width, width), (width,)] * HEADS]


def on_one_input(x, *p):
    return torch.cat([F.linear(x, *layer) for layer in layers(p)], -1)


def on_each_row(x, *p):
    return torch.stack([F.linear(row, *layer) for row, layer in zip(x, layers(p), strict=True)])


def on_unrelated_inputs(x, *p):
    sources = [x.sin(), x.exp(), x * 2, x.relu() + 1, x]
    return sum(F.linear(source, *layer) for source, layer in zip(sources, layers(p), strict=True))


def by_matmul(x, *p):
    return torch.stack([(x @ weight + bias).tanh() for weight, bias in layers(p)], 1)


def by_einsum(x, *p):
    return torch.cat([torch.einsum("abi,oi->abo", x, weight) for weight, _ in layers(p)], 1)


def two_layers_deep(x, *p):
    return sum(F.linear(F.linear(x, weight).relu(), weight, bias) for weight, bias in layers(p))


def listed(x, *p):
    trunk = x.tanh()
    return [F.linear(trunk, *layer).relu() for layer in layers(p)]


@pytest.mark.parametrize(
    "heads", [on_one_input, on_each_row, on_unrelated_inputs, by_matmul, by_einsum, two_layers_deep, listed]
)
def test_siblings_become_one_product(heads):
    inputs = randn(HEADS, 3, 4), *parameters()
    assert_batched(heads, *inputs, by="batch-linears")
    assert_printed_code_agrees(heads, *inputs)


@pytest.mark.parametrize("heads", [on_one_input, listed])
@pytest.mark.parametrize("trained", [True, False])
def test_siblings_of_many_widths_become_one_product(heads, trained):
    shapes = [shape for width in (2, 3, 1, 2, 6) for shape in ((width, 4), (width,))]
    assert_batched(
        heads, randn(2, 3, 4), *(randn(*shape, grad=trained) for shape in shapes), by="batch-linears"
    )


def test_layers_that_feed_one_another_are_left_alone():
    def stack(x, *p):
        for layer in layers(p):
            x = F.linear(x, *layer)
        return x

    result = rewritten(stack, randn(3, 4), *parameters())
    assert not result.applied + result.declined


def test_large_siblings_are_left_alone():
    inputs = [torch.empty(64, 512), *parameters(512)]
    result = torchtidy.rewrite(traced(on_one_input, inputs), inputs)
    assert not result.modified
    assert [entry.not_faster for entry in result.declined] == [True]


def test_heads_with_two_loose_results_are_declined():
    def both(x, *p):
        trunk = x.tanh()
        hidden = [F.linear(trunk, *layer) for layer in layers(p)]
        return hidden[0] + hidden[1].exp(), [each.tanh() for each in hidden]

    assert_declined(both, randn(3, 4), *parameters(), because="in place of None")


class Tasks(nn.Module):
    def __init__(self, widths):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(4, width) for width in widths)

    def forward(self, x):
        trunk = x.tanh()
        return [head(trunk) for head in self.heads]


@pytest.mark.parametrize("widths", [[2] * HEADS, [2, 3, 1, 2, 6]])
def test_an_unused_head_keeps_no_gradient_and_adam_leaves_it_alone(widths):
    plain, fast, x = Tasks(widths), torchtidy.optimize(Tasks(widths)), randn(3, 4)
    for model in (plain, fast):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for task in (0, 3, 0):
            optimizer.zero_grad()
            with at_any_cost():
                model(x)[task].square().sum().backward()
            assert [head.bias.grad is not None for head in model.heads] == [n == task for n in range(HEADS)]
            optimizer.step()
    assert [entry.name for entry in fast.rewrites.applied] == ["batch-linears"]
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
