"""The damage that Kineto is known to write is salvaged, and a warning says what it cost."""

import gzip
import json

import pytest
import zstandard

from tests.support.kineto import contents, read, sample, span
from torchtidy.source.places import Frame
from torchtidy.trace import stream

DATA = json.dumps(sample(), indent=1, ensure_ascii=False).encode()
THREE_REPAIRED = ["The file is damaged: 3 of 19 events repaired, 0 events lost."]


@pytest.fixture(autouse=True, params=[64, 1000, stream.BLOCK_BYTES])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize(
    "extra",
    [
        b'"memory bandwidth (GB/s)": inf,',
        b'"memory bandwidth (GB/s)": -nan,',
        b'"warps per SM": NaN,',
        b'"stream": N/A,',
        b'"est. achieved occupancy %": ,',
        b",",
        b'"Process Group Description": ,',
        b'"Process Group Description": "default_pg, "Group size": 2,',
        b'"Process Group Description": ""default_pg"",',
        b'"note": "C:\\Users\\me",',
    ],
)
def test_a_broken_argument_costs_nothing_else(tmp_path, extra):
    trace = read(tmp_path, DATA.replace(b'"grid"', extra + b' "grid"'))
    assert (contents(trace), trace.warnings) == (contents(read(tmp_path, DATA)), THREE_REPAIRED)
    assert trace.device_events()[0].args["grid"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'say "hi"', 'say "hi"'),
        (b'one " quote', 'one " quote'),
        (b'{"a": "b", "c": 1}', '{"a": "b", "c": 1}'),
        (b'a}, {"b"', 'a}, {"b"'),
        (b"two\nlines", "two\nlines"),
        (b"bell\x07", "bell\x07"),
        (b"bad \xff byte", "bad \ufffd byte"),
        (b"C:\\Users\\new", "C:\\Users\\new"),
        (b"ends in \\", "ends in \\"),
    ],
)
def test_a_name_that_was_not_escaped(tmp_path, written, name):
    trace = read(tmp_path, DATA.replace(b"aten::mm", written))
    assert [(op.shapes, len(op.device_work)) for op in trace.named(name)] == [([[4, 8], [8, 2]], 1)] * 3
    assert trace.warnings == THREE_REPAIRED


@pytest.mark.parametrize("folder", ["C:\\Users\\me", "src\\tests"])
def test_windows_paths_whether_or_not_they_happen_to_be_valid_json(tmp_path, folder):
    trace = read(tmp_path, DATA.replace("données/".encode(), folder.encode() + b"\\"))
    assert trace.named("aten::mm")[0].site.statement == Frame(
        folder.replace("\\", "/") + "/train.py", 7, "step"
    )


def test_damage_in_the_last_event_leaves_the_header_after_it(tmp_path):
    text = json.dumps({"traceEvents": [span("NAME", 1, 2)], "deviceProperties": sample()["deviceProperties"]})
    trace = read(tmp_path, text.replace("NAME", 'a "b"'))
    assert ([op.name for op in trace.events()], len(trace.header.devices)) == (['a "b"'], 2)


def test_stray_commas_between_events(tmp_path):
    damaged = DATA.replace(b"},\n  {", b"},,\n  {").replace(b'}\n ],\n "traceName"', b'},\n ],\n "traceName"')
    assert contents(read(tmp_path, damaged)) == contents(read(tmp_path, DATA))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"schemaVersion": 1,', b'"schemaVersion": 1, "INFO": ["said "this" once"], "mine": not json,'),
        (b'"world_size": 4', b'"world_size": 4, "pg_config": [{"pg_desc": }]'),
        (b'"sample.json"', b'"C:\\Users\\sample.json"'),
    ],
)
def test_a_broken_header(tmp_path, old, new):
    trace, plain = read(tmp_path, DATA.replace(old, new)), read(tmp_path, DATA)
    assert (contents(trace), trace.header) == (contents(plain), plain.header)
    assert trace.warnings == ["The file's header is damaged and was repaired: 0 events lost."]


def test_events_after_a_false_end_of_the_list_are_counted_as_lost(tmp_path):
    gap = DATA.rindex(b",\n  {", 0, DATA.index(b"ProfilerStep#2"))
    trace = read(tmp_path, DATA[:gap] + b"]}" + DATA[gap:])
    assert len(trace.steps) == 2 and "0 of 19 events repaired, 6 events lost" in trace.warnings[0]


def test_an_event_beyond_repair_is_counted(tmp_path):
    trace = read(tmp_path, DATA.replace(b'"dur": 50.5', b'"dur": ', 1))
    assert len(trace.named("aten::mm")) == 2
    assert "0 of 19 events repaired, 1 event lost (" in trace.warnings[0]


def test_a_block_of_zeros_makes_no_event_out_of_two_halves(tmp_path):
    first, last = (DATA.index(b'"ts"', DATA.index(name)) for name in (b"aten::mm", b"cudaLaunchKernel"))
    trace = read(tmp_path, DATA[:first] + bytes(last - first) + DATA[last:])
    assert len(trace.named("aten::mm")) == 2 and "1 event lost (" in trace.warnings[0]


def test_a_cut_file_keeps_its_whole_events_and_its_header(tmp_path):
    cut = DATA.rindex(b'"dur": 70') + len(b'"dur": 7')
    trace = read(tmp_path, DATA[:cut], "trace.json.tmp")
    assert (trace.kernel_count, len(trace.steps), trace.header.rank) == (2, 3, 3)
    [warning] = trace.warnings
    assert f"cut off: 17 events read, 1 event lost ({cut - DATA.rindex(b'  {', 0, cut) - 2} bytes)" in warning


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_cut_compressed_file(tmp_path, compress):
    packed = compress(json.dumps([span("aten::add", 1 + 7 * n, n % 5) for n in range(4000)]).encode())
    trace = read(tmp_path, packed[: len(packed) * 3 // 4])
    assert 2000 < len(trace.host) < 4000
    assert f"cut off: {len(trace.host):,} events read" in trace.warnings[0]


def test_a_wrong_checksum_is_reported(tmp_path):
    trace = read(tmp_path, gzip.compress(DATA)[:-8] + bytes(8))
    assert trace.kernel_count == 3 and "compressed data is corrupt" in trace.warnings[0]


def test_events_with_zero_for_their_time_do_not_stretch_the_trace(tmp_path):
    trace = read(tmp_path, [span("aten::a", 0, 0), span("aten::b", 0, 0), span("aten::c", 5000, 2)])
    assert trace.end - trace.start == 2000
    assert trace.warnings[0].startswith("2 events had no usable timestamp")


@pytest.mark.parametrize("data", [DATA, json.dumps(sample()["traceEvents"]).encode()])
def test_two_traces_in_one_file(tmp_path, data):
    trace = read(tmp_path, data + b"\n" + data)
    assert trace.kernel_count == 3 and "only the first was read" in trace.warnings[0]
