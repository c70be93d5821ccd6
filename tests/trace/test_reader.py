import sys

import pytest

import torchtidy
from tests.support.kineto import read, sample, span
from torchtidy.source.places import Frame
from torchtidy.trace.header import Device, Header
from torchtidy.trace.records import DEVICE_KEYS, HOST_KEYS

NODE = "autograd::engine::evaluate_function: "


def tree(event):
    return (event.name, [tree(child) for child in event.children]) if event.children else event.name


def forest(trace):
    return [tree(root) for root in trace.roots()]


def test_a_step_holds_its_ops_and_the_kernels_they_launched(tmp_path):
    trace = read(tmp_path, sample())
    assert forest(trace)[1] == ("ProfilerStep#1", [("aten::mm", ["cudaLaunchKernel"])])
    op = trace.named("aten::mm")[1]
    assert (op.start, op.duration, op.step, op.kind) == (4_458_676_537_010_125, 50_500, 1, "op")
    assert (op.shapes, op.dtypes, op.strides) == ([[4, 8], [8, 2]], ["float", "float"], [])
    [kernel] = op.device_work
    assert (kernel.launch.parent, kernel.device, kernel.stream, kernel.step) == (op, 0, 7, 1)
    assert trace.kernel_count == 3 and trace.has_shapes and trace.has_stacks


@pytest.mark.parametrize(("category", "keys"), [("cpu_op", HOST_KEYS), ("kernel", DEVICE_KEYS)])
def test_each_kept_argument_comes_back_under_its_own_name(tmp_path, category, keys):
    args = {key: [[number]] for number, key in enumerate(keys.values()) if key != "Input dims"}
    trace = read(tmp_path, [span("a", 1, 1, category) | {"args": {**args, "other": 1}}])
    assert [event.args for event in trace.events() + trace.device_events()] == [args]


def test_only_known_header_keys_are_kept(tmp_path):
    trace = read(tmp_path, {**sample(), "environment": {"TOKEN": "secret"}})
    devices = (Device(0, "A100"), Device(1, "A100"))
    assert trace.header == Header(devices, 3, 4, "nccl", 1_735_632_360_000_000_001)


@pytest.mark.parametrize(
    ("written", "nanoseconds"),
    [
        ("1712195495522769.305", 1712195495522769305),
        ('"1712195495522769.001"', 1712195495522769001),
        ("1717572148510864", 1717572148510864000),
        ("7776000000000.999", 7776000000000999),
        ("1.5e3", 1_500_000),
    ],
)
def test_times_are_exact(tmp_path, written, nanoseconds):
    text = f'[{{"ph": "X", "cat": "cpu_op", "name": "a", "pid": 1, "tid": 1, "ts": {written}, "dur": 0.007}}]'
    [event] = read(tmp_path, text).events()
    assert (event.start, event.end) == (nanoseconds, nanoseconds + 7)


def test_device_annotations_are_not_steps_and_syncs_are_not_work(tmp_path):
    events = [
        span("ProfilerStep#4", 10, 50, "user_annotation"),
        span("ProfilerStep#4", 20, 50, "gpu_user_annotation", 7, 0),
        span("Stream Sync", 20, 5, "cuda_sync", 7, 0),
    ]
    trace = read(tmp_path, events)
    assert (trace.steps, trace.device_events()) == ([(4, 10_000, 60_000)], [])


def test_ties_and_events_of_no_length(tmp_path):
    events = [
        span("cudaMalloc", 10, 5, "cuda_runtime"),
        span("aten::outer", 10, 5),
        span("aten::inner", 10, 5),
        span("aten::at_the_end", 15, 0),
        span("aten::later", 16, 2),
        span("aten::touching", 18, 2),
    ]
    assert forest(read(tmp_path, events)) == [
        ("aten::outer", [("aten::inner", ["cudaMalloc", "aten::at_the_end"])]),
        "aten::later",
        "aten::touching",
    ]


def test_an_op_left_running_does_not_swallow_the_next_step(tmp_path):
    events = [span("ProfilerStep#1", 10, 10), span("aten::stuck", 15, 50), span("ProfilerStep#2", 20, 10)]
    assert forest(read(tmp_path, events)) == [("ProfilerStep#1", ["aten::stuck"]), "ProfilerStep#2"]


def test_a_deep_tree_needs_no_recursion(tmp_path):
    depth = 5 * sys.getrecursionlimit()
    events = [span("aten::nested", 1 + level, 2 * (depth - level)) for level in range(depth)]
    events += [span(f"deep.py({n + 1}): f", 1 + n, 2 * (depth - n), "python_function") for n in range(depth)]
    trace = read(tmp_path, events)
    deepest = trace.event(depth - 1)
    assert len(list(deepest.ancestors())) == len(list(trace.event(0).descendants())) == depth - 1
    assert len(deepest.site.frames) == depth
    assert torchtidy.analyze(trace.source).to_dict()["warnings"] == []


def test_kernels_are_linked_by_correlation_and_not_by_external_id(tmp_path):
    events = [
        span("aten::wrong", 1, 5, External_id=9),
        span("aten::right", 10, 5, External_id=2),
        span("cudaGraphLaunch", 11, 1, "cuda_runtime", correlation=9, External_id=9),
        span("first", 20, 1, "kernel", 7, 0, correlation=9, External_id=9),
        span("second", 21, 1, "kernel", 7, 0, correlation=9, External_id=9),
        span("queued earlier", 2, 1, "kernel", 7, 0, correlation=2**64 - 1),
    ]
    trace = read(tmp_path, events)
    assert [[work.name for work in op.device_work] for op in trace.roots()] == [[], ["first", "second"]]
    assert trace.device_events()[0].launch is None


def test_a_call_filed_under_another_thread_id_joins_its_op(tmp_path):
    events = [
        span("aten::add", 10, 5, External_id=2),
        span("hipLaunchKernel", 11, 1, "cuda_runtime", tid=-8123, correlation=40, External_id=2),
    ]
    assert forest(read(tmp_path, events)) == [("aten::add", ["hipLaunchKernel"])]


def test_backward_belongs_to_the_last_op_with_its_number_on_its_own_thread(tmp_path):
    events = [
        span("train.py(3): forward", 1, 30, "python_function"),
        span("aten::no_grad_needed", 1, 2, Sequence_number=5, Fwd_thread_id=0),
        span("aten::linear", 10, 10, Sequence_number=5, Fwd_thread_id=0),
        span("aten::t", 11, 1, Sequence_number=5, Fwd_thread_id=0),
        span("aten::mm", 13, 5, Sequence_number=6, Fwd_thread_id=0),
        span(NODE + "MmBackward0", 40, 9, tid=2, Sequence_number=6, Fwd_thread_id=1),
        span("MmBackward0", 41, 7, tid=2, Sequence_number=6, Fwd_thread_id=1),
        span("aten::recomputed", 42, 1, tid=2, Sequence_number=5, Fwd_thread_id=0),
        span(NODE + "RecomputedBackward0", 44, 1, tid=2, Sequence_number=5, Fwd_thread_id=2),
        span(NODE + "TBackward0", 50, 5, tid=2, Sequence_number=5, Fwd_thread_id=1),
    ]
    trace = read(tmp_path, events)

    def backward(name):
        return [node.name.removeprefix(NODE) for node in trace.named(name)[0].backward]

    assert backward("aten::no_grad_needed") == []
    assert backward("aten::linear") == ["MmBackward0", "TBackward0"]
    assert backward("aten::recomputed") == ["RecomputedBackward0"]
    [inner] = trace.named("MmBackward0")
    assert (inner.forward.name, inner.site.statement) == ("aten::mm", Frame("train.py", 3, "forward"))


def test_backward_finds_its_thread_among_many_short_lived_ones(tmp_path):
    events = [span("aten::eval", 1 + n, 1, tid=500 + n, Sequence_number=9) for n in range(60)]
    for n in range(60):
        events += [
            span(f"aten::op{n}", 100 + 10 * n, 2, tid=400 - n, Sequence_number=0),
            span(f"{NODE}op{n}", 105 + 10 * n, 2, Sequence_number=0, Fwd_thread_id=n + 1),
        ]
    nodes = read(tmp_path, events).matching(NODE)
    assert [node.forward.name for node in nodes] == [f"aten::op{n}" for n in range(60)]


def test_frames_are_found_by_time_though_they_overlap_annotations(tmp_path):
    events = [
        span("train.py(1): main", 1, 100, "python_function"),
        span("torch/autograd/profiler.py(9): __enter__", 2, 3, "python_function"),
        span("block", 4, 50, "user_annotation"),
        span("nn.Module: Net_0", 10, 20, "python_function"),
        span("net.py(12): forward", 11, 18, "python_function"),
        span("<built-in method relu of type object at 0x7f>", 12, 5, "python_function"),
        span("aten::relu", 13, 2),
        span("aten::sum", 40, 2),
        span("aten::elsewhere", 13, 2, tid=2),
    ]
    trace = read(tmp_path, events)
    relu, total, elsewhere = (e.site for e in trace.matching("^aten::"))
    assert relu[:3] == ((Frame("net.py", 12, "forward"), Frame("train.py", 1, "main")), "Net_0", False)
    assert (total.frames, elsewhere.frames) == ((Frame("train.py", 1, "main"),), ())


def test_the_format_of_2021(tmp_path):
    stack = "torch/nn/functional.py(1753): linear;train.py(31): step;"
    events = [
        span("my block", 1, 50, "Operator", tid="25738"),
        span("aten::mm", 2, 9, "Operator", tid="25738", Input_dims=[[2, 3]], Call_stack=stack),
        span("cudaMemcpyAsync", 3, 1, "Runtime", tid="25738", correlation=1),
        span("Memcpy HtoD", 5, 1, "Memcpy", tid="stream 7", pid=1, correlation=1, bytes="640"),
    ]
    trace = read(tmp_path, {"computeProperties": [{"name": "V100", "major": 7}], "traceEvents": events})
    block, op, call = trace.events()
    assert (block.kind, op.kind, op.shapes) == ("annotation", "op", [[2, 3]])
    assert call.site.statement == Frame("train.py", 31, "step") and call.site.exact
    [copy] = op.device_work
    assert (copy.kind, copy.device, copy.stream, copy.bytes) == ("memcpy", 1, 7, 640)
    assert trace.header.devices[0].compute == (7, 0)


def test_masks_over_the_tree(tmp_path):
    events = [span("a", 1, 10), span("a", 2, 3), span("b", 3, 1), span("c", 11, 5), span("a", 12, 1)]
    host = read(tmp_path, events).host
    assert host.outermost(host.named("a")).tolist() == [True, False, False, False, True]
    assert host.within(host.named("a")).tolist() == [True, True, True, False, True]
    assert host.containing(host.named("b")).tolist() == [True, True, True, False, False]


def test_to_dataframe(tmp_path):
    frame = read(tmp_path, sample()).to_dataframe()
    kernels = frame[frame.kind == "kernel"]
    assert kernels.duration_ns.tolist() == [70_000] * 3
    assert frame.name[kernels.parent].tolist() == ["cudaLaunchKernel"] * 3
    assert frame.parent.isna().sum() == 3
