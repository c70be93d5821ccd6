import json

import pytest

from tests.support.shared import TRACES, shared_trace
from torchtidy.model.run import Run
from torchtidy.pipeline.flow import build_report
from torchtidy.rules.settings import Settings
from torchtidy.trace.columns import KERNEL
from torchtidy.trace.reader import read_trace

FACTS = json.loads((TRACES / "facts.json").read_text())["traces"] if TRACES.exists() else {"absent": {}}


@pytest.mark.parametrize("file", FACTS)
def test_counts_agree_with_an_independent_count(file):
    trace, facts = read_trace(shared_trace(file.removesuffix(".json.gz"))), FACTS[file]
    host, device = trace.host, trace.device
    assert (trace.kernel_count, len(trace.steps)) == (facts["kernels"], facts["profiler_steps"])
    assert device.duration[device.kind == KERNEL].sum() == facts["kernel_ns"]
    assert (device.launch < 0).sum() == facts["glitches"]["device_events_without_launch"]
    assert host.outermost(host.named("aten::item", "aten::_local_scalar_dense")).sum() == facts["item_calls"]
    assert (trace.has_shapes, trace.warnings) == (facts["has_shapes"], [])

    report = build_report(Run(trace), Settings.load(None, None, None)).to_dict()
    assert (report["kernels"], report["steps"]) == (facts["kernels"], facts["profiler_steps"])
    assert not [warning for warning in report["warnings"] if "failed" in warning or "could not" in warning]


def test_kernels_reach_their_op_and_its_function_where_external_ids_mislead():
    trace = read_trace(shared_trace("a100-switch-moe"))
    matmuls = trace.device_events(trace.device.matching("sgemm"))
    assert {kernel.launch.parent.name for kernel in matmuls} <= {"aten::mm", "aten::addmm", "aten::bmm"}
    assert {op.site.statement[:2] for op in trace.named("aten::item")} == {
        ("switch_transformers/model.py", 143)
    }


@pytest.mark.parametrize("name", ["legacy-tiny-train", "mi250-toy-train", "dlrm-8gpu-rank0"])
def test_backward_nodes_reach_the_op_of_their_name(name):
    nodes = read_trace(shared_trace(name)).matching(r"(?:Addmm|Mm|Relu)Backward0?$")
    assert nodes and all(
        node.forward.name.removeprefix("aten::").strip("_") in node.name.lower() for node in nodes
    )
