"""With and without `profile()`, a program does exactly the same."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.profiler import record_function
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import torchtidy
from benchmarks.overhead import differences
from benchmarks.programs import workloads
from tests.support.capturing import assert_captured, training
from tests.support.live import profiled


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Tagged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        Tagged.calls += 1
        return super().__torch_function__(function, types, args, kwargs)


def with_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


def with_threads(model, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(model(x)))
    thread.start()
    thread.join()
    return results[0] + model(x)


def with_subclass(model, x):
    before = Tagged.calls
    return model(x.as_subclass(Tagged)).as_subclass(torch.Tensor) * (Tagged.calls - before)


FORWARDS = {
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
    "autocast": with_autocast,
    "custom function": lambda model, x: Square.apply(model(x)),
    "torch.func": lambda model, x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(model(x)),
    "sparse coo": lambda model, x: torch.sparse.mm(torch.eye(4).to_sparse(), model(x)),
    "subclass": with_subclass,
    "threads": with_threads,
    "linalg": lambda model, x: torch.linalg.eigvalsh(model(x)[:, :4]) + torch.linalg.svdvals(model(x)).prod(),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_training_is_bit_equal_and_silent(name, capfd):
    different, run = differences(lambda: training(FORWARDS[name]))
    assert different == []
    assert_captured(run)
    assert capfd.readouterr().err == ""


@pytest.fixture
def no_other_threads(monkeypatch):
    """Idle pools of earlier tests would stop this recording, as this test's tensors would stop later ones."""
    monkeypatch.setattr("torchtidy.capture.tensor_notes._has_busy_thread", lambda: False)
    yield
    gc.collect()


@pytest.mark.usefixtures("no_other_threads")
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_csr_is_bit_equal_and_silent(capfd):
    adjacency = torch.eye(4).to_sparse_csr()
    different, run = differences(lambda: training(lambda model, x: adjacency @ model(adjacency @ x)), steps=4)
    assert different == []
    assert_captured(run)
    assert [op.opaque for op in run.graph.named("matmul", "linear")] == [True, False, True]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["split_cat_roundtrip", "zero_grad_fill"])
def test_workloads_are_bit_equal_with_replay(name):
    different, _ = differences(lambda: workloads()[name].build(False), steps=3, budget_s=0.3)
    assert different == []


def test_the_comparison_notices_a_change():
    builds = iter([0.0, 1e-6])

    def build():
        shift = next(builds)
        return training(lambda model, x: model(x) + shift)

    assert "results" in differences(build, steps=2)[0]


@pytest.mark.usefixtures("no_other_threads")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_transformer_fast_path_stays_on(padded):
    def build():
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        model = (nn.TransformerEncoder(layer, 2) if padded else layer).eval()
        mask = torch.arange(5) >= torch.tensor([[3], [5]]) if padded else None
        return torch.no_grad()(lambda: model(torch.randn(2, 5, 16), src_key_padding_mask=mask))

    different, run = differences(build, explicit=False)
    assert different == []
    assert ["nested tensors" in warning for warning in run.warnings] == [True] * padded
    assert run.graph.named("select", "copy_") == []
    assert len(run.trace.named("aten::_transformer_encoder_layer_fwd")) == 3 * (1 + padded)


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("explicit", [True, False])
def test_compiled_code_is_compiled_once_and_stays_compiled(warm, explicit):
    torch.compiler.reset()
    compilations, calls = [], []

    def backend(graph, inputs):
        compilations.append(graph)
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    model = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend=backend, fullgraph=True)

    def step():
        with torch.no_grad():
            model(torch.ones(2, 4))

    if warm:
        step()
    with torchtidy.profile() as prof:
        for _ in range(13):
            step()
            if explicit:
                prof.step()
    step()
    assert (len(compilations), len(calls)) == (1, 14 + warm)
    assert_captured(prof.run())
    assert [op.name[:21] for op in prof.run().graph.ops if op.opaque] == ["Torch-Compiled Region"]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_compiled_module_marks_steps_and_is_not_compiled_again(in_place):
    class Annotated(nn.Linear):
        def forward(self, x):
            with record_function("inner"):
                return super().forward(x).relu()

    torch.compiler.reset()
    compilations = []
    options = {"backend": lambda graph, inputs: compilations.append(graph) or graph, "fullgraph": True}
    model = Annotated(4, 4)
    compiled = model.compile(**options) or model if in_place else torch.compile(model, **options)
    compiled(torch.ones(4))
    with torchtidy.profile() as prof:
        for _ in range(13):
            compiled(model(torch.ones(4)).detach())
    compiled(torch.ones(4))
    assert len(compilations) == 1
    assert len(prof.run().trace.steps) == 3


def test_torch_cond_works():
    torch.compiler.reset()
    x = torch.ones(3)
    results = []
    prof = profiled(lambda: results.append(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), steps=3)
    assert all(torch.equal(result, x.sin()) for result in results)
    assert prof.run().graph.ops


def test_no_activation_is_kept_alive():
    layer = nn.Linear(8, 8)
    alive = []

    def step():
        scale = 2
        hidden = layer(torch.ones(4, 8))
        storage = StorageWeakRef(hidden.untyped_storage())
        total = (hidden * scale).sum()
        del hidden
        total.backward()
        alive.append(not storage.expired())

    gc.disable()
    try:
        profiled(step)
    finally:
        gc.enable()
    assert alive == [False] * 12


@pytest.mark.parametrize("at", [0, 2, 4, 8, 11])
def test_parameters_can_be_swapped(at):
    model = nn.Linear(2, 2)
    with torchtidy.profile() as prof:
        for index in range(12):
            model(torch.ones(2))
            if index == at:
                torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(2, 2)))
            prof.step()
    assert not model.weight.any()
    assert_captured(prof.run())


def test_a_model_that_is_dropped_is_freed_at_once():
    with torchtidy.profile():
        dropped = nn.Linear(2, 2)
        dropped(torch.ones(2)).sum().backward()
        weight = weakref.ref(dropped.weight)
        del dropped
        assert weight() is None


def test_a_dictionary_of_locals_is_left_alone():
    def step():
        scale = 2
        seen = locals()
        torch.ones(2) * scale
        assert seen["scale"] == 2

    assert_captured(profiled(step, steps=12).run())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_still_compiles_a_range():
    def scripted(x):
        with record_function("inner"):
            return F.relu(x)

    with torchtidy.profile():
        assert torch.jit.script(scripted)(torch.ones(1)) == 1
