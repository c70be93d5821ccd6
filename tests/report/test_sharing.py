"""Redacted reports, and traces for Perfetto."""

import gzip
import json

import pytest

import torchtidy
from tests.support.reports import FILE, STATEMENT, finding, full_summary, starved_job, summary
from tests.support.shared import shared_trace
from torchtidy import Report, TorchtidyError


@pytest.mark.parametrize("suffix", [".html", ".md", ".json", ".sarif"])
def test_a_redacted_report_has_no_source_and_no_absolute_path(tmp_path, suffix):
    private = full_summary()
    private.source = "/data/secret/run.json"
    private.warnings = ["Could not read /mnt/secret/rank3.json: cut short."]
    first = private.findings[0]
    first.user_file, first.user_line = r"C:\Users\secret\train.py", 3
    first.fix = f"# instead of {STATEMENT}\njoined = x"
    first.message = f"`{STATEMENT}` in {FILE} copies."
    first.bench_command = "torchtidy bench --report '/tmp/secret/report.json'"
    report = Report(private)
    for name, version in (("whole", report), ("shared", report.redacted())):
        version.save(tmp_path / f"{name}{suffix}")
    whole, shared = ((tmp_path / f"{name}{suffix}").read_text() for name in ("whole", "shared"))
    for private_text in ("secret", "torch.cat(pieces"):
        assert private_text in whole
        assert private_text not in shared
    assert "model.py" in shared
    assert "rank3.json" in shared


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see {cwd}/nets/a.py:3", "see nets/a.py:3"),
        ("in /env/lib/site-packages/timm/a.py", "in timm/a.py"),
        ("from '/home/a b/data/x.json' and ~/y/z.json", "from 'x.json' and z.json"),
        (r"at C:\Users\me\a.py or \\server\share\b.py", "at a.py or b.py"),
        ("file:///home/me/a.py", "a.py"),
        ("y = (a + b)/c / d // 2  # NCHW/NHWC, 3 GB/s", "y = (a + b)/c / d // 2  # NCHW/NHWC, 3 GB/s"),
    ],
)
def test_paths_are_cut_short_and_other_slashes_stay(tmp_path, monkeypatch, text, expected):
    monkeypatch.chdir(tmp_path)
    assert Report(summary(warnings=[text.format(cwd=tmp_path)])).redacted().warnings == [expected]


def test_redacting_keeps_the_figures_and_the_original():
    report = Report(full_summary())
    assert report.redacted().to_dataframe()["saving_s"].tolist() == [0.02, 0.01]
    assert report.findings[0].source


@pytest.fixture
def analysed(tmp_path):
    job = starved_job(file="/home/secret/train.py")
    job.header |= {"host_name": "private-host", "env": {"TOKEN": "private-token"}}
    return torchtidy.analyze(job.save(tmp_path / "trace.json"), select="sync-dataloader")


def marks_in(events):
    return [event for event in events if event.get("cat") == "torchtidy"]


def test_the_exported_trace_marks_the_findings_work(analysed, tmp_path):
    analysed.export_trace(tmp_path / "marked.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "marked.json.gz").read_bytes()))["traceEvents"]
    fetches = [event for event in events if "DataLoader" in event["name"]]
    assert len(fetches) == 3
    assert [(it["ts"], it["dur"]) for it in marks_in(events)] == [(it["ts"], it["dur"]) for it in fetches]
    assert {it["name"] for it in marks_in(events)} == {"sync-dataloader /home/secret/train.py:12"}
    assert {it["args"]["torchtidy"] for it in fetches} == {"sync-dataloader"}
    again = torchtidy.analyze(tmp_path / "marked.json.gz")
    assert (again.kernels, again.steps, again.step_time_s) == (12, 3, analysed.step_time_s)


def test_no_output_echoes_the_header(analysed, tmp_path):
    outputs = [tmp_path / f"out{suffix}" for suffix in (".html", ".md", ".json", ".sarif", ".trace")]
    for path in outputs[:-1]:
        analysed.save(path)
    analysed.export_trace(outputs[-1])
    assert not [path for path in outputs if "private-" in path.read_text(encoding="utf-8")]


def test_a_redacted_trace_has_no_absolute_path(analysed, tmp_path):
    analysed.redacted().export_trace(tmp_path / "marked.json")
    text = (tmp_path / "marked.json").read_text()
    assert "train.py(12): train" in text
    assert "secret" not in text


def test_a_loaded_report_exports_the_step_that_it_holds(tmp_path):
    Report(full_summary()).export_trace(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "step"] == ["forward", "backward"]
    assert [(it["ts"], it["dur"]) for it in marks_in(events)] == [pytest.approx((10_000, 20_000))] * 3
    with pytest.raises(TorchtidyError, match="no timeline"):
        Report(summary(finding())).export_trace(tmp_path / "none.json")


def dropped_by_perfetto(path):
    """The slices that begin inside another of their track, and end after it."""
    slices = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    spans = [(it["pid"], it["tid"], round(it["ts"] * 1e3), -round(it["dur"] * 1e3)) for it in slices]
    open_ends, dropped = {}, []
    for process, track, start, minus_length in sorted(spans):
        ends = open_ends[process, track] = [end for end in open_ends.get((process, track), []) if end > start]
        (dropped if ends and start - minus_length > ends[-1] else ends).append(start - minus_length)
    return dropped


def test_kernels_that_overlap_on_one_stream_are_all_shown(tmp_path):
    job = starved_job()
    for event in job.events:
        if event.get("cat") == "kernel":
            event["dur"] *= 2.5
    torchtidy.analyze(job.save(tmp_path / "trace.json")).export_trace(tmp_path / "marked.json")
    assert not dropped_by_perfetto(tmp_path / "marked.json")
    assert torchtidy.analyze(tmp_path / "marked.json").kernels == 12


def test_a_real_cuda_graph_loses_no_kernel_in_perfetto(tmp_path):
    report = torchtidy.analyze(shared_trace("rtx3060-cudagraph-train.json.gz"))
    report.export_trace(tmp_path / "marked.json")
    assert not dropped_by_perfetto(tmp_path / "marked.json")
    assert torchtidy.analyze(tmp_path / "marked.json").kernels == report.kernels
