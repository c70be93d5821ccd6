import subprocess
import sys

import pytest
import torch

from torchtidy import compat
from torchtidy.errors import TorchtidyError


def test_a_missing_name_is_an_error_that_names_it_and_its_feature(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(TorchtidyError, match=r"following backward .* torch 2\..*_current_graph_task_id"):
        compat.is_in_backward()
    assert not compat.has_hooks(torch.nn.ReLU())


def test_an_error_in_the_users_module_stays_their_own():
    class Broken(torch.nn.Module):
        def forward(self):
            return self.missing

    with pytest.raises(AttributeError, match="missing"):
        compat.call_module(Broken())


def test_a_renamed_name_breaks_only_its_own_feature():
    script = """
import torch, torchtidy
del torch.autograd._record_function_with_args_enter, torch._C._swap_tensor_impl
from torchtidy import compat

def grow(x):
    out = x
    for _ in range(8):
        out = torch.cat([out, x + 1])
    return out

x = torch.ones(4, 4)
print(len(torchtidy.rewrite(torch.fx.symbolic_trace(grow), [x]).applied) > 0)
for name in ("open_range", "TENSOR_SWAP"):
    try:
        getattr(compat, name)
    except compat.UnsupportedTorch as error:
        print(error)
"""
    rewrote, *errors = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert rewrote == "True"
    assert [error.startswith("recording a step needs") for error in errors] == [True, True]
    assert "_record_function_with_args_enter" in errors[0]
