import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

import torchtidy
from benchmarks.copies import copies
from tests.support.equivalence import assert_same
from tests.support.split_cat import CASES, LEFT_ALONE, each, mixed, peeled, tensors, thirds
from torchtidy.fx.registry import passes
from torchtidy.measure.equivalence import difference, observe

ONLY = {"only": ["split-cat"]}


def rewritten(function, inputs, **options):
    """Through `symbolic_trace`, checked against eager."""
    result = torchtidy.rewrite(fx.symbolic_trace(function), inputs, **ONLY, **options)
    story = "\n".join([*map(str, result.applied + result.declined), result.graph_module.code])
    expected, actual = observe(function, inputs), observe(result.graph_module, inputs)
    assert difference(expected, actual, exact=options.get("exact", False)) is None, story
    return result, story


@pytest.fixture(autouse=True)
def faults_are_raised(monkeypatch):
    monkeypatch.setenv("TORCHTIDY_DEBUG", "1")


@pytest.mark.parametrize("grad", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", CASES)
def test_a_traced_graph_joins_less_and_copies_no_more(name, grad):
    program, left = CASES[name]
    inputs = tensors((4, 12), (4, 12), grad=grad)

    def function(x, y):
        return program(x.sin(), y.sin()).exp()

    result, story = rewritten(function, inputs)
    before, after = copies(function, *inputs), copies(result.graph_module, *inputs)
    assert "measured" not in story
    assert result.modified and after.joined == left and after.nbytes <= before.nbytes, story


@pytest.mark.parametrize("name", CASES)
def test_a_result_that_the_caller_gets_keeps_its_strides_and_its_own_memory(name):
    program, _ = CASES[name]
    inputs = tensors((4, 12), (4, 12))
    result, story = rewritten(lambda x, y: program(x, y), inputs)
    assert copies(result.graph_module, *inputs).nbytes <= copies(program, *inputs).nbytes, story


@pytest.mark.parametrize("name", CASES)
def test_a_dynamo_graph(name):
    program, _ = CASES[name]
    assert_same(lambda x, y: program(x, y).exp(), *tensors((4, 12), (4, 12)), applied="split-cat", **ONLY)


@pytest.mark.parametrize(
    "name", ["method", "stack on the dim", "with a gap", "into two joins", "cat then chunk"]
)
def test_an_aten_graph(name):
    program, left = CASES[name]
    inputs = tensors((4, 12), (4, 12))
    module = make_fx(lambda x, y: program(x, y).exp())(*inputs)
    result = torchtidy.rewrite(module, inputs, **ONLY)
    assert difference(observe(module, inputs), observe(result.graph_module, inputs)) is None
    assert copies(result.graph_module, *inputs).joined == left


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_only_looks_alike_is_no_match(name):
    result, story = rewritten(lambda x, y: LEFT_ALONE[name](x, y).exp(), tensors((4, 12), (4, 12)))
    assert not result.applied and not result.declined, story


@pytest.mark.parametrize(
    ("program", "cuts"),
    [
        (lambda x: x.split(12, 1)[0].cos(), 0),
        (lambda x: x.chunk(1)[0], 0),
        (lambda x: mixed([q for p in thirds(x) for q in each(p.split(2, 1), 2)], 6), 1),
        (lambda x: mixed(peeled(x), 12), 1),
        (lambda x: mixed(each(x.split(1), 4, lambda piece: piece.squeeze(0)), 4), 1),
        (lambda x: torch.stack([x[:, i] for i in range(11, -1, -1)], 1), 1),
    ],
)
def test_cuts_of_one_tensor_become_one_or_none(program, cuts):
    inputs = tensors((4, 12))
    result, story = rewritten(program, inputs)
    assert result.modified and copies(result.graph_module, *inputs).cuts == cuts, story


def test_optimize_rewrites_a_module_and_says_where():
    class Fields(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix = torch.nn.Linear(12, 24), torch.nn.Linear(4, 1)

        def forward(self, x):
            return self.mix(torch.stack(self.embed(x).split(4, dim=1), dim=1))

    model, inputs = Fields(), tensors((5, 12))
    fast, weights = torchtidy.optimize(model), list(model.parameters())
    assert difference(observe(model, inputs, weights), observe(fast, inputs, weights)) is None
    (entry,) = fast.rewrites.applied
    assert (entry.name, entry.detail, entry.file) == ("split-cat", "6 joined pieces became 1", __file__)


def test_every_benchmark_case_is_rewritten():
    for case in passes()["split-cat"].cases():
        inputs = [torch.empty(shape, device="meta", requires_grad=case.backward) for shape in case.shapes]
        assert torchtidy.rewrite(make_fx(case.function)(*inputs), inputs, **ONLY).modified, case.name


@pytest.mark.parametrize(("width", "is_copied"), [(16, True), (256, False)])
def test_a_large_view_with_short_runs_is_copied_for_its_reader(width, is_copied):
    def every_other(x):
        return torch.stack([x[:, at : at + width] for at in range(0, 2048, 2 * width)], dim=1).sin()

    result = torchtidy.rewrite(torch.fx.symbolic_trace(every_other), [torch.randn(128, 2048)])
    assert result.modified
    assert ("contiguous" in result.graph_module.code) == is_copied
