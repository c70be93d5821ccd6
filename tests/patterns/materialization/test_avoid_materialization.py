import pytest
import torch
import torch.nn.functional as F

import torchtidy
from tests.support import spellings
from tests.support.equivalence import assert_same
from torchtidy.fx.base import NotFaster
from torchtidy.fx.editor import Editor

NAME = "avoid-materialization"


def inputs(**options):
    torch.manual_seed(0)
    a, b = (torch.randn(rows, 8, **{"requires_grad": True, **options}) for rows in (6, 5))
    return a, b, torch.tensor([4, 0, 2, 2, 1, 4])


def rewritten(fn, *given, **options):
    return assert_same(fn, *(given or inputs()), only=[NAME], **{"applied": NAME, **options})


@pytest.mark.parametrize("fn", spellings.MATERIALIZATIONS)
def test_spellings(fn):
    code = rewritten(fn).graph_module.code
    assert not [name for name in ("repeat", "tile", "diag", "eye", "one_hot", "scatter") if name in code]


@pytest.mark.parametrize("fn", spellings.NEEDED_TENSORS)
def test_needed_tensors_stay(fn):
    rewritten(fn, applied=())


def several(a, b, i):
    pairs = a[:, None].repeat(1, 5, 1) * b.repeat(6, 1, 1)
    return pairs, a @ b[0].diag(), F.one_hot(i, 5).to(b.dtype) @ b


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    given = inputs()
    with mode():
        assert len(rewritten(several, *given).applied) == 3


@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast(requires_grad):
    with torch.autocast("cpu", torch.bfloat16):
        result = rewritten(several, *inputs(requires_grad=requires_grad))
    assert len(result.applied) == (1 if requires_grad else 3)


def test_exact_takes_only_a_copy_without_gradients():
    assert len(rewritten(several, *inputs(requires_grad=False), exact=True).applied) == 1
    rewritten(several, exact=True, applied=(), declined="exact=True")


def test_sources_changed_after_they_were_copied():
    def fn(a, b, i):
        a, b = a.clone(), b.clone()
        copies, matrix, hot = a[0].repeat(5, 1), a[1].diag(), F.one_hot(i, 5).float()
        a.mul_(2)
        i.zero_()
        return copies * b, b @ matrix, hot @ b

    assert len(rewritten(fn, *inputs(requires_grad=False)).applied) == 3


def test_a_copy_of_the_tensor_that_it_is_added_to():
    rewritten(lambda a, b, i: a.sub_(a[0].repeat(6, 1)), *inputs(requires_grad=False))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, i: ((copies := b[0].repeat(6, 1)) + a, copies),
        lambda a, b, i: (a @ (matrix := b[0].diag()), matrix),
        lambda a, b, i: a @ b[0].diag().add_(1),
        lambda a, b, i: F.one_hot(i, 5).float().mul_(0.9) @ b,
    ],
)
def test_what_is_returned_or_changed_stays(fn):
    rewritten(fn, applied=())


def test_a_result_is_as_dense_and_as_private_as_it_was():
    def fn(a, b, i):
        return (
            (a.T @ a[:, 0].diag()).view(-1),
            (a @ torch.eye(8)).add_(1),
            b[0].repeat(6, 1) + b[1].repeat(6, 1),
        )

    assert len(rewritten(fn).applied) == 3


def test_the_caller_may_refill_its_inputs_before_backward():
    a, b, i = inputs()
    gradients = []
    for fn in (several, torchtidy.optimize(several)):
        given = [a.clone(), b.clone(), i.clone()]
        loss = sum(out.square().sum() for out in fn(*given))
        given[1].detach().zero_()
        given[2].zero_()
        gradients.append(torch.autograd.grad(loss, [a, b]))
    assert fn.rewrites.applied
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("fn", [lambda b, i: F.one_hot(i, 5).float() @ b, lambda b, i: torch.eye(5)[i] @ b])
def test_an_index_out_of_range_still_raises(fn):
    _, b, i = inputs()
    fast = torchtidy.optimize(fn)
    fast(b, i)
    assert fast.rewrites.applied
    with pytest.raises((IndexError, RuntimeError)):
        fast(b, i + 3)


def test_integers_and_empty_tensors():
    a, b, i = inputs(requires_grad=False)
    rewritten(several, (a * 9).long(), (b * 9).long(), i)
    rewritten(lambda a, b, i: (a @ b[0].diag(), F.one_hot(i, 5).float() @ b), a[:0], b, i[:0])


def test_what_can_lose_must_measure_faster(monkeypatch):
    def loses(_):
        raise NotFaster("it measures 0.90x")

    def batched(a, b, i):
        return torch.bmm(a.view(2, 3, 8), b.T.repeat(2, 1, 1))

    monkeypatch.setattr(Editor, "require_faster", loses)
    rewritten(batched, applied=(), declined="0.90x")
    rewritten(lambda a, b, i: F.one_hot(i.repeat(100), 5).float() @ b, applied=(), declined="0.90x")
    monkeypatch.setattr(Editor, "require_faster", lambda _: None)
    rewritten(batched)


def test_dynamic_shapes_compile_once():
    def fn(a, b, i):
        pairs = a[:, None].repeat(1, len(b), 1) - b.repeat(len(a), 1, 1)
        return pairs, a[:, 0].diag() @ a, F.one_hot(i, 5).float() @ b[:5]

    fast = torchtidy.optimize(fn, dynamic=True)
    for rows in (7, 9, 12):
        given = torch.randn(rows, 3), torch.randn(rows + 10, 3), torch.randint(5, (rows,))
        torch.testing.assert_close(fast(*given), fn(*given))
    assert (fast.rewrites.graphs, len(fast.rewrites.applied)) == (1, 3), fast.rewrites
