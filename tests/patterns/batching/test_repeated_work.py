"""`for-loop-indexing`, `per-chunk-ops` and `sibling-linears`, live and in saved traces."""

import numpy as np
import pytest
import torch

import torchtidy
from tests.support.equivalence import assert_same
from tests.support.live import GENERAL, matches, profiled
from tests.support.loops import at_any_cost
from tests.support.repeated_work import PROGRAMS, Program
from tests.support.shared import shared_trace
from torchtidy.estimate.measure import replay_pass, replay_trial
from torchtidy.estimate.recipe import Recipe
from torchtidy.rules.causes import check_patterns
from torchtidy.rules.discovery import patterns
from torchtidy.rules.settings import Settings


def causes_of(program):
    checked = check_patterns(profiled(program.step, steps=1).run(), Settings(ignore=GENERAL))
    assert not checked.warnings
    # The programs share one module and leave most of its weights idle.
    return [cause for cause in checked.causes() if cause.pattern.slug != "unused-gradients"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_cause_is_one_finding_at_its_line(name):
    slug, function = PROGRAMS[name]
    program = Program(function)
    causes = causes_of(program)
    assert [cause.pattern.slug for cause in causes] == ([slug] if slug else [])
    assert all(cause.lead.site.statement.line in program.marked_lines for cause in causes)


@pytest.mark.parametrize(
    "name",
    ["class_sums", "one_hot_by_hand", "recurrent_cell", "results_read_into_python", "discounted_returns"],
)
def test_the_pass_is_replayed_on_the_match(name):
    [cause] = causes_of(Program(PROGRAMS[name][1]))
    with at_any_cost():
        replay = replay_pass(cause.pattern.fix_pass, Recipe.of(cause.lead.ops, cause.run.graph, {}), 0)
    assert replay.note is None
    assert replay.timing.after.ops < replay.timing.before.ops


@pytest.mark.parametrize(
    "name", ["masked_rows", "pooled_segments", "chunks_with_dropout", "experts", "heads_of_many_widths"]
)
def test_an_edit_that_goes_further_than_the_pass_is_replayed(name):
    [cause] = causes_of(Program(PROGRAMS[name][1]))
    with at_any_cost():
        timing = replay_trial(cause.run, cause.lead, 0)
    assert timing.after.ops < timing.before.ops / 2


@pytest.mark.parametrize("name", ["attention_by_head", "uneven_chunks", "one_for_each_channel"])
def test_the_pass_reaches_the_program_through_dynamo(name):
    slug, function = PROGRAMS[name]
    with at_any_cost():
        result = assert_same(Program(function), applied=patterns()[slug].fix_pass)
    assert len(result.graph_module.graph.find_nodes(op="call_function", target=torch.softmax)) <= 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [("index_from_item", "into Python"), ("indices_from_a_list", "tolist"), ("branching", "into Python")],
)
def test_a_loop_that_optimize_cannot_reach_says_why(name, reason):
    [cause] = causes_of(Program(PROGRAMS[name][1]))
    assert reason in cause.lead.unreachable


def test_an_index_that_is_a_tensor_is_within_reach():
    [cause] = causes_of(Program(PROGRAMS["class_sums"][1]))
    assert cause.lead.unreachable is None


def test_the_fix_uses_the_names_of_the_code():
    [cause] = causes_of(Program(PROGRAMS["distance_matrix"][1]))
    assert "writes a 4×5 tensor piece by piece, in 20 independent iterations" in cause.lead.message
    assert "m.x[i] - m.y[i_2]" in cause.lead.fix
    assert "distances[i, i_2] = " in cause.lead.fix


def test_random_draws_make_the_fix_change_training():
    [cause] = causes_of(Program(PROGRAMS["chunks_with_dropout"][1]))
    assert cause.lead.safety == "changes-training"


def test_a_loop_over_mini_batches_is_no_finding():
    class MiniBatches(Program):
        def step(self):
            for rows in self.x.detach():
                self.linear(rows).square().sum().backward()

    assert not causes_of(MiniBatches(None))


def loops_in(source):
    report = torchtidy.analyze(source, select=["for-loop-indexing"])
    return report.findings + report.minor


def test_the_three_loops_of_a_real_trace():
    loops = loops_in(shared_trace("gp100-loop-indexing"))
    assert sorted((loop.function, loop.count, loop.evidence) for loop in loops) == [
        (function, 4096, "likely") for function in ("first_sum", "second_sum", "third_sum")
    ]


@pytest.mark.parametrize(
    "name", ["a100-recsys-items", "a100-switch-moe", "gp100-step-loop", "h100-tiny-transformer"]
)
def test_selects_inside_ops_and_layers_are_no_loop(name):
    assert not loops_in(shared_trace(name))


def test_a_loop_in_the_users_own_profile():
    x = torch.randn(40, 8, requires_grad=True)
    cell = torch.nn.RNN(8, 8)
    with torch.profiler.profile(record_shapes=True) as prof:
        sum(x[i].tanh().sum() for i in range(40)).backward()
        cell(x)[0].sum().backward()  # selects too, but inside an op
    [loop] = loops_in(prof)
    assert (loop.count, loop.evidence) == (40, "likely")


def test_steps_that_are_nothing_but_the_loop():
    x, total = torch.randn(40), torch.zeros(())
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(record_shapes=True, schedule=schedule) as prof:
        for _ in range(4):
            for i in range(40):
                total += x[i]
            prof.step()
    assert [loop.count for loop in loops_in(prof)] == [40]


def test_classes_of_one_size_that_masks_pick_are_a_loop():
    rows, labels = torch.randn(32, 4, requires_grad=True), torch.arange(32) % 8

    def step():
        torch.stack([rows[labels == label].mean(0) for label in range(8)]).sum().backward()

    ((slug, match),) = matches(step)
    assert slug == "for-loop-indexing"
    assert "index_add_" in match.fix


def test_a_loop_over_a_numpy_range_says_that_optimize_cannot_reach_it():
    rows = torch.randn(16, 4, requires_grad=True)

    def step():
        total = 0
        for i in np.arange(16):
            total = total + rows[i].exp().sum()
        total.backward()

    ((_, match),) = matches(step, "for-loop-indexing")
    assert "NumPy" in match.unreachable


def test_two_loops_over_one_tensor_are_two_findings():
    x = torch.randn(12, 4, requires_grad=True)

    def step():
        forward = backward = torch.zeros(4)
        for t in range(12):
            forward = (forward + x[t]).tanh()
        for t in reversed(range(12)):
            backward = (backward * x[t]).sin()
        (forward + backward).sum().backward()

    found = [match for _, match in matches(step, "for-loop-indexing")]
    assert [match.count for match in found] == [12, 12]
    assert found[0].site.statement.line + 2 == found[1].site.statement.line


def test_an_inner_loop_is_advised_on_once_and_with_the_outer_variable():
    moves, scores = torch.randn(5, 5, requires_grad=True), torch.randn(7, 5)

    def step():
        alpha = torch.zeros(5)
        for score in scores:
            alpha = torch.stack([(alpha + moves[k] + score[k]).logsumexp(0) for k in range(5)])
        alpha.sum().backward()

    ((_, match),) = matches(step, "for-loop-indexing")
    assert match.fix == "alpha = (alpha + moves + score[:, None]).logsumexp(1)"


def test_alike_terms_that_are_written_out_are_no_loop():
    m, x, y = torch.randn(4, 50, 3, 3, requires_grad=True), torch.randn(50), torch.randn(50)

    def step():
        u = m[:, :, 0, 0] * x + m[:, :, 0, 1] * y + m[:, :, 0, 2]
        v = m[:, :, 1, 0] * x + m[:, :, 1, 1] * y + m[:, :, 1, 2]
        w = m[:, :, 2, 0] * x + m[:, :, 2, 1] * y + m[:, :, 2, 2]
        (u / w + v / w).sum().backward()

    assert not matches(step, "for-loop-indexing")
