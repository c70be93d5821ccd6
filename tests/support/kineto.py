"""Traces written event by event, and a way to tell whether two were read alike."""

import json

from torchtidy.trace.reader import read_trace


def span(name, ts, dur, cat="cpu_op", tid=1, pid=10, **args):
    """Underscores in an argument's name stand for spaces."""
    args = {key.replace("_", " "): value for key, value in args.items()}
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def sample():
    """A small trace with one of everything."""
    events = [{"name": "process_name", "ph": "M", "pid": 10, "tid": 0, "args": {"name": "python"}}]
    for step in range(3):
        at = 4_458_676_536_000.125 + 1000 * step
        events += [
            span(f"ProfilerStep#{step}", at, 900, "user_annotation"),
            span("données/train.py(7): step", at + 1, 800, "python_function"),
            span("aten::mm", at + 10, 50.5, Input_Dims=[[4, 8], [8, 2]], Input_type=["float", "float"]),
            span("cudaLaunchKernel", at + 20, 5, "cuda_runtime", correlation=step),
            span("gemm<{lambda()#1}, {", at + 30, 70, "kernel", 7, 0, correlation=step, grid=[1, 2, 3]),
            {"ph": "f", "id": step, "pid": 0, "tid": 7, "ts": at + 30, "cat": "ac2g", "name": "ac2g"},
        ]
    return {
        "schemaVersion": 1,
        "deviceProperties": [{"id": 0, "name": "A100"}, {"id": 1, "name": "A100"}],
        "distributedInfo": {"backend": "nccl", "rank": 3, "world_size": 4},
        "baseTimeNanoseconds": 1_735_632_360_000_000_001,
        "traceEvents": events,
        "traceName": "sample.json",
    }


def read(folder, content, name="trace.json"):
    """`content` is bytes, text, or something to write as JSON."""
    if not isinstance(content, (bytes, str)):
        content = json.dumps(content)
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path)


def contents(trace):
    host = [
        (e.name, e.kind, e.start, e.end, e.parent and e.parent.row, e.step, e.shapes, e.dtypes, e.site)
        for e in trace.events()
    ]
    device = [(e.name, e.start, e.end, e.stream, e.launch and e.launch.row) for e in trace.device_events()]
    return host, device, trace.steps
