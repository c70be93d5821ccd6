"""`rewrite` on the graphs of each tracer."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_manager import PassManager

import torchtidy
from tests.support.optimized import agree, slow
from torchtidy.fx.registry import passes

X = torch.linspace(-2, 2, 20).view(5, 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        return slow(self.layer(x).to(torch.float64)) + self.shift


TRACERS = {
    "symbolic_trace": fx.symbolic_trace,
    "make_fx": lambda model: make_fx(model)(X),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "dynamic export": lambda model: torch.export.export(
        model, (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    ).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_each_tracers_graph_is_rewritten_and_left_as_it_was(tracer):
    model = Model()
    module = TRACERS[tracer](model)
    code = module.code
    result = torchtidy.rewrite(module, [X])
    assert result.modified and "sigmoid" not in result.graph_module.code and module.code == code
    result.graph_module.graph.lint()
    assert list(result.graph_module.state_dict()) == list(module.state_dict())
    assert list(map(id, result.graph_module.parameters())) == list(map(id, module.parameters()))
    for each in (result.graph_module, copy.deepcopy(result.graph_module)):
        agree(each, model, X)
        agree(each, model, X[:3] if "dynamic" in tracer else X + 1)


def test_a_graph_that_took_any_input_still_does():
    def function(x):
        return x + (torch.ones_like(x).cumsum(0) / x.size(0)).sum(0)

    result = torchtidy.rewrite(fx.symbolic_trace(function), [X])
    assert result.modified
    for module in (result.graph_module, copy.deepcopy(result.graph_module)):
        for x in (X, X[:2], X.double(), X.t()):
            agree(module, function, x)


def test_a_graph_that_calls_a_dropout_follows_train_and_eval():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout()

        def forward(self, x):
            return self.drop(x).exp() + self.drop(x).exp()

    model = Twice().eval()
    result = torchtidy.rewrite(fx.symbolic_trace(model), [X])
    assert result.modified
    agree(result.graph_module.train(), model, X)


def test_it_composes_with_other_fx_passes():
    manager = PassManager([lambda module: torchtidy.rewrite(module, [X])], steps=3)
    result = manager(fx.symbolic_trace(slow))
    assert result.modified and "silu" in result.graph_module.code


def test_a_fault_in_a_pass_leaves_the_graph_whole(monkeypatch):
    monkeypatch.delenv("TORCHTIDY_DEBUG", raising=False)
    monkeypatch.setattr(passes()["fuse-native"], "apply", lambda match, edit: 1 / 0)
    result = torchtidy.rewrite(module := fx.symbolic_trace(slow), [X])
    assert result.graph_module is module and "ZeroDivisionError" in result.declined[0].detail


def test_no_guard_is_added_to_dynamic_sizes():
    def function(x):
        return slow(x.transpose(0, 1).reshape(-1)) + x.exp().sum() * x.exp().mean()

    def compiles(backend):
        calls = []
        torch.compiler.reset()
        fast = torch.compile(
            function, backend=lambda *graph: calls.append(0) or backend(*graph), dynamic=True
        )
        for shape in ((12, 8), (11, 8), (2, 3), (64, 64), (3, 70)):
            agree(fast, function, torch.randn(shape))
        return len(calls)

    def ours(module, inputs):
        result = torchtidy.rewrite(module, inputs)
        assert {entry.name for entry in result.applied} == {"fuse-native", "reuse-results"}
        return result.graph_module.forward

    assert compiles(ours) == compiles(lambda module, inputs: module.forward)


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (Model(), [X], "use torchtidy.optimize"),
        (fx.symbolic_trace(slow), X, "list or tuple"),
        (fx.symbolic_trace(slow), [X, X], "takes 1 input"),
    ],
)
def test_bad_arguments_are_named(module, inputs, message):
    with pytest.raises(torchtidy.TorchtidyError, match=message):
        torchtidy.rewrite(module, inputs)
