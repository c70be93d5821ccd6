"""Counts what a forward pass really copies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchtidy import compat

_JOINS = ("cat", "stack")
_COPIES = (*_JOINS, "clone", "copy_", "_to_copy", "index_select")


@dataclass
class Copies:
    nbytes: int = 0
    joined: int = 0  # tensors that go into a `cat` or `stack`
    cuts: int = 0  # calls that split or slice


def copies(function: Callable[..., Any], *inputs: torch.Tensor) -> Copies:
    found = Copies()

    class Counter(compat.dispatch_mode_base()):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            name = operator.overloadpacket.__name__
            found.nbytes += result.nbytes if name in _COPIES else 0
            found.joined += len(args[0]) if name in _JOINS else 0
            found.cuts += name in ("split", "split_with_sizes", "unbind", "slice", "select")
            return result

    inputs = tuple(given.clone() for given in inputs)
    with Counter():
        function(*inputs)
    return found
