"""The stored results of the pass benchmarks: what is shown, and what may be stored."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.pass_results import add_gpu_times
from torchtidy.cli import main
from torchtidy.fx.registry import passes
from torchtidy.report import catalog, pass_results
from torchtidy.report.pass_results import Figures, PassResults, Series, case_key

CASES = passes()["split-cat"].cases()


@pytest.fixture
def stored(monkeypatch):
    def series(hardware, before, after):
        return Series(hardware, "2.0", {case_key(CASES[0]): Figures(before, after)})

    results = {"split-cat": PassResults(series("Some CPU", 4e-3, 1e-3), series("simulated GPU", 1200, 3))}
    monkeypatch.setattr(pass_results, "load", lambda: results)
    return results


def gpu_run(folder, *, simulated):
    row = {"pass": "split-cat", "case": case_key(CASES[0]), "before_s": 6e-5, "after_s": 2e-5, "problems": []}
    checks = {"device": {"rows": [{"card": "Some Card", "torch": "2.11.0+cu130"}]}, "passes": {"rows": [row]}}
    (folder / "results.json").write_text(json.dumps({"simulated": simulated, "checks": checks}))
    return folder


@pytest.mark.parametrize("name", [name for name, it in passes().items() if "torchtidy." in it.__module__])
def test_every_case_has_its_results(name):
    results = pass_results.load().get(name, PassResults())
    for series in (results.cpu, results.kernels):
        assert series and set(series.cases) == set(map(case_key, passes()[name].cases())), (
            f"run: make pass-results PASSES={name}"
        )
    assert any(figures.after is not None for figures in results.kernels.cases.values())
    assert results.gpu is None or "simulated" not in results.gpu.hardware.lower()


def test_explain_shows_times_with_their_hardware_and_labels_the_counts(stored, capsys):
    assert main(["explain", "split-cat"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "4.00 ms → 1.00 ms (4.00x) 1,200 → 3" in text
    assert "Some CPU" in text and "counts from a simulated GPU" in text and "GPU time" not in text


def test_a_card_adds_its_times_under_its_name(stored, tmp_path):
    add_gpu_times(stored, ["split-cat"], gpu_run(tmp_path, simulated=False))
    entry = catalog.describe_pass(passes()["split-cat"])
    assert (entry.headers[-1], entry.cases[0][-1]) == ("GPU time", "60.0 µs → 20.0 µs (3.00x)")
    assert "Some Card (torch 2.11.0)" in entry.sources


def test_simulated_times_are_never_stored(stored, tmp_path):
    with pytest.raises(SystemExit, match="simulated GPU"):
        add_gpu_times(stored, ["split-cat"], gpu_run(tmp_path, simulated=True))
    assert stored["split-cat"].gpu is None


@pytest.mark.parametrize(
    ("name", "case"), [("someone-elses", CASES[0]), ("split-cat", replace(CASES[0], shapes=((7, 7),)))]
)
def test_another_pass_or_a_changed_case_is_listed_without_results(stored, name, case):
    entry = catalog.describe_pass(
        SimpleNamespace(name=name, safety="exact", manual=str, cases=lambda: [case])
    )
    assert entry.headers == ["Case", "Inputs", "Timed"] and entry.cases[0][0] == case.name
    assert "No results" in entry.sources
