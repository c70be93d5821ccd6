import pytest
import torch
import torch.nn.functional as F

import torchtidy
from benchmarks.copies import copies
from tests.support.equivalence import assert_same
from tests.support.split_cat import CASES, mixed, tensors
from torchtidy.fx.base import NotFaster
from torchtidy.measure.equivalence import difference, observe

ONLY = {"only": ["split-cat"]}


def round_trip(x):
    return torch.cat(x.split(4, 1), 1)


def piece_changed(x):
    pieces = x.split(4, 1)
    pieces[1].add_(1)
    return torch.cat(pieces, 1)


def copied_piece_changed(x):
    pieces = [piece.reshape(-1) for piece in x.split(4, 1)]
    pieces[1][0] = 5
    return torch.stack(pieces)


def base_changed(x):
    pieces = [piece.contiguous() for piece in x.split(4, 1)]
    x.mul_(2)
    return torch.cat(pieces, 1)


def input_of_join_changed(x):
    both = torch.cat([x, x.cos()])
    x.mul_(2)
    return mixed(both.chunk(2), 2)


def split_without_grad(x):
    with torch.no_grad():
        pieces = x.split(4, 1)
    return torch.cat(pieces, 1).sin()


def piece_of_join_changed(x):
    first, second = torch.cat([x, x.cos()]).chunk(2)
    first.add_(1)
    return first * second * x


def promoted(x):
    return mixed(torch.cat([x, x.double()]).chunk(2), 2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (piece_changed, "changed in place by add_"),
        (copied_piece_changed, "changed in place"),
        (base_changed, "changed in place by mul_"),
        (input_of_join_changed, "changed in place by mul_"),
        (split_without_grad, "different grad or autocast modes"),
        (piece_of_join_changed, "changed in place later"),
        (promoted, "converts its inputs to float64"),
    ],
)
def test_a_declined_match_says_why(function, reason):
    assert_same(function, *tensors((4, 12), grad=False), applied=(), declined=reason, **ONLY)


def result_changed(x):
    joined = round_trip(x)
    joined.relu_()
    return joined * x


def base_changed_later(x):
    joined = round_trip(x)
    x.mul_(3)
    return joined + x


def foreign_tensor_changed(x):
    pieces, other = x.split(4, 1), x.cos()
    other.mul_(2)
    return torch.cat([*pieces, other], 1)


@pytest.mark.parametrize(
    ("function", "grad"),
    [
        (round_trip, True),
        (result_changed, True),
        (base_changed_later, True),
        (foreign_tensor_changed, True),
        (lambda x: (round_trip(x.sin()), round_trip(x)[1:]), True),
        (lambda x: (lambda h: (h, round_trip(h), torch.stack(h.unbind(0))))(x.sin()), True),
        (lambda x: torch.cat(x.split(4, 1)[:2], 1).view(-1).sin(), True),
        (lambda x: torch.stack(x.unbind(1)).view(6, 8).sin(), True),
        (lambda x: torch.cat(x.split(1)[1:]).as_strided((2, 2), (1, 3), 1).sin(), True),
    ],
)
def test_sharing_memory_or_other_strides_never_show(function, grad):
    assert_same(function, *tensors((4, 12), grad=grad), applied="split-cat", **ONLY)


def other_piece_changed(x):
    first, second, third = x.sin().tensor_split(3, 1)
    joined = torch.cat([first, second], 1).sum()
    return joined + third.mul_(2)


def inner_piece_changed(x):
    first, second = x.sin().hsplit(2)
    left, right = first.hsplit(2)
    return left.mul_(2) + right + second.sum()


@pytest.mark.parametrize("function", [other_piece_changed, inner_piece_changed])
def test_the_pieces_of_tensor_split_can_still_be_changed_in_place(function):
    assert_same(function, *tensors((4, 12)), **ONLY)


def test_the_caller_may_change_the_result_or_the_input_before_backward():
    def gradient(function):
        (weight,), x = tensors((4, 12)), torch.ones(4, 12)
        saved, returned = function(x, weight)
        x.zero_()
        returned.mul_(2)
        return torch.autograd.grad((saved + returned).sum(), weight)

    def function(x, weight):
        return round_trip(x) * weight, round_trip(weight.exp())

    fast = torchtidy.optimize(function)
    torch.testing.assert_close(gradient(fast), gradient(function))
    assert len(fast.rewrites.applied) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("name", ["stack on the dim", "among others", "cat then chunk"])
def test_it_holds_in_every_mode(mode, name):
    def function(x, y, weight):
        with mode():
            return CASES[name][0](F.linear(x, weight), y @ weight).sin()

    assert_same(function, *tensors((4, 12), (4, 12), (12, 12)), applied="split-cat", **ONLY)


@pytest.mark.parametrize("empty", [False, True])
def test_a_join_still_promotes(empty):
    def function(x, wide):
        return torch.cat([*x.split(4, 1), wide], 1)

    assert_same(function, *tensors((4, 12)), torch.ones(4, 0 if empty else 2).double(), applied="split-cat")


@pytest.mark.parametrize("shapes", [((0, 12), (0, 3)), ((4, 12), (4, 0)), ((4, 12), (0,))])
def test_empty_tensors_keep_their_gradients(shapes):
    assert_same(lambda x, y: torch.cat([*x.split(4, 1), y], 1).sin(), *tensors(*shapes), **ONLY)


@pytest.mark.parametrize(
    "function",
    [
        round_trip,
        lambda x: torch.cat(x.split(2, 1)[1:], 1),
        lambda x: torch.cat(x.split(4, 1), 0),
        lambda x: torch.stack(x.unbind(1), 1),
        lambda x: torch.stack(x.split(4, 1), 1).flatten(3),
        lambda x: F.avg_pool2d(torch.cat([*x.split(2, 1), x.cos()], 1), 2),
    ],
)
def test_channels_last_gives_the_strides_that_it_gave(function):
    (x,) = tensors((2, 8, 4, 4))
    assert_same(function, x.detach().contiguous(memory_format=torch.channels_last).requires_grad_(), **ONLY)


@pytest.mark.parametrize("used", [0, 1, 2])
def test_gradients_stay_zeros_or_none_where_an_output_is_not_used(used):
    def function(x, y, z):
        first, second = torch.cat([x.sin(), y.sin()], 1).chunk(2, 1)
        return first.sum(), second.sum(), round_trip(z).sum()

    def gradients(function):
        inputs = tensors(*[(4, 12)] * 3)
        return torch.autograd.grad(function(*inputs)[used], inputs, allow_unused=True)

    fast = torchtidy.optimize(function)
    torch.testing.assert_close(gradients(fast), gradients(function))
    assert len(fast.rewrites.applied) == 2


def test_second_derivatives_are_the_same():
    def function(x, y):
        first, second = torch.cat([x.sin(), y.sin()], 1).chunk(2, 1)
        return round_trip(first).pow(3).sum(), second.sum()

    def second_derivative(function):
        inputs = tensors((4, 12), (4, 12))
        slope, _ = torch.autograd.grad(function(*inputs)[0], inputs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs[0])

    torch.testing.assert_close(second_derivative(torchtidy.optimize(function)), second_derivative(function))


def test_exact_keeps_the_bits_or_declines():
    def once(x, weight):
        return torch.stack((x @ weight).split(4, 1), 1).transpose(1, 2).sum(0).sin()

    def twice(x, weight):
        pieces = (x @ weight).split(4, 1)
        first, second = torch.cat(pieces, 1), torch.cat(pieces, 1)
        return first.sin() * second.cos() + first.tanh() * second.atan()

    def thrice(x, weight):
        pieces = (x @ weight).split(4, 1)
        return torch.cat(pieces, 1).sin() * torch.cat(pieces[::-1], 1) + torch.cat(pieces, 1).cos()

    inputs = tensors((40, 12), (12, 12))
    assert_same(once, *inputs, applied="split-cat", exact=True, **ONLY)
    assert_same(twice, *inputs, applied="split-cat", exact=True, **ONLY)
    assert_same(thrice, *inputs, declined="exact=True", exact=True, **ONLY)


@pytest.mark.parametrize("is_faster", [True, False])
def test_copying_more_needs_a_measurement(monkeypatch, is_faster):
    def measured(*_):
        if not is_faster:
            raise NotFaster("it measures 0.50x")
        return "measured 2.00x"

    def function(x, y):
        return torch.cat([*x.split(1, 1), y], 0)

    monkeypatch.setattr("torchtidy.fx.editor.require_faster", measured)
    inputs = tensors((4, 12), (3, 1))
    result = assert_same(function, *inputs, **ONLY)
    assert (result.modified, [entry.not_faster for entry in result.declined]) == (
        is_faster,
        [True][is_faster:],
    )
    assert (copies(result.graph_module, *inputs).nbytes > copies(function, *inputs).nbytes) == is_faster


def doubled(x):
    h = x.sin()
    first, second = torch.cat([h, h], -1).chunk(2, -1)
    return first * second.cos()


def doubled_input(h):
    first, second = torch.cat([h, h], -1).chunk(2, -1)
    return first * second


DYNAMIC = {
    "chunks": lambda x: torch.cat(x.chunk(4, 1), 1).sin(),
    "chunks, returned": lambda x: torch.cat(x.chunk(4, 1), 1),
    "some chunks": lambda x: torch.cat(x.chunk(4, 1)[1:3], 1).sin(),
    "the last chunks": lambda x: torch.cat([*x.chunk(4, 1)[2:], x.cos()], 1),
    "tensor_split": lambda x: torch.cat(x.tensor_split(3, 1), 1).sin(),
    "halves": lambda x: torch.cat([x[:, : x.size(1) // 2], x[:, x.size(1) // 2 :]], 1).sin(),
    "head and tail": lambda x: torch.cat([x[:, :2], x[:, 2:]], 1).sin(),
    "all but the last": lambda x: torch.cat([x[:, :-1], x[:, -1:]], 1).sin(),
    "features": lambda x: torch.stack(x.split(2, -1), 2).sin(),
    "features, elsewhere": lambda x: torch.cat(x.split(2, -1), 1).sin(),
    "unbind": lambda x: torch.stack(x.unbind(0), 1).sin(),
    "doubled": doubled,
    "doubled input": doubled_input,
    "doubled in length": lambda x: mixed(torch.cat([x.sin(), x.cos()], 1).chunk(2, 1), 2),
    "split at a size": lambda x: mixed(torch.cat([x.sin(), x.cos()], 1).split(x.size(1), 1), 2),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_shapes_compile_no_more_often(name):
    def compilations(rewrites):
        results = []

        def backend(gm, example_inputs):
            results.append(torchtidy.rewrite(gm, example_inputs, only=["split-cat"][:rewrites]))
            return results[-1].graph_module.forward

        torch.compiler.reset()
        compiled = torch.compile(DYNAMIC[name], backend=backend, dynamic=True)
        for length in (12, 11, 10, 17):
            inputs = tensors((3, length, 8))
            assert difference(observe(DYNAMIC[name], inputs), observe(compiled, inputs)) is None
        return results

    results = compilations(rewrites=True)
    assert all(result.modified for result in results), results
    assert len(results) == 1 or len(results) == len(compilations(rewrites=False))
