import random
import shlex

import pytest
import torch
import torch.nn.functional as F

from tests.support.live import findings, profiled
from tests.support.own_patterns import match, own_pattern
from torchtidy.cli import main
from torchtidy.estimate import measure, replay
from torchtidy.estimate.agreement import Disagreement, agreement
from torchtidy.estimate.recipe import Recipe
from torchtidy.estimate.subgraph import harness_of, module_of
from torchtidy.measure.footprint import footprint
from torchtidy.measure.harness import Harness
from torchtidy.measure.trial import Trial


def round_trip(device="cpu"):
    weight = torch.randn(64, 512, device=device, requires_grad=True)

    def step():
        weight.grad = None
        torch.cat((weight * 2).split(4, dim=1), dim=1).sin().sum().backward()

    return step, weight


def recipe_of(step):
    graph = profiled(step).run().graph
    return Recipe.of([op for op in graph.ops if op.phase == "forward"], graph, {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_finding_is_checked_timed_and_linked_to_its_benchmark(device, capsys):
    (finding,) = findings(round_trip(device)[0], benchmark=True, select="split-cat")
    assert (finding.estimate, finding.fix_pass, finding.benchmark.checked) == ("measured", "split-cat", True)
    assert finding.benchmark.on_cuda == (device == "cuda")
    assert finding.saving_range_s[0] <= finding.saving_s == finding.pass_saving_s <= finding.saving_range_s[1]
    assert finding.benchmark.ops_after < finding.benchmark.ops_before
    assert "cat(" in finding.graph_before and "cat(" not in finding.graph_after
    assert main(shlex.split(finding.bench_command.replace("--device cuda", f"--device {device}"))[1:]) == 0
    assert "rewritten" in capsys.readouterr().out


def test_replay_leaves_the_run_as_it_was():
    step, weight = round_trip()
    prof = profiled(step, select="split-cat")

    def state():
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_num_threads()
        return weight.tolist(), weight.grad.tolist(), torch.get_rng_state().tolist(), random.getstate(), modes

    with torch.inference_mode(), torch.autocast("cpu"):
        before = state()
        report = prof.report()
        assert state() == before
    assert (report.findings + report.minor)[0].estimate == "measured"


def test_without_time_or_memory_the_saving_is_a_bound(monkeypatch):
    prof = profiled(round_trip()[0], select="split-cat")
    (finding,) = prof.report(budget_s=0).findings
    assert (finding.estimate, finding.pass_saving_s) == ("upper-bound", None) and "budget" in finding.basis
    monkeypatch.setattr(replay, "free_bytes", lambda device: 1000)
    (finding,) = prof.report(budget_s=30).findings
    assert finding.estimate == "upper-bound" and "MiB are free" in finding.basis


@pytest.mark.parametrize(("after_s", "kept"), [(0.5, True), (1.0, False), (2.0, False)])
def test_a_fix_that_measures_no_faster_is_not_recommended(monkeypatch, after_s, kept):
    trial = Trial(before=lambda: 1.0, after=lambda: after_s, device="cpu", basis="scripted")
    monkeypatch.setattr(measure, "timer_for", lambda device: lambda function, calls: function())
    with own_pattern(
        "edit",
        lambda run: [match(ops=run.graph.named("cat", "split"), trial=lambda run, match: trial)],
    ):
        assert bool(findings(round_trip()[0], benchmark=True, select="edit")) == kept


def test_where_the_pass_declines_the_finding_says_why_and_keeps_its_estimate():
    with own_pattern("odd", lambda run: [match(ops=run.graph.named("split"))], fix_pass="hoist-cat"):
        (finding,) = findings(round_trip()[0], benchmark=True, select="odd")
    assert finding.pass_note.startswith("the pass declined") and finding.pass_saving_s is None
    assert finding.estimate == "upper-bound" and finding.saving_s > 0


def test_a_recipe_keeps_layouts_and_modes_and_survives_encoding():
    images = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    kernel = torch.randn(4, 3, 3, 3, requires_grad=True)

    def step():
        with torch.autocast("cpu"):
            F.conv2d(images, kernel).masked_fill(
                images[:, :1, 2:, 2:] > 0, -torch.inf
            ).relu().sum().backward()

    recipe = recipe_of(step)
    assert Recipe.decode(recipe.encode()) == recipe
    harness = harness_of(recipe)
    assert harness.inputs[0].stride() == images.stride() and harness.autocast == "bfloat16"
    (gradient,) = harness.callable(module_of(recipe).forward)()
    assert gradient.shape == kernel.shape


def test_stand_in_indices_span_what_they_index():
    table, scores = torch.randn(50, 4), torch.randn(900, 7)
    words, labels, rows, picks = torch.zeros(4, 900, dtype=torch.long).clone().unbind()

    def step():
        return (
            F.embedding(words, table),
            F.cross_entropy(scores, labels),
            table[:, rows],
            scores[:30][picks[5]],
        )

    recipe = recipe_of(step)
    harness = harness_of(recipe)
    assert [int(given.max()) for given in harness.inputs if given.dtype == torch.long] == [49, 6, 3, 29]
    harness.callable(module_of(recipe).forward)()


def test_the_check_tells_a_wrong_gradient_from_rounding():
    harness = Harness([torch.randn(8, 8, requires_grad=True)], "cpu", gets_gradient=True)
    assert agreement(lambda x: x + x, lambda x: 2 * x, harness) == "exact"
    assert agreement(lambda x: x / 3, lambda x: x * (1 / 3), harness) == "close"
    assert agreement(lambda x: 1e4 * x, lambda x: 1e4 * x + 0.01, harness) == "rounding"
    with pytest.raises(Disagreement, match="gradient"):
        agreement(lambda x: x + x, lambda x: x + x.detach(), harness)


def test_the_footprint_follows_what_is_alive():
    x = torch.zeros(1000)

    def call():
        doubled = torch.cat([x, x[:]])
        del doubled
        return x.sin().add_(1)

    counted = footprint(call)
    assert (counted.copied_bytes, counted.peak_bytes) == (8000, 8000)
