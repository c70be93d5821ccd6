"""`torchtidy bench --shapes` on a recipe that someone else wrote."""

import pytest

from torchtidy.cli import main
from torchtidy.estimate.recipe import Output, Recipe, RecipeOp
from torchtidy.measure.stand_ins import TensorSpec

FIRST, LAST = {"at": 0}, {"at": -1}
FACTORY = {"dtype": None, "layout": None, "device": None, "pin_memory": None}


def op(name, overload="default", results=1, **args):
    return RecipeOp(name, overload, args, results, False)


def token(*calls, shape=(4,), stride=(1,), dtype="float32", high=1):
    given = TensorSpec(shape, stride, dtype, "cpu", False, high - 1, high)
    return Recipe([given], list(calls), [Output(-1, False, False)], [], None, "cpu").encode()


def refusal(capsys, shapes):
    assert main(["bench", "split-cat", "--shapes", shapes]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("name", ["from_file", "aten::from_file"])
def test_a_recipe_cannot_write_a_file(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("my own notes")
    mapped = op(name, filename="notes", shared=True, size=12, **FACTORY | {"dtype": "uint8"})
    assert "not among the tensor ops" in refusal(capsys, token(mapped, op("zero_", self=LAST)))
    assert (tmp_path / "notes").read_text() == "my own notes"


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (token(op("prims::sin", self=FIRST)), "not among"),
        (token(op("sin", "__class__", self=FIRST)), "not among"),
        (token(op("sin", "out", self=FIRST, out=FIRST)), "not among"),
        (token(op("_reshape_alias", self=FIRST, size=[9], stride=[9])), "not among"),
        (token(op("sin", other=FIRST)), "other arguments"),
        (token(op("sin", self={"at": 5})), "neither a tensor"),
        (token(*[op("sin", self=FIRST)] * 100_001), "over 100,000 ops"),
        (token(op("unbind", "int", 10**9, self=FIRST, dim=0)), "over 500,000 tensors"),
        (token(op("unbind", "int", self=FIRST, dim=0), shape=(10**7,), stride=(0,)), "over 500,000 tensors"),
        (token(op("sin", self=FIRST), shape=(2**40,)), "elements"),
        (token(op("sin", self=FIRST), shape=(2,), stride=(2**45,)), "MiB are free"),
        (token(op("sin", self=FIRST), dtype="save"), "impossible dtype"),
        (token(op("ones", size=[2**40], **FACTORY)), "elements"),
        (token(op("expand", self=FIRST, size=[2**50, 4], implicit=False)), "elements"),
        (token(op("bincount", self=FIRST, weights=None, minlength=0), dtype="int64", high=2**42), "are free"),
    ],
    ids=lambda value: value[:20] if " " in value else "",
)
def test_the_rest_is_refused_in_one_line(shapes, cause, capsys):
    assert cause in refusal(capsys, shapes)
