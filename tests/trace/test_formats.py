"""Files as people have them read the same as a clean one, and other files are named for what they are."""

import codecs
import gzip
import inspect
import io
import json
import pickle

import pytest
import torch
import zstandard

from tests.support.kineto import contents, read, sample, span
from torchtidy import cli
from torchtidy.errors import TorchtidyError
from torchtidy.trace import document, progress, stream
from torchtidy.trace.reader import read_trace

TEXT = json.dumps(sample(), ensure_ascii=False)
DATA = TEXT.encode()


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


def with_events(change):
    return {**sample(), "traceEvents": [change(event) for event in sample()["traceEvents"]]}


FORMS = {
    "gzip": gzip.compress(DATA),
    "gzip twice": gzip.compress(gzip.compress(DATA)),
    "gzip in two members": gzip.compress(DATA[:999]) + gzip.compress(DATA[999:]),
    "zstd": zstandard.compress(DATA),
    "zstd in two frames": zstandard.compress(DATA[:999]) + zstandard.compress(DATA[999:]),
    "BOM": codecs.BOM_UTF8 + DATA,
    "CRLF": json.dumps(sample(), indent=2).replace("\n", "\r\n") + "\r\n",
    "UTF-16": (TEXT + "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": TEXT.encode("utf-16-be"),
    "UTF-16 in gzip": gzip.compress(TEXT.encode("utf-16")),
    "UTF-32": TEXT.encode("utf-32"),
    "blank lines first": "\n" * 300 + TEXT,
    "compact": json.dumps(sample(), separators=(",", ":")),
    "sorted keys": json.dumps(sample(), sort_keys=True, indent="\t"),
    "header last": reversed_keys(sample()),
    "quoted numbers": with_events(
        lambda e: e | {key: str(e[key]) for key in ("ts", "dur", "tid") if key in e}
    ),
    "every number quoted": json.loads(TEXT, parse_int=str, parse_float=str),
    "whole numbers with a point": json.loads(TEXT, parse_int=lambda n: float(n) if len(n) < 9 else int(n)),
    "unknown keys first": with_events(lambda event: {"tts": 5, **event}),
    "null arguments": with_events(lambda event: {"args": None, **event}),
    "events inside events": with_events(lambda event: event | {"more": [span("x", 1, 1)] * 3}),
    "events in the header": {"mine": {"traceEvents": [span("x", 1, 1)]}, **sample()},
}


@pytest.fixture(params=[64, stream.BLOCK_BYTES], ids=["small blocks", "one block"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_plain_one(tmp_path, form, any_block_size):
    plain, trace = read(tmp_path, DATA), read(tmp_path, FORMS[form])
    assert (contents(trace), trace.header, trace.warnings) == (contents(plain), plain.header, [])


def test_the_suffix_does_not_matter(tmp_path):
    assert read(tmp_path, DATA, "plain.json.gz").kernel_count == 3


def test_a_bare_list_of_events(tmp_path, any_block_size):
    trace = read(tmp_path, sample()["traceEvents"])
    assert (contents(trace), trace.warnings) == (contents(read(tmp_path, DATA)), [])


def test_torch_without_kineto(tmp_path):
    events = [
        {"name": "aten::add", "ph": "X", "ts": 0, "dur": 4.5, "tid": 1, "pid": "CPU functions", "args": {}}
    ]
    assert [(event.name, event.kind) for event in read(tmp_path, events).events()] == [("aten::add", "op")]


@pytest.mark.parametrize("in_python", [False, True])
def test_both_of_torchs_exporters(tmp_path, in_python):
    export = torch.profiler.profile.export_chrome_trace
    if in_python and "use_python_export" not in inspect.signature(export).parameters:
        pytest.skip("this torch has one exporter")
    weight = torch.ones(3, 3, requires_grad=True)
    with torch.profiler.profile(record_shapes=True, with_stack=True, profile_memory=True) as profiler:
        torch.mm(weight, weight).sum().backward()
    export(profiler, str(tmp_path / "t.json"), **({"use_python_export": True} if in_python else {}))
    trace = read_trace(tmp_path / "t.json")
    op = trace.named("aten::mm")[0]
    assert (op.shapes, trace.warnings, trace.named("[memory]")) == ([[3, 3], [3, 3]], [], [])
    assert [node.name for node in op.backward] == ["autograd::engine::evaluate_function: MmBackward0"]
    assert op.site.statement.file.endswith("test_formats.py")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (gzip.compress(DATA)[:15], "compressed data ends early"),
        (b"\x1f\x8b" + b"\xff" * 50, "compressed data is corrupt"),
        (DATA[:60], "cut off before its first event"),
        ("step,loss\n1,0.5\n", "is text other than JSON"),
        (bytes(range(256)), "is binary data"),
        ("null", "is a single JSON value"),
        ([1, 2], "is a list that holds no events"),
        ([{"loss": 1}], "no PyTorch op or kernel"),
        ({"lr": 0.1}, 'no "traceEvents" list'),
        ({"traceEvents": None}, 'no "traceEvents" list'),
        ({"traceEvents": list(range(6000))}, "something other than events"),
        ({"traceEvents": []}, "holds no events"),
        ({"traceEvents": [span("paint", 1, 2, "blink")]}, "no PyTorch op or kernel"),
        ({"traceEvents": [span("aten::add", None, 2)]}, "no event with a usable timestamp"),
        ({"schema": "1.1.1-chakra.0.0.4", "nodes": []}, "is a PyTorch execution trace"),
        ({"schema_version": 1, "step_time_s": 1, "findings": []}, "is a torchtidy report"),
        ({"version": "2.1.0", "runs": [{"tool": {"driver": {}}}]}, "is a SARIF log"),
        ({"cells": [], "nbformat": 4}, "is a Jupyter notebook"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({}), "is a pickle"),
        ("<!DOCTYPE html>", "is an HTML page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_trace_gets_one_line(tmp_path, content, cause):
    with pytest.raises(TorchtidyError, match=cause) as refused:
        read(tmp_path, content)
    assert "trace.json" in str(refused.value) and "\n" not in str(refused.value)
    assert str(pickle.loads(pickle.dumps(refused.value))) == str(refused.value)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), ("", "is empty"), ("{}", "not a profiler")]
)
def test_the_command_refuses_with_one_line_and_code_2(tmp_path, capsys, content, cause):
    if content is not None:
        (tmp_path / "given.json").write_text(content)
    assert cli.main(["analyze", str(tmp_path / "given.json")]) == 2
    output = capsys.readouterr()
    [line] = output.err.splitlines()
    assert "given.json" in line and cause in line and not output.out


def test_a_profile_in_which_nothing_ran_is_no_error(tmp_path):
    trace = read(tmp_path, {"schemaVersion": 1, "traceEvents": [span("PyTorch Profiler (0)", 1, 5, "Trace")]})
    assert trace.events() == [] and "nothing ran" in trace.warnings[0]


DEEP = "[" * 200_000 + "]" * 200_000


@pytest.mark.parametrize(
    ("limit", "content", "cause"),
    [
        ((stream, "MAX_TEXT_BYTES"), gzip.compress(b" " * 200_000 + DATA), "over the limit"),
        ((stream, "EXPANSION_GRACE_BYTES"), zstandard.compress(b" " * 9_000_000 + DATA), "expands to over"),
        ((document, "MAX_VALUE_BYTES"), [span("x" * 3_000_000, 1, 1)], "an event over the limit"),
        ((document, "MAX_VALUE_BYTES"), {"notes": "x" * 3_000_000, **sample()}, "a header over the limit"),
        (None, TEXT.replace("[1, 2, 3]", DEEP), "nested past the limit"),
        (None, TEXT.replace('"sample.json"', DEEP), "nested past the limit"),
    ],
    ids=["size", "expansion", "event", "header", "nested event", "nested header"],
)
def test_limits(tmp_path, monkeypatch, limit, content, cause):
    if limit:
        monkeypatch.setattr(*limit, 100_000)
    with pytest.raises(TorchtidyError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "_DELAY_S", 0)
    (tmp_path / "big.json").write_bytes(DATA)
    read_trace(tmp_path / "big.json", progress=True)
    assert ("Reading big.json" in screen.getvalue()) == is_terminal
