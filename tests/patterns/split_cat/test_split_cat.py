import inspect
from importlib import import_module

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchtidy
from tests.support.equivalence import assert_same
from tests.support.live import findings, profiled
from tests.support.split_cat import CASES, LEFT_ALONE, tensors
from torchtidy.model.match import Skip
from torchtidy.model.run import Run
from torchtidy.rules.discovery import patterns


def found_in(*programs):
    """The matches of each program, all profiled in one step."""
    inputs = tensors((4, 12), (4, 12))

    def step():
        for program in programs:
            program(*(given.sin() for given in inputs)).tanh().sum().backward()

    run = profiled(step, steps=5).run()
    ends = [op.index for op in run.graph.named("tanh")]
    found = [[] for _ in programs]
    for match in patterns()["split-cat"]().check(run):
        found[sum(end < match.ops[0].index for end in ends)].append(match)
    return found


def test_every_spelling_is_found_and_its_fix_is_code():
    names = [name for name in CASES if name not in ("one piece", "cat then one piece")]
    found = dict(zip(names, found_in(*(CASES[name][0] for name in names)), strict=True))
    assert [name for name in names if not found[name]] == []
    for name in names:
        for match in found[name]:
            compile(match.fix, name, "exec")


def changed_in_between(x, y):
    pieces = x.detach().split(4, 1)
    pieces[1].add_(1)
    return torch.cat(pieces, 1) * y


def sampled(x, y):
    values = x.detach().flatten()
    return torch.stack([values[at] for at in (7, 8, 40, 2, 31, 5, 19, 44, 0, 27, 13, 36, 3, 22)]) * y.sum()


def loaded(x, y):
    (rows,) = next(iter(DataLoader(TensorDataset(x.detach()), batch_size=4)))
    return rows * y


def test_what_only_looks_alike_is_not_reported():
    programs = {**LEFT_ALONE, "changed in between": changed_in_between, "sampled": sampled, "loaded": loaded}
    assert [name for name, found in zip(programs, found_in(*programs.values()), strict=True) if found] == []


def fields(features, extra):
    pieces = features.split(4, dim=1)
    grid = torch.stack(pieces, dim=1)
    return grid


def columns(table, extra):
    rows = torch.stack([table[:, i] for i in range(2, 9)])
    return rows


def appended(features, extra):
    first, second, _ = torch.chunk(features, 3, 1)
    wide = torch.cat(
        [extra, first, second],
        dim=1,
    )
    return wide


def reordered(features, extra):
    pieces = features.split(2, 1)
    wide = torch.hstack([*pieces[3:], pieces[1]])
    return wide


def changed_later(features, extra):
    wide = torch.cat(features.chunk(2, 1), 1)
    return wide.relu_() + features


def packed(query, key):
    both = torch.cat([query, key], dim=1)
    left, right = both.chunk(2, dim=1)
    return left * right.cos()


def stacked(query, key):
    left, right = torch.stack((query, key), 1).unbind(1)
    return left * right.cos()


FIXES = {
    fields: ("stack", "grid = features.unflatten(1, (-1, 4))"),
    columns: ("stack", "rows = table[:, 2:9].transpose(0, 1).contiguous()"),
    appended: ("cat", "wide = torch.cat([extra, features[:, :8]], dim=1)"),
    reordered: ("hstack", "wide = torch.cat([features[:, 6:], features[:, 2:4]], dim=1)"),
    changed_later: ("cat", "wide = features.clone()"),
    packed: ("cat", "left, right = query, key"),
    stacked: ("stack", "left, right = query, key"),
}


def test_the_fix_uses_the_names_in_the_source_and_gives_the_same_result():
    for (program, (call, fix)), (match,) in zip(FIXES.items(), found_in(*FIXES), strict=True):
        lines, first = inspect.getsourcelines(program)
        assert f"torch.{call}(" in lines[match.site.statement.line - first]
        assert match.fix == fix
        inputs = tensors((4, 12), (4, 12))
        names = {"torch": torch, **dict(zip(inspect.signature(program).parameters, inputs, strict=True))}
        exec(f"{fix}\nresult = {lines[-1].split(maxsplit=1)[1]}", names)
        assert torch.equal(names["result"], program(*inputs))


def test_the_workload_is_found_at_a_marked_line_and_optimize_makes_its_fix():
    workload = import_module("benchmarks.workloads.split_cat_roundtrip")
    (finding,) = findings(workload.build(False), select="split-cat")
    assert "# slow" in inspect.getsource(workload).splitlines()[finding.line - 1]
    assert (finding.evidence, finding.fix_pass) == ("proven", "split-cat")

    slow, fast = workload.build(False), torchtidy.optimize(workload.build(False))
    torch.testing.assert_close([fast(), fast()], [slow(), slow()])
    model, ids = workload.ClickModel(False), torch.randint(4000, (8, workload.FIELDS))
    result = assert_same(model, ids, applied="split-cat")
    assert result.graph_module.code.count("torch.cat(") == 1 and "split" not in result.graph_module.code


def test_a_saved_trace_is_skipped_with_the_reason():
    trace = profiled(lambda: fields(*tensors((4, 12), (4, 12)))).run().trace
    with pytest.raises(Skip, match=r"record with torchtidy\.profile"):
        list(patterns()["split-cat"]().check(Run(trace)))
