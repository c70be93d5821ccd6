import json
import subprocess
import sys

import pytest

import torchtidy
from tests.support.reports import starved_job
from torchtidy.cli import main
from torchtidy.fx.registry import passes
from torchtidy.rules.discovery import patterns


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    starved_job().save("slow.json")
    starved_job(wait_us=1).save("fast.json")


@pytest.fixture
def cli(capsys):
    def call(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


def test_analyze_prints_and_writes_every_output(cli, tmp_path):
    code, out, err = cli(
        "analyze -o r.html -o r.md slow.json -o r.json -o r.sarif --export-trace marked.json"
    )
    assert code == 0
    assert "sync-dataloader" in out
    assert "train.py:12" in out
    assert err == "Wrote r.html, r.md, r.json, r.sarif, marked.json\n"
    for name in ("r.html", "r.md", "r.json", "r.sarif", "marked.json"):
        assert "sync-dataloader" in (tmp_path / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "is_reported"),
    [
        ("--select host-sync,sync-dataloader", True),
        ("--select sync-dataloader --select host-sync", True),
        ("--select host-sync", False),
        ("--ignore sync-dataloader", False),
        ("--threshold 90%", False),
    ],
)
def test_options_choose_the_findings(cli, options, is_reported):
    assert ("sync-dataloader" in cli(f"analyze {options} slow.json")[1]) == is_reported


def test_a_gate_trips_after_the_report_is_written(cli, tmp_path):
    code, _, err = cli("analyze --fail-above 5% -o r.json slow.json")
    assert code == 1
    assert "1 finding above 5% of a step\n  sync-dataloader train.py:12" in err
    assert (tmp_path / "r.json").exists()
    assert cli("analyze --fail-above 90% slow.json")[0] == 0


def test_a_baseline_lets_only_new_findings_fail(cli):
    cli("analyze -o known.json slow.json")
    cli("analyze -o clean.json fast.json")
    assert cli("analyze --fail-above 5% --baseline known.json slow.json")[0] == 0
    assert cli("analyze --baseline clean.json slow.json")[0] == 1
    assert cli("analyze --baseline clean.json -o clean.json slow.json")[0] == 1


def test_redact_covers_what_is_printed_too(cli, tmp_path):
    starved_job(file="/home/secret/train.py").save("slow.json")
    _, out, err = cli("analyze --redact --fail-above 5% -o r.json slow.json")
    assert "train.py:12" in err
    assert "secret" not in out + err + (tmp_path / "r.json").read_text()


def test_diff_shows_what_a_fix_achieved(cli):
    cli("analyze -o before.json slow.json")
    cli("analyze -o after.json fast.json")
    code, out, _ = cli("diff before.json after.json")
    assert code == 0
    assert "achieved 6.00 ms" in out
    assert "Findings: 1 gone." in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("analyse slow.json", "did you mean 'analyze'"),
        ("analyze", "required"),
        ("analyze missing.json", "missing.json"),
        ("analyze -o r.pdf missing.json", "format of r.pdf"),
        ("analyze -o nowhere/r.html missing.json", "nowhere does not exist"),
        ("analyze --export-trace nowhere/t.json missing.json", "nowhere does not exist"),
        ("analyze --baseline slow.json missing.json", "is a trace, not a report"),
        ("analyze -o ./slow.json slow.json", "slow.json is an input"),
        ("analyze -o r.json --export-trace r.json slow.json", "named by both"),
        ("analyze --fail-above lots slow.json", "--fail-above"),
        ("analyze --select splitcat slow.json", "did you mean 'split-cat'"),
        ("explain splitcat", "did you mean 'split-cat'"),
        ("diff slow.json fast.json", "is a trace, not a report"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(cli, tmp_path, line, cause):
    code, out, err = cli(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "traceEvents" in json.loads((tmp_path / "slow.json").read_text())


def test_explain_lists_and_shows_every_pattern_and_pass(cli):
    listing = cli("explain")[1]
    for name, owner in (*patterns().items(), *passes().items()):
        assert name in listing
        assert owner.manual().split("\n")[0] in cli(f"explain {name}")[1]


@pytest.mark.parametrize("command", ["", "run", "analyze", "explain", "bench", "diff"])
def test_help_has_examples(cli, command):
    code, out, _ = cli(f"{command} --help")
    assert code == 0
    assert f"torchtidy {command}" in out.partition("examples:")[2]


def test_version(cli):
    assert cli("--version") == (0, f"torchtidy {torchtidy.__version__}\n", "")


def imported_by(line):
    command = [sys.executable, "-X", "importtime", "-m", "torchtidy", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {entry.rpartition("|")[2].strip() for entry in log.splitlines()}


def test_analyze_and_explain_never_import_torch():
    for line in ("analyze -o r.html -o r.md -o r.sarif --export-trace t.json slow.json", "explain split-cat"):
        modules = imported_by(line)
        assert "numpy" in modules
        assert not modules & {"torch", "pandas", "sympy"}


@pytest.mark.parametrize("command", ["", "run", "analyze", "bench"])
def test_help_imports_nothing_heavy(command):
    modules = imported_by(f"{command} --help")
    assert "argparse" in modules
    assert not modules & {"torch", "numpy", "jinja2"}
