"""With and without `profile()`, a program does exactly the same."""

import gc
import io
import os
import pdb
import signal
import sys
import threading
import time
import weakref

import coverage
import pytest
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn
from torch.autograd.profiler import record_function
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torchtidy
from benchmarks.overhead import differences
from benchmarks.programs import workloads
from tests.support.live import profiled
from torchtidy.capture import kineto, recorder, session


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


def training(forward):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        loss = forward(model, torch.randn(4, 8)).tanh().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def assert_captured(run):
    assert run.warnings == []
    assert run.graph.ops


@pytest.mark.parametrize("name", FORWARDS)
def test_training_is_bit_equal_and_silent(name, capfd):
    different, run = differences(lambda: training(FORWARDS[name]))
    assert different == []
    assert_captured(run)
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_csr_is_bit_equal_and_silent(capfd):
    adjacency = torch.eye(4).to_sparse_csr()
    different, run = differences(lambda: training(lambda model, x: adjacency @ model(adjacency @ x)), steps=4)
    assert different == []
    assert_captured(run)
    assert [op.opaque for op in run.graph.named("matmul", "linear")] == [True, False, True]
    assert capfd.readouterr().err == ""


def test_another_threads_op_may_span_two_recordings():
    go, entered, release = threading.Event(), threading.Event(), threading.Event()

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            entered.set()
            release.wait()
            return x

    thread = threading.Thread(target=lambda: go.wait() and Slow.apply(torch.ones(2)).cos())
    thread.start()
    with torchtidy.profile() as prof:
        go.set()
        while not entered.is_set():
            time.sleep(0.01)
        prof.step()
        release.set()
        while thread.is_alive():
            time.sleep(0.01)
        torch.ones(2).sin()
        prof.step()
    assert [op.name for op in prof.run().graph.ops] == ["ones", "sin"]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_new_thread_may_use_sparse_csr_and_later_a_profiler():
    used, left, names = threading.Event(), threading.Event(), []

    def work():
        torch.eye(3).to_sparse_csr() @ torch.ones(3, 3)
        used.set()
        left.wait()
        with torch.profiler.profile() as theirs:
            torch.ones(2).sin()
        names.extend(event.name for event in theirs.events())

    thread = threading.Thread(target=work)
    with torchtidy.profile():
        thread.start()
        while not used.is_set():
            time.sleep(0.01)
    left.set()
    thread.join()
    assert "aten::sin" in names


def test_a_variable_that_another_thread_writes_loses_no_update():
    count = 0

    def counting():
        nonlocal count
        for _ in range(200_000):
            count += 1

    def step():
        thread.start()
        while thread.is_alive():
            torch.ones(2) * count

    thread, interval = threading.Thread(target=counting), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        profiled(step, steps=1)
    finally:
        sys.setswitchinterval(interval)
    assert count == 200_000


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


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_run_untouched(persistent, capfd):
    class Probing(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] * 2, sys.gettrace() is tracer

    tracer = sys.gettrace()
    loader = DataLoader(Probing(torch.arange(8.0)), 2, num_workers=1, persistent_workers=persistent)
    with torchtidy.profile() as prof:
        batches = [batch for _ in range(3) for batch in loader]
    assert torch.equal(torch.cat([values for values, _ in batches]), torch.arange(8.0).repeat(3) * 2)
    assert all(untraced.all() for _, untraced in batches)
    assert prof.run().graph.named("mul") == []
    assert capfd.readouterr().err == ""


def hooks():
    return sys.gettrace(), sys._getframe(1).f_trace, dict(vars(record_function)), list(gc.callbacks)


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("at", [0, 2, 4, 8])
def test_an_exception_comes_through_and_the_hooks_go(kind, at):
    step, error, before = training(lambda model, x: model(x)), kind("the user's"), hooks()
    with pytest.raises(kind) as raised, torchtidy.profile() as prof:
        for index in range(12):
            step()
            if index == at:
                raise error
    assert raised.value is error
    assert hooks() == before
    assert not torch.autograd._profiler_enabled()
    assert prof.run().graph.named("linear")


@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("owner", "name"), [(recorder.Recorder, "on_module"), (kineto.KinetoSession, "end_step")]
)
def test_a_signal_that_lands_in_our_code_comes_through(kind, owner, name, monkeypatch):
    def handler(number, frame):
        raise kind

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        signal.raise_signal(signal.SIGUSR1)

    original, step, before = getattr(owner, name), training(lambda model, x: model(x)), hooks()
    monkeypatch.setattr(owner, name, interrupted)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind), torchtidy.profile() as prof:
            for _ in range(3):
                step()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert hooks() == before
    assert not torch.autograd._profiler_enabled()
    assert not any("debugger" in warning for warning in prof.run().warnings)


def test_an_op_that_raises_does_not_spoil_the_recording(capfd):
    def step():
        with pytest.raises(RuntimeError):
            torch.ones(2) @ torch.ones(3)
        torch.ones(2).sin()

    assert len(profiled(step, steps=2).run().graph.named("sin")) == 1
    assert capfd.readouterr().err == ""


def test_the_users_stderr_is_untouched(capfd):
    profiled(lambda: os.write(2, b"mine\n")).run()
    assert capfd.readouterr().err == "mine\n" * 12


def test_another_trace_function_sees_every_line():
    def step():
        x = torch.ones(2)
        return x * 3

    def lines_seen(loop):
        seen = []

        def tracer(frame, event, arg):
            if frame.f_code is step.__code__:
                seen.append((event, frame.f_lineno))
                return tracer

        before = sys.gettrace()
        sys.settrace(tracer)
        try:
            result = loop()
            assert sys.gettrace() is tracer
        finally:
            sys.settrace(before)
        return seen, result

    expected, _ = lines_seen(lambda: [step() for _ in range(12)])
    seen, prof = lines_seen(lambda: profiled(step))
    assert seen == expected
    assert prof.run().graph.named("mul")[0].site.statement.line == step.__code__.co_firstlineno + 2


def test_coverage_sees_lines_that_only_recorded_steps_run():
    def step(index):
        if index == 8:
            torch.ones(2).cos()
        return torch.ones(2).sin()

    def loop():
        with torchtidy.profile() as prof:
            for index in range(12):
                step(index)
                prof.step()
        return prof, sys._getframe().f_lineno

    measured = coverage.Coverage(data_file=None, include=__file__, config_file=False)
    measured.start()
    prof, last = loop()
    measured.stop()
    first = step.__code__.co_firstlineno
    assert {first + 2, last} <= set(measured.get_data().lines(__file__))
    assert prof.run().graph.named("sin")[0].site.statement.line == first + 3


def test_a_debugger_that_starts_in_a_recorded_step_is_left_in_place():
    def debugger(frame, event, arg):
        return None

    before = sys.gettrace()
    try:
        with torchtidy.profile() as prof:
            torch.ones(2)
            sys.settrace(debugger)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert any("debugger" in warning for warning in prof.run().warnings)


@pytest.mark.parametrize("order", ["around", "inside", "warming up"])
def test_another_profiler_is_named_and_keeps_its_data(order):
    schedule = (
        torch.profiler.schedule(wait=0, warmup=2, active=4, repeat=1) if order == "warming up" else None
    )
    theirs, ours = torch.profiler.profile(schedule=schedule), torchtidy.profile()
    outer, inner = (ours, theirs) if order == "inside" else (theirs, ours)
    with outer, inner:
        for _ in range(6):
            torch.ones(2).sin()
            theirs.step()
            ours.step()
    assert sum(event.name == "aten::sin" for event in theirs.events()) == (4 if schedule else 6)
    assert any("Another profiler" in warning for warning in ours.report().warnings)


@pytest.mark.parametrize("at", [0, 2, 4])
def test_the_outer_of_two_profiles_keeps_its_data(at):
    with torchtidy.profile() as outer:
        for index in range(12):
            if index == at:
                with torchtidy.profile() as inner:
                    pass
            torch.ones(2).sin()
            outer.step()
    assert_captured(outer.run())
    assert inner.run().warnings[0].startswith("Another profiler of torchtidy's")


def test_another_observer_is_named_and_keeps_its_data(tmp_path):
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "theirs.json"))
    observer.start()
    prof = profiled(lambda: torch.ones(2).sin())
    observer.unregister_callback()
    assert (tmp_path / "theirs.json").read_text().count('"name": "aten::sin"') == 12
    assert any("ExecutionTraceObserver" in warning for warning in prof.run().warnings)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (kineto.KinetoSession, "start"),
        (kineto.KinetoSession, "read"),
        (recorder.Recorder, "on_line"),
        (recorder.Recorder, "on_module"),
        (recorder.Introductions, "gradients"),
        (session.StepDetector, "_optimizer_stepped"),
    ],
)
def test_a_fault_of_ours_becomes_a_warning(owner, name, monkeypatch):
    def broken(*args, **kwargs):
        raise OSError("no space left")

    monkeypatch.setattr(owner, name, broken)
    step, before = training(lambda model, x: model(x)), hooks()
    with torchtidy.profile() as prof:
        losses = [step() for _ in range(4)]
    assert len(losses) == 4
    assert hooks() == before
    assert any("no space left" in warning for warning in prof.report(benchmark=False).warnings)


def test_a_huge_step_is_cut_off_with_a_note(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 1 << 20)
    x = torch.ones(2000)
    totals = []
    run = profiled(lambda: totals.append(sum([x[index] for index in range(2000)]))).run()
    assert totals == [2000] * 12
    assert 0 < len(run.graph.named("select")) < 1000
    assert len(run.trace.named("aten::select")) < 1000
    assert any("cut off" in warning for warning in run.warnings)


def test_python_without_ops_does_not_use_up_the_recording(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 8 << 20)

    def step():
        total = 0
        for number in range(20_000):
            total += number % 7
        return torch.ones(2).sin()

    run = profiled(step).run()
    assert_captured(run)
    assert run.graph.named("sin")[0].site.statement.line == step.__code__.co_firstlineno + 4


def test_a_library_that_runs_long_is_not_followed_to_its_end(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_LINES", 500)
    tracer, seen = sys.gettrace(), []

    def step():
        tabulate([[1.5]] * 200)
        seen.append(sys.gettrace() is tracer)
        torch.ones(2).sin()

    run = profiled(step, steps=6).run()
    assert all(seen[1:])
    assert len(run.trace.named("aten::sin")) == 3
    assert any("more Python" in warning for warning in run.warnings)


def test_pdb_steps_through_a_recorded_step_and_its_edits_hold():
    def step():
        scale = 2
        x = torch.ones(2) * scale
        return x.sum().item()

    def loop():
        with torchtidy.profile() as prof:
            totals = [step()]
        return prof, totals

    line = step.__code__.co_firstlineno + 2
    commands = f"break {__file__}:{line}\ncontinue\n!scale = 5\nnext\np x\ncontinue\n"
    shown, before = io.StringIO(), sys.gettrace()
    debugger = pdb.Pdb(stdin=io.StringIO(commands), stdout=shown, nosigint=True, readrc=False)
    try:
        prof, totals = debugger.runcall(loop)
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)
    assert totals == [10]
    assert "tensor([5., 5.])" in shown.getvalue()
    assert prof.run().graph.named("mul")[0].site.statement.line == line


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_still_compiles_a_range():
    def scripted(x):
        with record_function("inner"):
            return F.relu(x)

    with torchtidy.profile():
        assert torch.jit.script(scripted)(torch.ones(1)) == 1


def test_nothing_is_left_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    profiled(lambda: torch.ones(2), steps=2).run()
    assert list(tmp_path.glob("torchtidy*")) == []
