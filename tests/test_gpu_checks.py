"""The runner behind `make test-cuda`, on stand-ins for its checks."""

import json
import sys
import zipfile

from benchmarks.gpu import runner

CHECK = """\
import json, os, pathlib, sys, time
name, folder = sys.argv[1], pathlib.Path(sys.argv[2])
if name != "silent":
    row = {"figure": 1.5, "problems": ["too slow"] * (name == "objects")}
    (folder / "rows.jsonl").write_text(json.dumps(row) + "\\n")
    (folder / "trace.json").write_text("{}")
if name == "dies":
    os._exit(9)
if name == "hangs":
    time.sleep(600)
"""


def results_of(shares, out):
    passed = runner.run_checks([sys.executable, "-c", CHECK], shares, sum(shares.values()), out)
    return passed, json.loads((out / "results.json").read_text())


def test_it_goes_on_after_each_kind_of_failure_and_keeps_the_figures(tmp_path):
    passed, results = results_of(
        {"hangs": 1, "dies": 100, "objects": 100, "silent": 100, "fine": 100}, tmp_path
    )
    statuses = [check["status"] for check in results["checks"].values()]
    assert (passed, statuses) == (False, ["timed out", "failed", "failed", "failed", "passed"])
    assert results["checks"]["dies"]["rows"][0]["figure"] == 1.5
    assert "too slow" in (tmp_path / "summary.md").read_text()
    assert "dies/trace.json" in zipfile.ZipFile(tmp_path / "traces.zip").namelist()
    assert not results["simulated"]


def test_every_file_of_a_rehearsal_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(runner.simulated_gpu, "is_active", lambda: True)
    passed, results = results_of({"fine": 100}, tmp_path)
    assert passed and results["simulated"]
    assert all("SIMULATED GPU" in (tmp_path / name).read_text() for name in ("summary.md", "log.txt"))
    assert "SIMULATED.txt" in zipfile.ZipFile(tmp_path / "traces.zip").namelist()
