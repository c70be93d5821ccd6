"""An optimized program must follow whatever changes after its first call, and fail as eager does."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtidy
from tests.support.optimized import Net, agree, names, slow, twins
from torchtidy.measure.equivalence import difference, observe

X = torch.linspace(-2, 2, 20).view(5, 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


CHANGES = {
    "eval": lambda net: net.eval(),
    "a number": lambda net: setattr(net, "scale", 3.5),
    "a flag": lambda net: setattr(net, "shifted", True),
    "a rate": lambda net: setattr(net.drop, "p", 0.75),
    "a layer": lambda net: setattr(net, "norm", nn.Tanh()),
    "a parameter": lambda net: setattr(net.first, "bias", nn.Parameter(torch.ones(6))),
    "weights": lambda net: net.first.weight.data.fill_(0.5),
    "frozen": lambda net: net.requires_grad_(False),
    "a hook": lambda net: net.first.register_forward_hook(lambda module, args, out: out * 3),
    "a pre-hook": lambda net: net.norm.register_forward_pre_hook(lambda module, args: args[0].square()),
    "a hook on top": lambda net: net.register_forward_hook(lambda module, args, out: -out),
    "a layer's forward": lambda net: setattr(net.norm, "forward", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_counts(change):
    fast, eager = twins(Net())
    agree(fast, eager, X)
    CHANGES[change](fast), CHANGES[change](eager)
    assert agree(fast, eager, X).requires_grad == eager(X).requires_grad
    assert names(fast) == {"fuse-native"}


def test_a_forward_that_is_replaced_on_the_original_counts():
    model = Net()
    fast = torchtidy.optimize(model)
    fast(X)
    model.forward = torch.neg
    assert torch.equal(fast(X), -X)


def test_hooks_see_real_tensors_until_they_are_removed():
    fast, eager = twins(Net().eval())
    fast(X)
    seen, gradients = [], []
    handles = [
        fast.first.register_forward_hook(lambda module, args, out: seen.append(out)),
        fast.norm.register_full_backward_hook(lambda module, into, out: gradients.append(out[0])),
    ]
    for _ in range(2):
        fast(X).sum().backward()
    for handle in handles:
        handle.remove()
    fast(X).sum().backward()
    torch.testing.assert_close(seen, [eager.first(X)] * 2)
    torch.testing.assert_close(gradients, [torch.full((5, 6), 2.0)] * 2)


def test_a_global_hook_counts():
    fast, eager = twins(Net().eval())
    fast(X)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        agree(fast, eager, X)


def test_changing_batch_sizes_soon_stop_compiling():
    fast, eager = twins(Net())
    for size in (5, 3, 7, 2, 9, 5):
        agree(fast, eager, torch.randn(size, 4))
    assert fast.rewrites.graphs == len(fast.rewrites.applied) == 3


def test_each_optimized_function_starts_with_static_sizes():
    def function(x):
        return x + torch.arange(x.size(0)).sin()

    for size in (3, 4, 5):
        fast = torchtidy.optimize(function)
        agree(fast, function, torch.ones(size))
        assert names(fast) == {"reuse-results"}


def test_a_constant_follows_the_numbers_that_it_is_built_from():
    def function(x, rate):
        return x + (torch.arange(4) * rate).sin()

    fast = torchtidy.optimize(function)
    for rate in (0.5, 0.25, 2, 3, 0.5, 0.125):
        agree(fast, function, X, rate)
    assert names(fast) == {"reuse-results"}


def test_a_counter_on_the_module_does_not_compile_every_step():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return slow(x) * self.calls

    fast, eager = twins(Counting())
    for _ in range(6):
        agree(fast, eager, X)
    assert fast.calls == 6 and fast.rewrites.graphs <= 3


def test_one_function_serves_every_mode():
    weight = torch.randn(4, 4, requires_grad=True)

    def function(x):
        return slow(x @ weight) + torch.arange(4.0).sin() @ torch.eye(4).cos()

    fast = torchtidy.optimize(function, disable="fuse-native")
    for mode in (
        torch.inference_mode,
        nullcontext,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        nullcontext,
    ):
        with mode():
            got, wanted = agree(fast, function, X), function(X)
        assert (got.requires_grad, got.is_inference()) == (wanted.requires_grad, wanted.is_inference())
    assert names(fast) == {"reuse-results"}


def test_inputs_that_come_to_share_memory():
    def function(a, b):
        first = a.exp()
        b.add_(1)
        return first + a.exp()

    fast = torchtidy.optimize(function)
    torch.testing.assert_close(fast(torch.zeros(4), torch.zeros(4)), torch.full((4,), 2.0))
    assert names(fast) == {"reuse-results"}
    ours, theirs = torch.zeros(4), torch.zeros(4)
    torch.testing.assert_close(fast(ours, ours[:]), function(theirs, theirs[:]))


def test_a_caller_cannot_spoil_a_constant():
    fast = torchtidy.optimize(lambda x: (x + 1, torch.arange(4.0).sin()))
    fast(X)[1].zero_()
    assert torch.equal(fast(X)[1], torch.arange(4.0).sin()) and names(fast) == {"reuse-results"}


def test_results_that_overlap_go_on_sharing_memory():
    def function(x):
        table = torch.arange(8.0).sin()
        return x + 1, table[:5], table[4:]

    _, first, second = torchtidy.optimize(function)(X)
    first.zero_()
    assert second[0] == 0


def test_a_region_without_autocast_inside_one_with_it():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            precise = (x @ x.T).exp() + (x @ x.T).exp()
        return precise, (x @ x.T).exp() + (x @ x.T).exp()

    fast = torchtidy.optimize(function, exact=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(X), function(X), rtol=0, atol=0)
    assert names(fast) == {"reuse-results"}


def test_a_caller_may_change_a_result_before_backward():
    def function(x):
        return torch.log(torch.softmax(x, -1))

    fast = torchtidy.optimize(function)
    seen = [observe(lambda x, f=f: f(x).mul_(2), [X.clone().requires_grad_()]) for f in (function, fast)]
    assert difference(*seen) is None and names(fast) == {"fuse-native"}


def test_every_random_stream_is_kept():
    def function(x):
        return slow(x) * random.random() + np.random.rand() + torch.rand(4) + torch.rand(4)

    fast, seen = torchtidy.optimize(function), []
    for each in (fast, function):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        seen.append([each(X), each(X), random.random(), np.random.rand(), torch.rand(1)])
    torch.testing.assert_close(*seen)
    assert names(fast) == {"fuse-native"}


def test_numpy_on_plain_numbers_does_not_break_the_graph():
    def function(x):
        return 0.5 * x * (1 + torch.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / np.prod(x.shape)

    fast = torchtidy.optimize(function)
    agree(fast, function, X)
    assert names(fast) == {"fuse-native"} and not fast.rewrites.graph_breaks


def test_a_size_may_be_anything_with_index():
    class Width:
        columns = 1

        def __index__(self):
            return self.columns

    width = Width()

    def function(x):
        return torch.cat([x[:, :width], x[:, width:3]], 1).sin() + x.narrow(1, width, 1)

    fast = torchtidy.optimize(function)
    for width.columns in (1, 2):
        agree(fast, function, X)
    assert names(fast) == {"split-cat"} and not fast.rewrites.graph_breaks


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_its_dropout(use_reentrant):
    def function(x):
        return checkpoint(lambda x: slow(nn.functional.dropout(x)), slow(x), use_reentrant=use_reentrant)

    fast, gradients = torchtidy.optimize(function), []
    for each in (fast, function):
        torch.manual_seed(0)
        each(x := X.clone().requires_grad_()).sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)
    assert names(fast) == {"fuse-native"}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_a_custom_function_keeps_its_second_derivative():
    def function(x):
        return Cube.apply(slow(x)) + x.sin()

    fast, seen = torchtidy.optimize(function), []
    for each in (fast, function):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        seen.append(torch.autograd.grad(slope.sum(), x))
    torch.testing.assert_close(*seen)
    assert names(fast) == {"fuse-native"}


def test_an_error_reaches_the_handler_around_it():
    def function(x):
        x = slow(x)
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x

    fast = torchtidy.optimize(function)
    for x in (torch.eye(2), -torch.eye(2)):
        agree(fast, function, x)
    assert names(fast) == {"fuse-native"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_an_error_leaves_no_mode_switched_on(mode):
    def function(x, rows):
        with mode():
            return slow(x)[rows]

    fast = torchtidy.optimize(function)
    with pytest.raises(IndexError) as held:  # with the traceback, and so the graph's locals
        fast(X, torch.tensor([99]))
    assert held.value and names(fast) == {"fuse-native"}
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_the_users_own_errors_are_raised_as_they_are():
    def function(x):
        x = slow(x)
        assert x.sum() > 0, "negative"
        return x @ x

    fast = torchtidy.optimize(function)
    with pytest.raises(AssertionError, match="negative"):
        fast(-torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.ones(2, 3))


def test_a_stock_transformer_keeps_its_bits_in_inference():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()

    @torch.no_grad()
    def function(x):
        return layer(x + torch.arange(8.0).sin())

    fast, x = torchtidy.optimize(function, exact=True), torch.randn(2, 5, 8)
    assert torch.equal(fast(x), function(x)) and names(fast) == {"reuse-results"}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_stock_encoder_still_zeroes_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()

    @torch.no_grad()
    def function(x, padding):
        return encoder(slow(x), src_key_padding_mask=padding)

    fast, x = torchtidy.optimize(function), torch.randn(1, 3, 8)
    agree(fast, function, x, None)
    assert not fast.rewrites.graph_breaks
    assert not agree(fast, function, x, torch.tensor([[False, False, True]]))[0, 2].any()
