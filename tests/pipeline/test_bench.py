import json

import pytest
import torch

import torchtidy
from tests.support.live import profiled
from tests.support.trace_builder import TraceBuilder
from torchtidy.cli import main
from torchtidy.fx.registry import passes
from torchtidy.pipeline import bench as bench_module
from torchtidy.report.benchmarks import Kernel


@pytest.fixture
def smallest_cases(monkeypatch):
    monkeypatch.setattr(bench_module, "_TIMING_S", 0)
    for each in passes().values():
        monkeypatch.setattr(each, "cases", lambda cases=each.cases: cases()[:1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", passes())
def test_every_pass_has_a_benchmark_that_runs_and_agrees(name, device, smallest_cases):
    (result,) = torchtidy.bench(name, device=device).results
    if name == "create-on-device" and device == "cpu":
        assert "copies 0 bytes instead of" in result.note
    else:
        assert result.check in ("exact", "close", "rounding"), result.note
        assert result.eager.total_s > 0 and result.rewritten.ops > 0
        assert bool(result.eager.kernels) == (device == "cuda")


def test_every_output_names_the_hardware(smallest_cases, tmp_path):
    benchmarks = torchtidy.bench("hoist-cat")
    for suffix in ("md", "json"):
        benchmarks.save(tmp_path / f"bench.{suffix}")
    stored = json.loads((tmp_path / "bench.json").read_text())
    row = benchmarks.to_dataframe().iloc[0]
    assert stored["hardware"] == row["hardware"] == benchmarks.hardware
    assert "thread" in (tmp_path / "bench.md").read_text() and benchmarks.hardware in str(benchmarks)
    assert stored["results"][0]["eager"]["copied_bytes"] == row["eager_copied_bytes"]
    assert row["rewritten_copied_bytes"] < row["eager_copied_bytes"]


def test_a_saved_report_gives_the_shapes(tmp_path):
    x = torch.randn(32, 256)
    profiled(lambda: torch.cat(x.sin().split(2, 1), 1).cos()).report().save(tmp_path / "report.json")
    (result,) = torchtidy.bench("split-cat", shapes=tmp_path / "report.json").results
    assert result.case.startswith("test_bench.py:") and result.check == "exact"
    assert (result.eager.copied_bytes, result.rewritten.copied_bytes) == (x.nbytes, 0)


def test_kernels_are_listed_by_name_with_their_times():
    job = TraceBuilder()
    for kernel, us in (("copy", 2), ("gemm", 30), ("copy", 4)):
        job.op("aten::op", kernel=kernel, device_us=us)
    assert bench_module.kernels_in(job.trace()) == [Kernel("gemm", 1, 30e-6), Kernel("copy", 2, 6e-6)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "cuda:99"], "cannot run on cuda:99"),
        (["--device", "gpu"], "is not a device"),
        (["splitcat"], "did you mean 'split-cat'"),
        (["split-cat", "--shapes", "eNcut"], "damaged"),
        (["--shapes", "absent.json"], "does not exist"),
        (["-o", "bench.txt"], ".md or .json"),
    ],
)
def test_bad_usage_is_one_line(arguments, cause, capsys):
    assert main(["bench", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
