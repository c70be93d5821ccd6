"""Puts recorded selects back together as subscripts.

`m[a, b] = y` is one call from Python, and records as five ops. Replayed as five calls it takes twice as long.
"""

import operator
from typing import Any

import torch
from torch import fx


def restore_subscripts(graph: fx.Graph) -> None:
    subscripts: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.target is torch.select:
            _as_subscript(node, subscripts)
        elif node.target is torch.Tensor.copy_ and not node.users and _is_only_for(node.args[0], subscripts):
            piece, source = node.all_input_nodes[0], node.args[1]
            if source is not piece:
                node.target, node.args, node.kwargs = operator.setitem, (*piece.args, source), {}
                graph.erase_node(piece)


def _as_subscript(select: fx.Node, subscripts: set[fx.Node]) -> None:
    source: Any
    dim: Any
    source, dim, index = select.args
    if dim < 0:
        return
    before: tuple[Any, ...] = ()
    absorbed = []
    if isinstance(index, fx.Node) and index.target is torch.Tensor.item and len(index.users) == 1:
        absorbed.append(index)
        index = index.args[0]
    if _is_only_for(source, subscripts) and dim >= (kept := source.args[1].count(slice(None))):
        absorbed.append(source)
        (source, before), dim = source.args, dim - kept
    select.target, select.args = operator.getitem, (source, (*before, *[slice(None)] * dim, index))
    subscripts.add(select)
    for node in absorbed:
        select.graph.erase_node(node)


def _is_only_for(node: Any, subscripts: set[fx.Node]) -> bool:
    return node in subscripts and len(node.users) == 1
