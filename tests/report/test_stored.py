import gzip
import json

import numpy as np
import pytest

from tests.support.reports import finding, full_summary, summary
from torchtidy import Report, TorchtidyError
from torchtidy.cli import main
from torchtidy.report.report import summary_of


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "report.json"
    Report(full_summary()).save(path)
    return path


def test_a_saved_report_loads_as_it_was(saved):
    loaded = Report.load(saved)
    assert summary_of(loaded) == full_summary()
    assert loaded.to_dict() == json.loads(saved.read_text())


def test_the_promised_keys_are_there():
    data = Report(full_summary()).to_dict()
    assert data["schema_version"] == 1
    assert {"step_time_s", "steps", "kernels", "findings", "minor", "skipped", "warnings"} <= set(data)
    assert set(data["skipped"][0]) == {"pattern", "reason"}
    keys = {
        "pattern",
        "file",
        "line",
        "evidence",
        "saving_s",
        "speedup",
        "pass_saving_s",
        "estimate",
        "fix_pass",
    }
    assert keys <= set(data["minor"][0])
    assert data["minor"][0]["fix_pass"] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_report_that_windows_saved_again_loads(saved, encoding):
    saved.write_bytes(saved.read_text().replace("\n", "\r\n").encode(encoding))
    assert summary_of(Report.load(saved)) == full_summary()


def test_keys_that_a_later_release_adds_are_ignored(saved):
    data = json.loads(saved.read_text())
    data["later"] = data["findings"][0]["later"] = 1
    saved.write_text(json.dumps(data))
    assert summary_of(Report.load(saved)) == full_summary()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<!doctype html>", "not a report in JSON"),
        (b"[" * 100_000, "not a report in JSON"),
        (b"[1, 2]", "not a torchtidy report"),
        (b'{"schema_version": true}', "not a torchtidy report"),
        (b'{"schema_version": 2, "all": "new"}', "version 2, newer .* upgrade torchtidy"),
        (b'{"traceEvents": []}', "is a trace"),
        (gzip.compress(b'{"traceEvents": []}'), "is compressed"),
        (b'{"version": "2.1.0", "runs": []}', "is SARIF"),
        (b'{"schema_version": 1, "step_time_s": 0.', "damaged report"),
        (b'{"schema_version": 1, "step_time_s": NaN, "steps": 1, "kernels": 0}', "damaged report.*NaN"),
        (b'{"schema_version": 1, "step_time_s": "long", "steps": 1, "kernels": 0}', "damaged.*step_time_s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_file_is_named_for_what_it_is(tmp_path, content, cause):
    path = tmp_path / "other.json"
    path.write_bytes(content)
    with pytest.raises(TorchtidyError, match=f"other.json.*{cause}"):
        Report.load(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TorchtidyError, match=r"cannot read .*gone\.json"):
        Report.load(tmp_path / "gone.json")


@pytest.mark.parametrize("suffix", [".json", ".sarif", ".html", ".md"])
def test_numpy_figures_and_undecodable_paths_can_be_saved(tmp_path, suffix):
    odd = finding(saving_s=np.float32(0.25), count=np.int64(3), line=np.int32(20), file="caf\udce9.py")
    Report(summary(odd, step_time_s=np.float64(1))).save(tmp_path / f"report{suffix}")
    assert "caf" in (tmp_path / f"report{suffix}").read_text(encoding="utf-8")


def test_an_unknown_suffix_writes_nothing(tmp_path):
    with pytest.raises(TorchtidyError, match=r"\.html, \.md, \.json, \.sarif"):
        Report(summary()).save(tmp_path / "report.pdf")
    assert not list(tmp_path.iterdir())


def test_the_dataframe_has_a_row_per_finding():
    report = Report(full_summary())
    assert report.to_dataframe()[["pattern", "line", "saving_s"]].values.tolist() == [
        ["split-cat", 20, 0.02],
        ["host-sync", 7, 0.01],
    ]
    assert len(report.to_dataframe(minor=True)) == 3
    assert list(Report(summary()).to_dataframe()) == list(report.to_dataframe())


def edited(path, **changed):
    data = json.loads(path.read_text())
    for key, value in changed.items():
        (data if key in data else data["findings"][0])[key] = value
    path.write_text(json.dumps(data).replace('"infinite"', "1e999"))
    return path


def test_the_command_for_pasting_is_built_from_the_other_fields(saved):
    report = Report.load(edited(saved, bench_command="torchtidy bench; echo theirs", subgraph="eNo-a_b"))
    assert report.findings[0].bench_command == "torchtidy bench split-cat --device cuda --shapes eNo-a_b"
    assert Report.load(edited(saved, fix_pass=None)).findings[0].bench_command is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("step_time_s", -1),
        ("step_time_s", "infinite"),
        ("step_time_s", 1e-320),
        ("steps", 10**400),
        ("saving_s", -0.5),
        ("fix_pass", "split-cat; echo theirs"),
        ("fix_pass", "--output=notes.md"),
        ("subgraph", "eNo $(echo theirs)"),
        ("subgraph", "eNo\n"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_impossible_field_is_named_and_is_not_the_gates_exit_code(saved, key, value, capsys):
    assert main(["diff", str(edited(saved, **{key: value})), str(saved)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "damaged report" in line and key in line
