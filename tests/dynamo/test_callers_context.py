"""Nothing of `optimize` shows to the hooks, modes, checkpoints and threads around it."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchtidy
from tests.support.optimized import agree, names, slow, twins
from torchtidy.dynamo.backend import Compiler

X = torch.linspace(-2, 2, 20).view(5, 4)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return nn.functional.dropout(slow(super().forward(x)))


CHECKPOINTS = {
    "plain": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.sigmoid.default]),
    ),
}


def gradients(model, run, sizes):
    torch.manual_seed(0)
    model.zero_grad()
    inputs = [X[:size].clone().requires_grad_() for size in sizes]
    sum(run(model, x).sum() for x in inputs).backward()
    return [each.grad for each in (*inputs, *model.parameters())]


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_recomputes_with_the_version_that_it_ran(kind):
    fast, eager = twins(Block())
    for _ in range(30):  # through the whole race
        torch.testing.assert_close(*(gradients(each, CHECKPOINTS[kind], [5, 5, 5]) for each in (fast, eager)))
    if kind != "selective":
        assert names(fast) == {"fuse-native"} and fast.rewrites.timings


def test_checkpoints_of_several_sizes_share_one_backward():
    class Shifted(Block):
        def forward(self, x):
            return super().forward(x) * torch.arange(len(x)).sin()[:, None] * (x.exp() + x.exp())

    fast, eager = twins(Shifted())
    torch.testing.assert_close(
        *(gradients(each, CHECKPOINTS["plain"], [5, 4, 3, 2]) for each in (fast, eager))
    )
    assert "reuse-results" in names(fast)


def test_saved_tensor_hooks_see_only_the_calls_tensors():
    fast, counts = torchtidy.optimize(Block()), []
    for _ in range(2):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x) or x, lambda x: x
        ):
            fast(X)
        counts.append([(type(each), each.shape) for each in saved])
    assert counts[0] == counts[1] and names(fast) == {"fuse-native"}


def test_a_dispatch_mode_on_the_first_call_sees_eagers_work_and_does_not_stop_later_rewrites():
    fast, eager = twins(Block())
    flops = []
    for each in (fast, eager):
        with FlopCounterMode(display=False) as counter:
            each.forward(X)
        flops.append(counter.get_total_flops())
    agree(fast, eager, X)
    assert flops[0] == flops[1] > 0 and names(fast) == {"fuse-native"}


def test_a_function_mode_sees_what_it_sees_in_eager():
    class Listing(torch.overrides.TorchFunctionMode):
        def __init__(self):
            self.seen = []

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.seen.append(function)
            return function(*args, **(kwargs or {}))

    seen = []
    for each in twins(Block()):
        with Listing() as mode:
            each(X)
        seen.append(mode.seen)
    assert seen[0] == seen[1]


def test_another_thread_does_not_draw_the_same_numbers_again(monkeypatch):
    drawn, compile_graph = [], Compiler.__call__

    def draw():
        drawn.append((random.random(), torch.rand(1).item()))

    def while_another_thread_draws(*args):
        other.submit(draw).result()
        return compile_graph(*args)

    monkeypatch.setattr(Compiler, "__call__", while_another_thread_draws)
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        torchtidy.optimize(slow)(X)
    draw()
    assert random.setstate.__name__ == "setstate"
    (python, torchs), (next_python, next_torchs) = drawn
    assert python != next_python and torchs != next_torchs


def test_a_module_may_be_built_between_graph_breaks():
    class Cache(nn.Module):
        def __init__(self):
            self.early = prepare(self)
            super().__init__()

    def prepare(module):
        return torch.ones(1)

    def step(x):
        for _ in range(2):
            if x.sum() > -9:
                x = nn.Softmax(-1)(slow(x) + Cache().early)
        return x

    fast = torchtidy.optimize(step)
    agree(fast, step, X)
    graphs = fast.rewrites.graphs
    agree(fast, step, X)
    assert names(fast) == {"fuse-native"} and fast.rewrites.graphs == graphs


@pytest.mark.parametrize("adds", [0, 1])
@pytest.mark.parametrize("removes", [0, 1])
def test_a_parametrization_comes_and_goes_through_either_module(adds, removes):
    model = Block()
    fast, eager = torchtidy.optimize(model), copy.deepcopy(model)
    both = fast, model
    for module in (both[adds], eager):
        parametrizations.weight_norm(module)
        module.parametrizations.weight.original0.data.mul_(3)
    for module in both:
        torch.testing.assert_close(module.weight, eager.weight)
        agree(module, eager, X)
    assert names(fast) == {"fuse-native"}
    agree(copy.deepcopy(fast), eager, X)
    parametrize.remove_parametrizations(both[removes], "weight")
    for module in both:
        agree(module, eager, X)
    assert type(model) is Block and names(fast) == {"fuse-native"}


def test_a_lazy_module_stays_optimized_once_it_has_its_weights():
    fast = torchtidy.optimize(model := nn.LazyLinear(3))
    torch.testing.assert_close(fast(X), model(X))
    assert type(model) is nn.Linear and fast.rewrites.graphs


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_the_hook_of_an_unused_head_is_not_called(register, monkeypatch):
    monkeypatch.setattr("torchtidy.fx.editor.require_faster", lambda *_: "faster")
    trunk, heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 2) for _ in range(32))

    def tasks(x):
        hidden = trunk(x).relu()
        return [head(hidden).tanh() for head in heads]

    fast, called = torchtidy.optimize(tasks), []
    assert "Part" in type(fast(X)[0].grad_fn).__name__ and names(fast) == {"batch-linears"}
    for position, head in enumerate(heads):
        getattr(head.weight, register)(lambda _, position=position: called.append(position))
    fast(X)[3].sum().backward()
    assert called == [3] and heads[0].weight.grad is None


def test_function_transforms_around_it_work_through_the_whole_race():
    fast = torchtidy.optimize(slow)
    for _ in range(6):
        fast(X)
        for transform in (torch.func.jacrev, torch.vmap):
            torch.testing.assert_close(transform(fast)(X), transform(slow)(X))
    assert names(fast) == {"fuse-native"}


def test_a_checkpoint_inside_may_hold_a_batch_norm():
    class Normed(nn.BatchNorm1d):
        def forward(self, x):
            return checkpoint(self.inner, slow(x), use_reentrant=False)

        def inner(self, x):
            return nn.functional.dropout(nn.BatchNorm1d.forward(self, x)).sin()

    fast, eager = twins(Normed(4))
    torch.testing.assert_close(*(gradients(each, lambda model, x: model(x), [5]) for each in (fast, eager)))
    torch.testing.assert_close(fast.state_dict(), eager.state_dict())
    assert names(fast) == {"fuse-native"} and not fast.rewrites.graph_breaks
