import io
import re

import pytest

from tests.support.reports import FILE, STATEMENT, finding, full_summary, summary
from torchtidy import Report
from torchtidy.report import terminal, wording


class Tty(io.StringIO):
    def isatty(self):
        return True


def shown(stream, report_summary):
    terminal.show(report_summary, stream)
    return stream.getvalue()


def test_it_answers_how_long_how_fast_and_what_first():
    text = str(Report(full_summary()))
    assert "Sync-bound. The device idles" in text
    assert "A step takes 100 ms and could take 70.0 ms (1.43x faster)." in text
    assert f"{FILE}:20" in text
    assert STATEMENT in text
    assert "torchtidy bench split-cat" in text
    assert re.search(r"\n +1 +100 ms .* sync-bound, straggler", text)
    assert "1 minor finding, 1 pattern not checked" in text


def test_a_bound_is_not_promised():
    text = str(Report(summary(finding(estimate="upper-bound"))))
    assert "as little as 80.0 ms (up to 1.25x faster)" in text
    assert "up to 20.0 ms" in text


def test_a_clean_run_says_so():
    assert "nothing worth fixing" in str(Report(summary()))


def test_it_fits_a_screen_however_much_was_found():
    wordy = [finding(line=line, message="word " * 99, fix="step()\n" * 50) for line in range(2, 200)]
    text = str(Report(summary(*wordy, warnings=[f"warning {number}" for number in range(30)])))
    assert len(text.split("\n")) <= 40
    assert max(map(len, text.split("\n"))) <= 100
    assert "and 190 more" in text


def test_colour_is_only_for_a_terminal_that_wants_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("NO_COLOR", raising=False)
    here = summary(finding(file=__file__))
    plain, coloured = shown(io.StringIO(), here), shown(Tty(), here)
    assert "\x1b" not in plain
    assert "\x1b[1m" in coloured
    assert "\x1b]8;;file://" in coloured
    assert re.sub(r"\x1b\[\d+m|\x1b\]8;;.*?\x1b\\", "", coloured) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert shown(Tty(), here) == plain


def test_a_narrow_encoding_gets_plain_signs():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    terminal.show(summary(finding(saving_s=5e-6, file="modèle.py")), stream)
    assert b"5.00 us" in stream.buffer.getvalue()
    assert rb"mod\xe8le.py:20" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 ms"),
        (4.2e-7, "0.42 µs"),
        (9.9996e-4, "1.00 ms"),
        (0.09996, "100 ms"),
        (-0.0123, "-12.3 ms"),
        (1234.5, "1,234 s"),
    ],
)
def test_durations_have_three_digits(seconds, text):
    assert wording.duration(seconds) == text


def test_ranks_are_listed_as_ranges():
    assert wording.ranges([7, 0, 1, 2, 3, 5]) == "0-3, 5, 7"


def test_idle_time_that_the_verdict_leaves_out_is_named():
    report = full_summary()
    report.breakdown.idle_s = {"start-up": 0.03, "syncs": 0.01}
    assert "idle 40% (30% start-up)" in terminal.render(report)


def test_the_rank_table_comes_with_the_case_against_the_straggler():
    report = full_summary()
    report.minor.append(finding("straggler", message="Rank 1 is late, on thin evidence.", ranks=[1]))
    assert "Rank 1 is late, on thin evidence." in terminal.render(report)


def test_a_report_prints_on_an_ascii_console(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", console)
    print(Report(full_summary()), flush=True)
    assert b"train.py | CPU" in console.buffer.getvalue()
