import pytest
import torch
from torch import nn

import torchtidy
from tests.support import spellings
from tests.support.equivalence import assert_same
from torchtidy.patterns.reuse import fx_pass as reuse_results

NAME = "reuse-results"


def inputs(requires_grad=True):
    torch.manual_seed(0)
    return [torch.randn(rows, 6, requires_grad=requires_grad) for rows in (4, 6)]


def reused(fn, *given, **options):
    return assert_same(fn, *given, only=[NAME], **{"applied": NAME, **options})


@pytest.mark.parametrize("fn", spellings.REPEATS)
def test_repeats(fn):
    reused(fn, *inputs())


@pytest.mark.parametrize("fn", spellings.NOT_REPEATS)
def test_what_only_looks_repeated_stays(fn):
    reused(fn, *inputs(), applied=())


@pytest.mark.parametrize("fn", spellings.CONSTANTS)
def test_constants(fn):
    result = reused(fn, inputs()[0], exact=True)
    assert "built once" in result.applied[0].detail
    assert not result.graph_module.state_dict()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_keep_the_bits(mode):
    def fn(x, w):
        grid = torch.linspace(0, 1, 6)[:, None]
        return spellings.in_a_loop(x, w) @ (grid @ grid.T)

    given = inputs(requires_grad=False)
    with mode():
        assert len(reused(fn, *given, exact=True).applied) == 2


def test_gradients_are_close_but_not_exact():
    reused(spellings.in_a_loop, *inputs(), exact=True, applied=(), declined="exact=True")


def test_gradients_in_half_precision_are_declined():
    with torch.autocast("cpu", torch.bfloat16):
        reused(spellings.REPEATS[1], *inputs(), applied=(), declined="half precision")


def test_two_returned_repeats_do_not_share_memory():
    reused(lambda x, w: (x @ w, x @ w), *inputs(requires_grad=False))


def test_each_output_may_get_its_own_backward():
    reused(lambda x, w: ((x @ w).sum(), (x @ w).amax()), *inputs(), applied=(), declined="its own backward")


def test_a_returned_result_keeps_its_own_gradient():
    def fn(x, w):
        return (first := x @ w), (first * (x @ w).cos()).sum()

    reused(fn, *inputs(), applied=(), declined="its own gradient")


def test_batch_norm_updates_its_statistics_twice():
    eager, other = nn.BatchNorm1d(6), nn.BatchNorm1d(6)
    x, _ = inputs()
    eager(x) + eager(x)
    torchtidy.optimize(lambda x: other(x) + other(x))(x)
    torch.testing.assert_close(other.state_dict(), eager.state_dict())


def test_inputs_that_are_one_tensor_in_a_later_call():
    def fn(x, y):
        first = x.exp()
        y.add_(1)
        return first + x.exp()

    fast = torchtidy.optimize(fn)
    fast(torch.zeros(3), torch.zeros(3))
    assert fast.rewrites.applied
    x, y = torch.zeros(3), torch.zeros(3)
    torch.testing.assert_close(fast(x, x.view(3)), fn(y, y.view(3)))


def triangle():
    return torch.ones(4, 6).tril()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + 1, triangle()),
        lambda x: (x + 1, triangle()[1:3]),
        lambda x: (triangle().add_(x),),
        lambda x: (triangle().exp().view(-1).mul_(x.flatten()),),
        lambda x: (triangle().to(x.dtype).contiguous(), x * triangle()),
        lambda x: (x + triangle() * torch.rand(()).mul(0).add(1),),
    ],
)
def test_a_constant_is_new_in_each_call_whatever_became_of_the_last(fn):
    x, _ = inputs(requires_grad=False)
    fast = torchtidy.optimize(fn)
    for _ in range(3):
        outputs = fast(x)
        torch.testing.assert_close(outputs, fn(x))
        for output in outputs:
            output.add_(5)


def test_random_tables_are_drawn_in_each_call():
    reused(lambda x: x + torch.randn(4, 6).tril(), inputs()[0], applied=())


def test_buffers_and_numbers_may_change_between_calls():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", torch.ones(6))
            self.shift = 1.0

        def forward(self, x):
            return x + self.rates.exp() + (torch.arange(6) * self.shift).sin() + triangle()

    model, (x, _) = Table(), inputs()
    fast = torchtidy.optimize(model)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        model.rates.add_(1)
        model.shift += 0.5
    assert fast.rewrites.applied


def test_a_constant_first_built_for_inference_serves_in_training():
    fast, (x, _) = torchtidy.optimize(lambda x: x * triangle()), inputs()
    with torch.inference_mode():
        fast(x)
    assert torch.equal(torch.autograd.grad(fast(x).sum(), x)[0], triangle())


def test_a_huge_constant_is_declined(monkeypatch):
    monkeypatch.setattr(reuse_results, "_MAX_KEPT_BYTES", 64)
    reused(spellings.sinusoids, inputs()[0], applied=(), declined="MiB")


def test_dynamic_shapes_keep_only_what_does_not_depend_on_them():
    def fn(x):
        table = torch.arange(32).cumsum(0)
        return x + table[: len(x), None] + torch.ones(len(x), 1).cumsum(0)

    fast = torchtidy.optimize(fn, dynamic=True)
    for rows in (5, 7, 9):
        x = torch.randn(rows, 4)
        assert torch.equal(fast(x), fn(x))
    assert (fast.rewrites.graphs, len(fast.rewrites.applied)) == (1, 1)
