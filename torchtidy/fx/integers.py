"""Turns NumPy integers, which Dynamo traces as tensors, back into ints where they are sizes or dims."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from torchtidy import compat
from torchtidy.graph.families import CUTS, JOINS

_ARITHMETIC = frozenset(
    f"wrapped_{name}"
    for name in ("int64", "int32", "int16", "item", "add", "sub", "mul", "floordiv", "neg", "prod")
)
_READERS = _ARITHMETIC | {"add", "sub", "mul", "truediv"}
_TAKE_SIZES = frozenset({*CUTS, *JOINS, "getitem", "view", "reshape", "unflatten"})


def integer_inputs(gm: fx.GraphModule, inputs: Sequence[Any]) -> dict[int, int]:
    """The value of each input that serves as a size or a dim, by its position."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    return {
        position: int(given)
        for position, (node, given) in enumerate(zip(placeholders, inputs, strict=False))
        if _is_integer(given) and _leads_to_a_size(node)
    }


def integer_attributes(gm: fx.GraphModule) -> dict[str, int]:
    """The value of each attribute that serves as a size or a dim, as `symbolic_trace` stores a tensor."""
    nodes = gm.graph.find_nodes(op="get_attr")
    found = {str(node.target): attrgetter(node.target)(gm) for node in nodes if _leads_to_a_size(node)}
    changing = {node.target for node in nodes if not _is_only_read(node)}
    return {name: int(given) for name, given in found.items() if _is_integer(given) and name not in changing}


def with_integers(gm: fx.GraphModule, given: Mapping[Any, int]) -> fx.GraphModule:
    """The graph with plain ints for the sizes that are constant, or follow from those given.

    The keys are positions of inputs, or names of attributes.
    """
    if not given and not any(map(_is_arithmetic, gm.graph.nodes)):
        return gm
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    sources = [
        *enumerate(graph.find_nodes(op="placeholder")),
        *((node.target, node) for node in graph.find_nodes(op="get_attr")),
    ]
    known: dict[fx.Node, Any] = {
        node: torch.tensor(given[key], device="cpu") for key, node in sources if key in given
    }
    for node in graph.nodes:
        if _is_arithmetic(node) and known.keys() >= set(node.all_input_nodes) and _is_only_read(node):
            result = node.target(*fx.node.map_arg(node.args, known.__getitem__), **node.kwargs)
            if _is_integer(result) or type(result) is int:
                known[node] = result
        elif _takes_sizes(node):
            node.args, node.kwargs = _with_sizes(
                node, lambda read: int(known[read]) if read in known else read
            )
    for node in reversed(known):
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    module: fx.GraphModule = compat.module_like(gm, graph)
    return module


def while_integers_hold(
    special: Callable[..., Any], general: Callable[..., Any], expected: Mapping[int, int]
) -> Callable[..., Any]:
    def choose(*inputs: Any) -> Any:
        holds = all(inputs[position].item() == value for position, value in expected.items())
        return (special if holds else general)(*inputs)

    return choose


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call_") else ""


def _is_arithmetic(node: fx.Node) -> bool:
    if node.target is torch.tensor and not node.kwargs and type(node.args[0]) is int:
        return _leads_to_a_size(node)
    return _name(node) in _ARITHMETIC


def _is_integer(given: Any) -> bool:
    is_number = type(given) is torch.Tensor and given.ndim == 0 and given.is_cpu
    return is_number and given.dtype in (torch.int64, torch.int32, torch.int16)


def _takes_sizes(node: fx.Node) -> bool:
    return _name(node) in _TAKE_SIZES and "out" not in node.kwargs


def _with_sizes(node: fx.Node, convert: Callable[[fx.Node], Any]) -> Any:
    """The node's arguments, with `convert` applied to its sizes, but not to a tensor that indexes."""
    if _name(node) != "getitem":
        kwargs = {
            key: given if key in ("input", "tensor", "tensors") else fx.node.map_arg(given, convert)
            for key, given in node.kwargs.items()
        }
        return (*node.args[:1], *fx.node.map_arg(node.args[1:], convert)), kwargs

    def in_slice(index: Any) -> Any:
        return fx.node.map_arg(index, convert) if isinstance(index, slice) else index

    source, index = node.args
    return (source, tuple(map(in_slice, index)) if isinstance(index, tuple) else in_slice(index)), node.kwargs


def _leads_to_a_size(node: fx.Node) -> bool:
    sizes: list[fx.Node] = []
    for user in filter(_takes_sizes, node.users):
        _with_sizes(user, sizes.append)
    derived = (user for user in node.users if _name(user) in _ARITHMETIC)
    return _is_only_read(node) and (node in sizes or any(map(_leads_to_a_size, derived)))


def _is_only_read(node: fx.Node) -> bool:
    """Whether nothing could change it in place, or take a view through which that could be done."""
    return all(
        node not in user.args[:1] if _takes_sizes(user) else _name(user) in _READERS for user in node.users
    )
