"""Running `torchtidy run` in the tests' own process. Use the `script_folder` fixture with it."""

import sys

import pytest

from torchtidy import cli

TRAINING = """
import torch

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step():
    hidden = torch.cat(model(torch.ones(8, 64)).chunk(8, dim=1), dim=1)
    hidden.tanh().sum().backward()
    optimizer.step()

"""


@pytest.fixture
def script_folder(tmp_path, monkeypatch):
    """An empty working directory, and afterwards the process as it was."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    yield
    for name in [name for name in sys.modules if name.startswith("tt_")]:
        del sys.modules[name]


def run(*arguments):
    return cli.main(["run", "--no-benchmark", *arguments])


def slugs_in(report):
    return [finding["pattern"] for finding in report["findings"] + report["minor"]]
