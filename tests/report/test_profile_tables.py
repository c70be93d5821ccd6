"""The profile in each format."""

import pytest

from tests.support.reports import FILE, finding, full_summary, step_profile, summary
from torchtidy import Report, TorchtidyError
from torchtidy.report import html, markdown, stored, terminal

TEXTS = ("model.py:100", "block0", "Net", "aten::mm", "8×8, 8×8", "20 GFLOP/s", "model.py:90", "decode")


@pytest.mark.parametrize("renderer", [terminal, markdown, html])
def test_a_report_with_no_finding_shows_every_table(renderer):
    text = renderer.render(summary(profile=step_profile(), patterns_checked=36))
    assert [part for part in (*TEXTS, "36 patterns checked") if part not in text] == []


@pytest.mark.parametrize("findings", [0, 1, 200])
def test_the_costliest_lines_fit_the_screen_beside_any_findings(findings):
    wordy = [finding(line=line, message="word " * 99, fix="step()\n" * 50) for line in range(findings)]
    lines = terminal.render(summary(*wordy, profile=step_profile(50), warnings=["A warning."] * 9)).split(
        "\n"
    )
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert sum("self.block" in line for line in lines) >= 3


def test_the_tables_are_data_frames():
    report = Report(full_summary())
    for table in ("lines", "modules", "ops"):
        assert report.to_dataframe(table).time_s.sum() == pytest.approx(report.step_time_s)
    assert report.to_dataframe("lines").line.dropna().tolist() == [100, 101, 102]
    assert report.to_dataframe("workers").function.tolist() == ["__getitem__"]
    assert Report(summary()).to_dataframe("lines").empty
    with pytest.raises(TorchtidyError, match="choose from findings, lines"):
        report.to_dataframe("line")


def test_the_profile_survives_saving(tmp_path):
    Report(full_summary()).save(tmp_path / "report.json")
    assert stored.load(tmp_path / "report.json").profile == step_profile()


def test_a_redacted_profile_has_no_source_and_no_folder():
    report = Report(summary(profile=step_profile())).redacted()
    text = str(report.to_dict())
    assert [part for part in ("secret", "someone", "block0", "decode") if part in text] == []
    assert report.to_dict()["profile"]["lines"][0]["file"] == FILE.rpartition("/")[2]
