"""Private torch names stay in `torchtidy/compat`."""

import ast
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
OBJECTS = (torch.nn.Linear(1, 1), torch.ones(1), torch.fx.Graph(), iter(torch.utils.data.DataLoader([0])))
MEMBERS = {name for each in OBJECTS for name in dir(each) if re.match(r"_[a-z]", name)}
PRIVATE_PATH = re.compile(r"(torch|nn|fx)(\.\w+)*\._[A-Za-z][\w.]*")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
            if node.attr in MEMBERS and ast.unparse(node.value) not in ("self", "cls"):
                yield node.attr
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        yield from filter(PRIVATE_PATH.fullmatch, names)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.f()",
        "'torch._ops'",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "layer._forward_hooks",
    ],
)
def test_the_search_finds_each_way_to_use_one(source):
    assert list(private_names(source))


def test_no_other_file_uses_one():
    files = [path for top in ("torchtidy", "patterns") for path in (ROOT / top).rglob("*.py")]
    found = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in files
        if path.parent.name != "compat"
        for name in private_names(path.read_text())
    }
    assert not found, "move these to torchtidy/compat"
