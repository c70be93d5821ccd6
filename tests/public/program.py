"""A program written against the first release, from its manual alone. It must never need an edit.

Run it in an empty folder.
"""

import contextlib
import io
import json
import runpy
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import torch

import torchtidy

SLUGS = """allocator-churn anomaly-mode conv-bias-before-norm data-parallel exposed-communication
extra-cuda-copy float64-compute for-loop-indexing fp32-matmul graph-breaks growing-cat hand-written-kernel
host-sync launch-bound layout-conversion misaligned-matmul needless-materialization no-mixed-precision
pageable-copy per-chunk-ops per-parameter-loop per-row-dataloader per-step-cleanup rebuilt-constant
recompilation redundant-allreduce repeated-computation scalar-reads sibling-linears single-tensor-optimizer
split-cat straggler sync-dataloader tensor-from-list unused-gradients zero-grad-fill"""
PASSES = """create-on-device hoist-cat avoid-materialization split-cat batch-linears batch-chunk-ops
vectorize-loop fuse-native reuse-results"""
REPORT_KEYS = """schema_version torchtidy_version step_time_s steps kernels source device findings minor
total_saving_s skipped warnings breakdown ranks step_view manuals"""
FINDING_KEYS = """pattern title message fix safety evidence estimate file line function module line_is_exact
user_file user_line source count cost_s saving_s saving_range_s basis speedup fix_pass pass_saving_s pass_note
graph_before graph_after benchmark bench_command subgraph spans ranks"""
SETTINGS = {"select": ["split-cat"], "ignore": ["host-sync"], "threshold": 0}

x = torch.randn(256, 1024, requires_grad=True)


def rejoined(x):
    return torch.cat(x.chunk(16, dim=1), dim=1).sum()


def silu(x):
    return x * torch.sigmoid(x)


def has(owner, names):
    for name in names.split():
        getattr(owner, name)


def command(line):
    sys.argv = ["torchtidy", *line.split()]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("torchtidy", run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0, printed.getvalue()


class Sums(torchtidy.Pattern):
    """A sum."""

    slug, title, safety, fix_pass = "sums", "Sums", "close", None
    explains = covers = ("growing-cat",)

    def check(self, run):
        has(run, "step_time_s step_count")
        has(run.trace, "matching roots event device_events steps to_dataframe")
        events = run.trace.named("aten::sum")
        has(events[0], "name start duration shapes dtypes parent children backward device_work")
        has(events[0], "ancestors descendants")
        graph = run.dataflow()
        (op,) = graph.named("sum")
        has(op, "name args inputs outputs output writes phase site")
        has(op.output, "shape stride dtype device numel requires_grad producer users")
        assert op in graph.ops and op.output in graph.aliases(op.output)
        assert not graph.writers(op.output, op, None)
        yield torchtidy.Match(
            message="m", fix="f", ops=[op], events=events, count=2, modelled_s=1e-6, basis="b"
        )
        assert torchtidy.Match(message="m", fix="f", trial="less_work", details=[op]).details == [op]


class Never(torchtidy.Pattern):
    slug, title = "never", "Never"

    def check(self, run):
        raise torchtidy.Skip("why")


def live():
    with torchtidy.profile(skip=1, select=["split-cat", "sums", "never"], ignore=[], threshold=0) as prof:
        for _ in range(13):
            rejoined(x).backward()
            prof.step()
    report = prof.report(benchmark=True, budget_s=5)
    found = {finding.pattern: finding for finding in report.findings + report.minor}
    assert isinstance(found["sums"], torchtidy.Finding), report.warnings
    assert (found["sums"].count, found["sums"].basis, found["sums"].safety) == (2, "b", "close")
    assert (found["split-cat"].function, found["split-cat"].fix_pass) == ("rejoined", "split-cat")
    assert [(each.pattern, each.reason) for each in report.skipped] == [("never", "why")]
    has(report, "warnings step_time_s total_saving_s steps kernels")
    has(found["split-cat"], FINDING_KEYS)
    data = report.to_dict()
    assert data["schema_version"] == 1 and set(data) >= set(REPORT_KEYS.split())
    assert set(data["findings"][0]) >= set(FINDING_KEYS.split())
    assert len(report.to_dataframe(minor=True)) == 2 and "split-cat" in str(report)
    for suffix in ("json", "html", "md", "sarif"):
        report.save(f"report.{suffix}")
    report.redacted().save("shared.json")
    report.export_trace("marked.json.gz")
    assert torchtidy.Report.load("report.json").to_dict() == data
    torchtidy.report_all_anti_patterns(prof, False, False, ".")
    (entries,) = json.loads(Path("torchtidy_report.json").read_text()).values()
    assert set(entries[0]) == {"line_number", "name", "url", "message"}


def traces():
    handler = torchtidy.trace_handler("handled.json", show=False, **SETTINGS)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=handler, record_shapes=True) as prof:
        for _ in range(4):
            rejoined(x)
            prof.step()
    assert torchtidy.Report.load("handled.json").steps == 3
    with torch.profiler.profile(record_shapes=True) as prof:
        rejoined(x)
    torchtidy.analyze(prof, **SETTINGS)
    prof.export_chrome_trace("trace.json")
    assert len(torchtidy.read_trace("trace.json", progress=False).named("aten::cat")) == 1
    assert torchtidy.analyze("trace.json", select=SLUGS.split(), scheduler=None).kernels == 0
    try:
        torchtidy.analyze("missing.json")
    except torchtidy.TorchtidyError as error:
        assert "missing.json" in str(error)
    else:
        raise AssertionError("a missing file was read")


def rewriting():
    options = {"exact": False, "disable": ["split-cat"], "allow_random": False}
    result = torchtidy.rewrite(torch.fx.symbolic_trace(silu), [x], only=PASSES.split(), **options)
    assert result.modified and "silu" in result.graph_module.code and result.declined == []
    has(result.applied[0], "name file line detail")
    fast = torchtidy.optimize(silu, backend=None, dynamic=None, **options)
    torch.testing.assert_close(fast(x), silu(x))
    has(fast.rewrites, "applied declined graph_breaks graphs")
    torch.testing.assert_close(torch.compile(silu, backend="torchtidy", options=options)(x), silu(x))
    assert len(torchtidy.bench("split-cat", device="cpu", compile=False, shapes="report.json").to_dataframe())


def commands():
    listed = command("explain")[1]
    assert all(name in listed for name in (*SLUGS.split(), *PASSES.split()))
    assert command("--version")[1].split()[-1] == torchtidy.__version__
    options = "--select split-cat --ignore host-sync --threshold 5% --fail-above 90% --baseline report.json"
    assert command(f"analyze {options} --redact --export-trace m.json -o a.json trace.json")[0] == 0
    assert command("diff report.json report.json")[0] == 0
    assert command("analyze missing.json")[0] == 2
    flags = {
        "run": "-m --steps --skip --no-benchmark -o --export-trace --redact --select --fail-above --baseline",
        "bench": "--device --compile --shapes -o",
        "analyze": "--scheduler",
    }
    for name, expected in flags.items():
        assert all(flag in command(f"{name} --help")[1] for flag in expected.split())
    assert entry_points(group="console_scripts")["torchtidy"].load()


def callbacks():
    for framework in ("lightning", "transformers"):
        module = f"torchtidy.integrations.{framework}"
        assert find_spec(module)
        if find_spec(framework):
            kind = __import__(module, fromlist=["TorchtidyCallback"]).TorchtidyCallback
            assert kind("c.html", skip=1, benchmark=False, show=False, **SETTINGS).report is None


for part in (live, traces, rewriting, commands, callbacks):
    part()
