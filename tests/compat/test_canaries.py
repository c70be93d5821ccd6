"""Torch still goes through each place that torchtidy patches. A patch that it passes by fails silently."""

import copy
import functools
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import torchtidy
from torchtidy import compat
from torchtidy.dynamo import tracing
from torchtidy.measure.sandbox import sandbox

X = torch.ones(2)
MANUAL = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


class Reached(Exception):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return iter([0])


def enter(context):
    with context:
        pass


def tracked():
    return X.clone().requires_grad_().sum()


def first_batch(dataset, **options):
    return next(iter(DataLoader(dataset, **options)))


# The place as (owner, name), and something that a user does which must get there.
PLACES = {
    "backward": (lambda: compat.AUTOGRAD_ENGINE, lambda: tracked().backward()),
    "grad": (lambda: compat.AUTOGRAD_ENGINE, lambda: torch.autograd.grad(loss := tracked(), loss)),
    "swap_tensors": (lambda: compat.TENSOR_SWAP, lambda: torch.utils.swap_tensors(X + 1, X + 2)),
    "loader": (lambda: compat.loader_fetch_methods()[0], lambda: first_batch([0])),
    "workers": (lambda: compat.loader_fetch_methods()[1], lambda: first_batch([0], num_workers=1)),
    "worker start": (lambda: compat.worker_starting_method(), lambda: first_batch([0], num_workers=1)),
    "dataset": (lambda: compat.batch_making_methods()[0], lambda: first_batch([0])),
    "stream": (lambda: compat.batch_making_methods()[1], lambda: first_batch(Stream())),
    "profiler": (lambda: compat.profiler_start_methods()[0], lambda: enter(torch.profiler.profile())),
    "nvtx": (lambda: compat.profiler_start_methods()[1], lambda: enter(torch.autograd.profiler.emit_nvtx())),
    "itt": (lambda: compat.profiler_start_methods()[2], lambda: enter(torch.autograd.profiler.emit_itt())),
    "observer": (
        lambda: compat.profiler_start_methods()[3],
        lambda: torch.profiler.ExecutionTraceObserver().register_callback("unused.json"),
    ),
    "range": (lambda: (torch.profiler.record_function, "__enter__"), lambda: torch.optim.SGD([X]).step()),
    "range's end": (
        lambda: (torch.profiler.record_function, "__exit__"),
        lambda: torch.optim.SGD([X]).step(),
    ),
    "new module": (lambda: (nn.Module, "__init__"), lambda: nn.Linear(1, 1)),
    "copied module": (lambda: (nn.Module, "__setstate__"), lambda: copy.deepcopy(nn.Linear(1, 1))),
}


@pytest.mark.parametrize("case", PLACES)
def test_torch_goes_through_the_place(case):
    find, act = PLACES[case]
    owner, name = find()
    with mock.patch.object(owner, name, side_effect=Reached), pytest.raises(Reached):
        act()
    assert f"{name}`" in MANUAL


def test_each_empty_cache_calls_the_function_that_is_wrapped():
    for call, (_, name) in compat.empty_cache_functions().items():
        assert name in getattr(torch, call.split(".")[1]).empty_cache.__code__.co_names


def test_graphed_callables_capture_and_replay_through_the_wrapped_methods():
    assert "capture_end" in torch.cuda.graph.__exit__.__code__.co_names
    assert {"capture_end", "replay"} <= vars(torch.cuda.CUDAGraph).keys()


def test_a_module_call_goes_to_the_override_which_copies_omit():
    module = nn.ReLU()
    vars(module)[compat.MODULE_CALL_OVERRIDE] = lambda x: "overridden"
    assert module(X) == "overridden"
    assert compat.call_module(module, X).equal(X) and copy.deepcopy(module)(X).equal(X)


def test_dynamo_announces_a_compilation():
    compiled, heard = torch.compile(lambda x: x + 1, backend="eager"), []

    def hear(*_):
        heard.append(True)

    compat.compile_start_callbacks().append(hear)
    try:
        compiled(X)
    finally:
        compat.compile_start_callbacks().remove(hear)
    assert heard


def test_dynamo_asks_the_gate_about_each_frame():
    asked = []

    def gate(frame, convert):
        asked.append(frame.f_code.co_name)
        return compat.run_frame_as_it_is(and_its_callees=False)

    def inner(x):
        return x + 1

    compat.compile_with_gate(lambda x: inner(x), "eager", gate, None)(X)
    assert asked[-2:] == ["<lambda>", "inner"]


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class Index:
    def __index__(self):
        return 0


CACHED, CHANGED, INDEX = functools.cache(lambda: 1), [], Index()
LEAF = X.clone().requires_grad_()

# A program whose tracing must get to each patch of Dynamo, by the patch's owner and name.
PROGRAMS = {
    "utils.run_node": lambda: X + 1,
    "InstructionTranslatorBase.step": lambda: X + 1,
    "NumpyVariable.call_function": lambda: X * np.sqrt(2),
    "UserDefinedObjectVariable.as_proxy": lambda: X.narrow(0, INDEX, 1),
    "utils.warn_once": lambda: X + len(unicodedata.name("a")),
    "VariableBuilder._wrap": lambda: X + 1,
    "SideEffects.check_allowed_side_effect": lambda: CHANGED.append(X + 1),
    "WrapperUserFunctionVariable.call_function": lambda: X + CACHED(),
    "nn_module.initialize_lazy_module": functools.partial(lambda layer: layer(X), nn.LazyLinear(1)),
    "AutogradFunctionApplyVariable.call_function": lambda: Double.apply(LEAF),
    "random.set_rng_state": lambda: X + 1,
}
# These are reached only by some releases and devices, or are marks. Other tests check what they do.
CHECKED_BY_EFFECT = {"random.setstate", "cuda.set_rng_state", "_torchdynamo_disable"}


def label(patch):
    is_mark = not callable(patch.replacement)
    return patch.name if is_mark else f"{patch.owner.__name__.rpartition('.')[2]}.{patch.name}"


@pytest.mark.parametrize("name", PROGRAMS)
def test_dynamo_goes_through_the_patch(name, monkeypatch):
    reached, patches = [], tracing.patches

    def noted(patch):
        def replacement(*args, **kwargs):
            reached.append(name)
            return patch.replacement(*args, **kwargs)

        is_rewind = patch.name == "set_rng_state"  # which looks at its caller
        return patch._replace(replacement=reached.append if is_rewind else replacement)

    def with_a_note(**options):
        return [noted(patch) if label(patch) == name else patch for patch in patches(**options)]

    monkeypatch.setattr(tracing, "patches", with_a_note)
    torchtidy.optimize(PROGRAMS[name])()
    assert reached


def test_dynamo_leaves_a_marked_function_alone():
    def marked(x):
        return x + torch.compiler.is_compiling()

    setattr(*compat.untraced(marked))
    graphs = []
    torch.compile(lambda x: marked(x + 1) + 1, backend=lambda gm, _: graphs.append(gm) or gm.forward)(X)
    assert len(graphs) >= 2


def test_each_patch_of_dynamo_has_a_canary_and_is_in_the_manual():
    torch.compiler.reset()  # which imports Dynamo
    labels = set(map(label, tracing.patches(through_tensor_indices=True, for_compiler=False)))
    assert labels == {*PROGRAMS, *CHECKED_BY_EFFECT}
    assert [name for name in labels if f"{name}`" not in MANUAL] == []


def test_random_ops_go_through_the_spare_dispatch_key():
    with sandbox("cpu"):
        state = torch.get_rng_state()
        torch.rand(3)
        assert compat.is_intercepting_random_ops() and torch.get_rng_state().equal(state)
