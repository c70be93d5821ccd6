import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.kineto import contents, read, sample, span
from torchtidy.errors import TorchtidyError
from torchtidy.trace import stream

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
block_sizes = st.sampled_from([16, 100, 700, 1 << 20])
names = st.text('{}[]",:\\ \nphé😀', max_size=12) | st.sampled_from(['"}, {"ph": "X"', '"traceEvents": ['])
trees = st.recursive(
    st.tuples(names, st.just([])), lambda below: st.tuples(names, st.lists(below, max_size=4))
)
DATA = json.dumps(sample(), indent=1).encode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def read_in_blocks(folder, content, size):
    with patch.object(stream, "BLOCK_BYTES", size):
        return read(folder, content)


def lay_out(tree, start, events):
    """Add the tree's events, and return where it ends."""
    name, children = tree
    end = start + 1
    for child in children:
        end = lay_out(child, end, events)
    events.append(span(name, start, end - start, nested=[{"name": name}, {"name": name}]))
    return end


def as_tree(event):
    return event.name, [as_tree(child) for child in event.children]


@seeded
@given(trees, st.randoms(use_true_random=False), block_sizes, st.sampled_from([None, 0, 2]), st.booleans())
def test_any_tree_comes_back_from_any_order_and_layout(folder, tree, random, size, indent, sort_keys):
    events = []
    lay_out(tree, 1, events)
    random.shuffle(events)
    text = json.dumps({"traceEvents": events}, indent=indent, sort_keys=sort_keys, ensure_ascii=sort_keys)
    trace = read_in_blocks(folder, text, size)
    assert ([as_tree(root) for root in trace.roots()], trace.warnings) == ([tree], [])


@seeded
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 6), st.integers(1, 2)), min_size=1, max_size=25))
def test_any_overlaps_give_a_consistent_tree(folder, spans):
    trace = read(folder, [span("aten::op", *times, tid=tid) for *times, tid in spans])
    assert len(trace.events()) == len(spans)
    for event in trace.events():
        assert list(event.descendants()) == [other for other in trace.events() if event in other.ancestors()]
        assert all(a.start <= event.start <= a.end and a.thread == event.thread for a in event.ancestors())


@seeded
@given(st.integers(DATA.index(b"aten::mm"), len(DATA) - 1), block_sizes)
def test_a_cut_anywhere_keeps_exactly_the_whole_events(folder, cut, size):
    whole = DATA.count(b"\n  }", DATA.index(b"traceEvents"), cut)
    trace = read_in_blocks(folder, DATA[:cut], size)
    assert contents(trace) == contents(read(folder, sample()["traceEvents"][:whole]))
    assert trace.warnings


@seeded
@given(st.integers(0, len(DATA)), st.integers(0, 8), st.text('{}[]",:\\ x\0', max_size=4), block_sizes)
def test_local_damage_stays_local(folder, at, removed, inserted, size):
    try:
        trace = read_in_blocks(folder, DATA[:at] + inserted.encode() + DATA[at + removed :], size)
    except TorchtidyError:
        assert at == 0 or abs(at - DATA.index(b"traceEvents")) < 20
    else:
        assert len(trace.host) + len(trace.device) + len(trace.frames) >= 15 - 2
