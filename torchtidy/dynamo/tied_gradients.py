"""A rewrite that batches work makes backward visit inputs which an unused result would have kept it from.

Their gradients stay None, but autograd still calls their hooks, with None.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import fx

from torchtidy import compat
from torchtidy.fx.metadata import leaves
from torchtidy.fx.nodes import example_of


def unless_hooks_would_notice(
    rewritten: Callable[..., Any], before: fx.GraphModule, after: fx.GraphModule
) -> Callable[..., Any]:
    tracked = [_requires_grad(node) for node in _results(before)]
    pairs = zip(_results_reached(before, tracked), _results_reached(after, tracked), strict=True)
    inputs = before.graph.find_nodes(op="placeholder")
    tied = [at for at, (old, new) in enumerate(pairs) if old and new & ~old and _requires_grad(inputs[at])]

    def choose(*inputs: Any) -> Any:
        is_watched = any(_may_have_hooks(inputs[at]) for at in tied)
        return (before.forward if is_watched else rewritten)(*inputs)

    return choose if tied else rewritten


def _may_have_hooks(tensor: torch.Tensor) -> bool:
    return not tensor.is_leaf or compat.has_gradient_hooks(tensor)


def _requires_grad(node: Any) -> bool:
    return isinstance(node, fx.Node) and bool(getattr(example_of(node), "requires_grad", False))


def _results(gm: fx.GraphModule) -> list[Any]:
    return list(leaves(gm.graph.output_node().args))


def _results_reached(gm: fx.GraphModule, tracked: list[bool]) -> list[int]:
    """For each input, a bit for each result with a gradient that depends on it."""
    reached: dict[fx.Node, int] = {}
    for position, (result, is_tracked) in enumerate(zip(_results(gm), tracked, strict=True)):
        if is_tracked:
            reached[result] = reached.get(result, 0) | 1 << position
    for node in reversed(gm.graph.nodes):
        reached[node] = reduce(or_, (reached[user] for user in node.users), reached.get(node, 0))
    return [reached[node] for node in gm.graph.find_nodes(op="placeholder")]
