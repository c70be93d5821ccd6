import ast
import linecache
import os
import runpy
import time

import pytest

from torchtidy.source.parsed import is_outdated, pin_source, source_of
from torchtidy.source.places import Frame, Site
from torchtidy.source.statements import loops_around, place_of, statement_at

PROGRAM = """\
def step(batches):
    for batch in sorted(
        batches,
    ):
        rows = torch.cat(  # "not code": x[0] + cat(y)
            [x[i] @ w for i in range(x.shape[0])],
            dim=1,
        )
        if rows.any(): rows.mul_(2)
    return rows
while True:
    step([])
"""


def saved(tmp_path, text, *, later_s=0):
    path = tmp_path / "program.py"
    path.write_text(text)
    os.utime(path, (time.time() + 5 + later_s,) * 2)
    return str(path)


def at(file, line, function="step"):
    return statement_at(Frame(file, line, function))


@pytest.mark.parametrize("line", [5, 6, 7, 8])
def test_every_line_of_a_wrapped_statement_leads_to_all_of_it(tmp_path, line):
    statement = at(file := saved(tmp_path, PROGRAM), line)
    assert statement.lines == range(5, 9) and statement.function.name == "step"
    assert place_of(Site((Frame(file, line, "step"),))).line == 5
    assert ast.unparse(statement.expression("matmul")) == "x[i] @ w"
    assert ast.unparse(statement.expression("select")) == "x[i]"
    assert statement.expression("cat") is statement.node.value and statement.expression("add") is None
    assert [ast.unparse(loop.target) for loop in statement.loops()] == ["i", "batch"]
    assert [ast.unparse(loop.target) for loop in statement.loops(statement.node.value)] == ["batch"]


def test_a_header_is_apart_from_its_body_unless_they_share_a_line(tmp_path):
    file = saved(tmp_path, PROGRAM)
    assert at(file, 3).lines == range(2, 5) and not at(file, 3).calls("cat")
    assert len(at(file, 9).calls("any", "mul_")) == 2 and at(file, 9).expression("mul")
    assert at(file, 10).loops() == []


def test_loops_are_found_up_the_stack(tmp_path):
    file = saved(tmp_path, PROGRAM)
    site = Site((Frame(file, 9, "step"), Frame(file, 12, "<module>")))
    assert [(frame.line, loop.lineno) for frame, loop in loops_around(site)] == [(9, 2), (12, 11)]


def test_a_line_of_another_function_or_a_broken_file_gives_no_statement(tmp_path):
    assert at(saved(tmp_path, PROGRAM), 5, "forward") is None
    assert at(saved(tmp_path, "def step(:\n", later_s=1), 1) is None


def test_a_notebook_cell_is_read_from_linecache(monkeypatch):
    for text in ("await work()\n", "x = 1\n"):
        monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, [text], "<cell>"))
        assert ast.unparse(at("<cell>", 1, "<module>").node) == text.strip()


def test_the_text_that_ran_outlasts_an_edit_until_the_new_text_runs(tmp_path):
    file = saved(tmp_path, "def step():\n    return 1\n")
    pin_source(runpy.run_path(file)["step"].__code__)
    saved(tmp_path, "def step():\n    return 2\n", later_s=1)
    assert at(file, 2).node.value.value == 1
    pin_source(runpy.run_path(file)["step"].__code__)
    assert at(file, 2).node.value.value == 2


def test_a_file_that_was_edited_before_the_recording_is_not_believed(tmp_path):
    file = saved(tmp_path, "def step():\n    return 1\n")
    loaded = runpy.run_path(file)["step"]
    saved(tmp_path, "def step():\n    x = 2\n    return x\n", later_s=1)
    pin_source(loaded.__code__)
    assert is_outdated(file) and source_of(file).lines == [] and at(file, 2) is None
    pin_source(runpy.run_path(file)["step"].__code__)
    assert not is_outdated(file) and at(file, 3)
