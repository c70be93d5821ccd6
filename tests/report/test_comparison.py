import pytest

from tests.support.reports import finding, summary
from torchtidy.model.finding import Skipped
from torchtidy.report import comparison_text
from torchtidy.report.comparison import compare
from torchtidy.report.gate import failures
from torchtidy.report.pairing import pair_up
from torchtidy.report.terminal import Style

OTHER = "logits = torch.stack([head(h) for h in hidden.unbind(0)])"


@pytest.mark.parametrize(
    "edit",
    [
        {"line": 95},
        {"line": 3, "file": "/runner/checkout/model.py"},
        {"line": 3, "function": "encode"},
        {"line": 3, "file": "layers.py", "function": "join"},
        {"line": 21, "statement": "joined = torch.cat(parts, dim=-1)"},
        {"line": 95, "statement": None, "file": "model.py"},
    ],
    ids=["moved", "other checkout", "renamed function", "other file", "edited", "redacted"],
)
def test_a_finding_is_recognised_after_an_edit(edit):
    old, new = finding(), finding(**edit)
    assert pair_up([old], [new]) == [(old, new)]


@pytest.mark.parametrize(
    "other",
    [finding("growing-cat"), finding(statement=OTHER), finding(statement=None, function="decode")],
    ids=["other pattern", "other code on the same line", "other function"],
)
def test_another_finding_is_not_mistaken_for_it(other):
    assert pair_up([finding()], [other]) == []


def test_a_finding_that_moved_onto_anothers_line_keeps_its_own_partner():
    before = [finding(line=10), finding(line=20, statement=OTHER)]
    after = [finding(line=30, statement=OTHER), finding(line=20)]
    assert sorted((old.line, new.line) for old, new in pair_up(before, after)) == [(10, 20), (20, 30)]


def test_twins_pair_in_order():
    before, after = [finding(line=10), finding(line=20)], [finding(line=30), finding(line=20)]
    assert [(old.line, new.line) for old, new in pair_up(before, after)] == [(10, 20), (20, 30)]


def test_findings_without_a_place_pair_by_what_they_say():
    matmul, conv = (finding(file=None, line=None, statement=None, message=it) for it in ("matmul", "conv"))
    again = finding(file=None, line=None, statement=None, message="conv")
    assert pair_up([matmul, conv], [again]) == [(conv, again)]


def test_a_diff_sorts_findings_and_sets_the_prediction_beside_the_outcome():
    before = summary(
        finding("a", saving_s=0.03),
        finding("b", saving_s=0.02, count=8),
        finding("c", saving_s=0.01),
        finding("d", saving_s=0.005),
    )
    after = summary(
        finding("b", saving_s=0.01, count=4, line=31),
        finding("c", saving_s=0.011),
        finding("e", saving_s=0.004),
        step_time_s=0.064,
        skipped=[Skipped("d", "needs dataflow")],
    )
    comparison = compare(before, after)
    statuses = {change.finding.pattern: change.status for change in comparison.changes}
    assert statuses == {"a": "gone", "b": "changed", "c": "same", "d": "not checked", "e": "new"}
    text = comparison_text.render(comparison, Style())
    assert "100 ms → 64.0 ms (1.56x faster)" in text
    assert "predicted 40.0 ms, achieved 36.0 ms (90% of it)" in text
    assert "was line 20, 8 → 4 times" in text


def test_shared_work_is_not_predicted_twice():
    before = summary(finding("a"), finding("b"), total_saving_s=0.025)
    assert compare(before, summary()).predicted_s == 0.025


@pytest.mark.parametrize(("left_s", "status"), [(0.0015, "changed"), (0.0001, "gone")])
def test_a_finding_that_became_minor_is_gone_once_only_a_remnant_is_left(left_s, status):
    before, after = summary(finding(saving_s=0.01)), summary(minor=[finding(saving_s=left_s)])
    assert [change.status for change in compare(before, after).changes] == [status]


def test_a_baseline_does_not_excuse_a_negligible_match_that_has_grown():
    grown = finding(saving_s=0.04)
    baseline = summary(minor=[finding(saving_s=0.0001)])
    assert failures(summary(grown), above=None, baseline=baseline) == [grown]


def test_a_slower_run_on_another_device_is_called_that():
    text = comparison_text.render(compare(summary(), summary(step_time_s=0.2, device="A100")), Style())
    assert "2.00x slower" in text
    assert "the devices differ: CPU and A100" in text


def test_a_small_difference_between_separate_runs_is_called_noise():
    text = comparison_text.render(compare(summary(), summary(step_time_s=0.109)), Style())
    assert "within the noise" in text and "slower" not in text


def test_the_gate_takes_each_findings_share_of_the_step():
    large, small, tiny = (
        finding("a", saving_s=0.06),
        finding("b", saving_s=0.03),
        finding("c", saving_s=0.0015),
    )
    report = summary(large, small, minor=[tiny])
    assert failures(report, above=None, baseline=None) == []
    assert failures(report, above=0.5, baseline=None) == [large]
    assert failures(report, above=0.01, baseline=None) == [large, small, tiny]


def test_a_baseline_excuses_each_known_finding_once():
    baseline = summary(finding(line=10), minor=[finding("b", saving_s=0.001)])
    copy = finding(line=80, function="decode")
    report = summary(
        finding(line=15), copy, finding("b", saving_s=0.003), minor=[finding("c", saving_s=0.001)]
    )
    assert failures(report, above=None, baseline=baseline) == [copy]
    assert failures(report, above=0.5, baseline=baseline) == []
