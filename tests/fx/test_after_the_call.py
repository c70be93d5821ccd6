"""What a caller may do with the inputs and results of an eager call, it may do with a rewritten one's."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import torchtidy
from tests.support.equivalence import assert_same
from tests.support.loops import at_any_cost, randn
from tests.support.quick_trace import traced

N = 6


def inputs():
    return randn(N, 4), randn(N, 4).detach().cos().requires_grad_(), torch.arange(N) % 4


def both(fn):
    with at_any_cost():
        result = torchtidy.rewrite(traced(fn, inputs()), inputs())
    return result, (result.graph_module, fn)


APART = {
    "rows": lambda x, w, y: [(w @ row).tanh() for row in x],
    "chunks": lambda x, w, y: [piece.tanh() * 2 for piece in x.chunk(N)],
    "heads": lambda x, w, y: [F.linear(x, w[i : i + 1]) for i in range(N)],
}


@pytest.mark.parametrize("name", APART)
def test_each_result_can_have_its_own_backward(name):
    result, functions = both(APART[name])
    assert any("its own backward" in entry.detail for entry in result.declined)
    gradients = []
    for function in functions:
        x, w, y = inputs()
        for output in function(x, w, y):
            output.sum().backward()
        gradients.append((x.grad, w.grad))
    torch.testing.assert_close(*gradients)


def test_probes_of_many_widths_on_frozen_features_train_one_by_one():
    def probes(features, *weights):
        return [F.linear(features, weight) for weight in weights]

    given = [randn(3, 4, grad=False), *(randn(width, 4) for width in range(1, N))]
    with at_any_cost():
        result = torchtidy.rewrite(traced(probes, given), given)
    assert any("its own backward" in entry.detail for entry in result.declined)
    for output in result.graph_module(*given):
        output.sum().backward()
    torch.testing.assert_close(given[1].grad[0], given[0].sum(0))


NEWLY_SAVED = {
    "gather": lambda x, w, y: (F.one_hot(y, 4) * x).sum(-1),
    "index_add": lambda x, w, y: F.one_hot(y, 4).float().T @ x,
    "index": lambda x, w, y: torch.stack([x[i, y[i]] * 2 for i in range(N)]),
}


@pytest.mark.parametrize("name", NEWLY_SAVED)
def test_inputs_that_backward_did_not_need_can_change_before_it(name):
    result, functions = both(NEWLY_SAVED[name])
    assert result.modified
    gradients = []
    for function in functions:
        x, w, y = inputs()
        loss = function(x, w, y).square().sum()
        x.detach().zero_(), y.zero_()
        gradients.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*gradients)


def attention(x):
    return (x @ x.sin().mT).softmax(-1) @ x.cos()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch scripts its forward derivatives
def test_a_later_call_can_take_dual_tensors():
    x = randn(1, 1, N, 4, grad=False)
    fast, result = torchtidy.optimize(attention), torchtidy.rewrite(traced(attention, [x]), [x])
    fast(x)
    assert fast.rewrites.applied and result.modified
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        wanted = forward_ad.unpack_dual(attention(dual)).tangent
        for function in (fast, result.graph_module):
            torch.testing.assert_close(forward_ad.unpack_dual(function(dual)).tangent, wanted)


def test_heads_that_were_frozen_can_be_trained_later():
    class Heads(torch.nn.ModuleList):
        def forward(self, x):
            return [head(x) for head in self]

    heads, x = Heads(torch.nn.Linear(4, 2) for _ in range(N)).requires_grad_(False), randn(3, 4, grad=False)
    with at_any_cost():
        result = torchtidy.rewrite(torch.fx.symbolic_trace(heads), [x])
    assert result.modified
    heads.requires_grad_()
    result.graph_module(x)[0].sum().backward()
    assert [head.bias.grad is not None for head in heads] == [True] + [False] * (N - 1)


@pytest.mark.parametrize("reinterpret", [torch.view_as_complex, lambda pairs: pairs.view(torch.int64)])
def test_a_join_that_is_reinterpreted_stays_aligned(reinterpret):
    def joined(x):
        return reinterpret(torch.cat([x[:, 1:2], x[:, 2:3]], 1)) + 1

    assert_same(joined, randn(N, 4, grad=False), applied="split-cat")


def test_padding_is_understood():
    def padded(x):
        return torch.stack([F.pad(row, (1, 2)).sin() for row in x])

    with at_any_cost():
        result = assert_same(padded, randn(N, 4))
    assert any("run as one" in entry.detail for entry in result.applied)


def test_a_derivative_by_a_piece_goes_through_the_join():
    def residual(points, weight):
        x, t = points[:, :2], points[:, 2:]
        field = (torch.cat([x, t], 1) @ weight.T).tanh()
        return torch.autograd.grad(field.sum(), x, create_graph=True)

    x, w, _ = inputs()
    torch.testing.assert_close(torchtidy.optimize(residual)(x, w), residual(x, w))


def test_a_hook_that_a_piece_gets_after_the_join_runs():
    def hooked(x):
        a, b = x.chunk(2)
        result = torch.cat([a, b]).sin()
        a.register_hook(lambda gradient: gradient * 3)
        return result

    x = randn(N, 4)
    gradients = (torch.autograd.grad(each(x).sum(), x) for each in (torchtidy.optimize(hooked), hooked))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("joins_it_twice", [False, True])
def test_a_returned_piece_never_gets_only_a_part_of_its_gradient(joins_it_twice):
    def pieces(x, w, y):
        a, b = x.chunk(2)
        return a, torch.cat([a, b, a]).sin().sum() if joins_it_twice else torch.cat(
            [a, b]
        ).sin().sum() + a.sum()

    results = [function(*inputs()) for function in both(pieces)[1]]
    torch.testing.assert_close(*(torch.autograd.grad(loss, piece) for piece, loss in results))
