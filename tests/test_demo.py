import runpy
from pathlib import Path

import torch

import torchtidy
from tests.support.live import matches
from torchtidy.cli import main

DEMO = Path(__file__).parent.parent / "examples" / "train_demo.py"


def test_both_habits_are_found_at_their_lines_and_measured(tmp_path):
    assert main(["run", "--steps", "12", "-o", str(tmp_path / "report.json"), str(DEMO)]) == 0
    report = torchtidy.Report.load(tmp_path / "report.json")
    found = {finding.pattern: finding for finding in report.findings + report.minor}
    lines = DEMO.read_text().splitlines()
    assert "[:, moment]" in lines[found["for-loop-indexing"].line - 1]
    assert "per_sensor" in lines[found["split-cat"].line - 1]
    assert "decay.unbind(1)" in found["for-loop-indexing"].fix
    assert found["for-loop-indexing"].estimate == found["split-cat"].estimate == "measured"


def test_optimize_rewrites_both_and_keeps_the_losses():
    training, models = runpy.run_path(str(DEMO))["training"], []

    def optimized(model):
        models.append(torchtidy.optimize(model))
        return models[0]

    torch.testing.assert_close(
        torch.tensor(list(training(optimized, 4))), torch.tensor(list(training(steps=4)))
    )
    assert {entry.name for entry in models[0].rewrites.applied} == {"split-cat", "vectorize-loop"}


def test_a_modelled_saving_is_no_more_than_the_loop_took(monkeypatch):
    monkeypatch.setattr("torchtidy.patterns.batching.for_loop_indexing.overhead_s", lambda ops, graph: 1000.0)
    losses = runpy.run_path(str(DEMO))["training"]()
    ((_, match),) = matches(lambda: next(losses), "for-loop-indexing")
    assert 0 < match.modelled_s < 100
