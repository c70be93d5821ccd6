import threading

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from torchtidy.measure.equivalence import difference, observe
from torchtidy.measure.sandbox import sandbox

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def draw_in_many_ways(device):
    x = torch.rand(2, 2, 8, 8, device=device, requires_grad=True)
    with torch.inference_mode():
        F.dropout(x, 0.5)
    return [
        torch.randn_like(x),
        torch.randint(9, (5,), device=device),
        torch.randperm(9, device=device),
        torch.bernoulli(x),
        torch.normal(x, 1.0),
        F.dropout(x, 0.5),
        torch.native_dropout(x, 0.5, True)[0],
        F.rrelu(x - 1, training=True),
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        torch.nn.Linear(4, 4, device=device).weight,
    ]


def test_the_callers_hooks_and_modes_see_nothing_and_come_back():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "__name__", ""))
            return function(*args, **(kwargs or {}))

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    def hooks(name):
        return torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(name) or x, lambda x: x)

    x = torch.ones(3, requires_grad=True)
    with hooks("outer"), hooks("inner"), Functions(), Ops():
        with sandbox("cpu"):
            x.cos().sum().backward()
        assert not seen
        x.sin()
    assert sorted(seen) == ["aten.sin.default", "inner", "sin"]


@pytest.mark.parametrize("device", DEVICES)
def test_another_thread_draws_as_if_we_had_not(device):
    def theirs():
        drawn.append(torch.rand(4).tolist())

    def states():
        return torch.get_rng_state().tolist(), device == "cuda" and torch.cuda.get_rng_state().tolist()

    drawn = []
    torch.manual_seed(3)
    expected, expected_states = [torch.rand(4).tolist() for _ in range(2)], states()
    torch.manual_seed(3)
    go = threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), theirs()))
    other.start()
    with sandbox(device):
        draw_in_many_ways(device)
        go.set()
        other.join()
        list(DataLoader(range(4), shuffle=True))
    theirs()
    assert drawn == expected and states() == expected_states


def test_our_own_numbers_are_the_same_each_time():
    with sandbox("cpu"):
        first, later = draw_in_many_ways("cpu"), draw_in_many_ways("cpu")
    with sandbox("cpu"):
        assert all(map(torch.equal, first, draw_in_many_ways("cpu")))
    assert not any(map(torch.equal, first, later))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("isolated", [False, True])
def test_the_check_sees_a_draw_on_any_device(device, isolated):
    def check():
        x = torch.ones(8, device=device)
        drawing = observe(lambda: F.dropout(x, 0.5).shape, [])
        assert difference(drawing, observe(lambda: F.dropout(x, 0.5).shape, [])) is None
        assert difference(drawing, observe(lambda: x.shape, [])) == "the random stream differs"

    (sandbox(device)(check) if isolated else check)()
