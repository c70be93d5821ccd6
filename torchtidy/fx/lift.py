"""Reads an FX graph as a `Graph`, and remembers which node each op came from."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from torchtidy import compat
from torchtidy.errors import TorchtidyError
from torchtidy.fx.calls import FUNCTION
from torchtidy.fx.dispatch_probe import DispatchProbe, NotUnderstood
from torchtidy.fx.metadata import Metadata, NoMetadata, is_symbolic, leaves, size_of, values_of
from torchtidy.fx.modes import Mode
from torchtidy.fx.nodes import example_of
from torchtidy.fx.targets import changes_tensor_state, is_tracers_note, is_transform, transparent_callable
from torchtidy.graph.ops import Graph, Op, Value

# Keys of `node.meta`.
EMITTED_FUNCTION = "torchtidy_function"
INTERNAL_OUTPUTS = "internal_outputs"  # positions of outputs that are read, but that no caller gets


@dataclass
class Lifted:
    module: fx.GraphModule
    metadata: Metadata
    graph: Graph = field(init=False)
    ops: dict[fx.Node, list[Op]] = field(default_factory=dict)
    nodes: dict[Op, fx.Node] = field(default_factory=dict)
    modes: dict[Op, Mode] = field(default_factory=dict)
    # What each node gave, and what it saw of each node it read: an in-place op in between makes those differ.
    results: dict[fx.Node, Any] = field(default_factory=dict)
    reads: dict[fx.Node, dict[fx.Node, Any]] = field(default_factory=dict)
    switches: set[fx.Node] = field(default_factory=set)  # nodes that change a mode
    attributes: dict[Value, str] = field(default_factory=dict)  # weights of the modules that the graph calls
    outside: set[int] = field(default_factory=set)  # storages that code beyond the graph can reach
    returned: set[Value] = field(default_factory=set)  # what the caller gets


def lift(module: fx.GraphModule, example_inputs: Sequence[Any], like: Lifted | None = None) -> Lifted:
    """`like` is an earlier version of the same graph, from which ops' metadata is reused."""
    with compat.without_dispatch_modes():
        lifter = _Lifter(module, example_inputs, like.metadata if like else None)
        # Autocast would take the ops apart before the probe sees them. Each op is given its own mode instead.
        with Mode.current()._replace(autocast=()).entered():
            return lifter.run()


def _shape_env(inputs: Sequence[Any]) -> Any:
    for given in leaves(list(inputs)):
        is_dense = isinstance(given, torch.Tensor) and given.layout == torch.strided and not given.is_nested
        for size in (*given.shape, *given.stride()) if is_dense else (given,):
            if isinstance(size, torch.SymInt):
                return size.node.shape_env
    return None


class _Lifter:
    def __init__(
        self, module: fx.GraphModule, example_inputs: Sequence[Any], metadata: Metadata | None
    ) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        required = sum(not node.args for node in placeholders)
        if not required <= len(example_inputs) <= len(placeholders):
            raise TorchtidyError(
                f"the graph takes {len(placeholders)} inputs, but {len(example_inputs)} examples were given"
            )
        self._given = dict(zip(placeholders, example_inputs, strict=False))
        self._metadata = metadata or Metadata(_shape_env([*map(example_of, placeholders), *example_inputs]))
        self._lifted = Lifted(module, self._metadata)
        self._probe = DispatchProbe(self._metadata)
        self._switches = compat.mode_switches()
        self._mode = Mode.current()
        self._mode_before: dict[fx.Node, Mode] = {}
        self._successor: dict[Value, Value] = {}  # what an in-place op made of a value
        self._on_storage: dict[int, list[Value]] = defaultdict(list)
        self._storages: dict[int, int] = {}  # by the id of a torch storage
        self._attributes: dict[str, Any] = {}
        # Inside `vmap` or `grad` a tensor is not what it seems, and the graph does not say which ones.
        self._transformed = any(is_transform(node.target) for node in module.graph.nodes)

    def run(self) -> Lifted:
        lifted = self._lifted
        for node in lifted.module.graph.nodes:
            if picks_a_piece(node, lifted):  # without walking all the pieces for each of them
                whole = lifted.results[node.all_input_nodes[0]]
                lifted.reads[node], lifted.ops[node] = dict.fromkeys(node.all_input_nodes, whole), []
                lifted.results[node] = map_aggregate(whole[node.args[1]], self._latest)
                continue
            reads = {read: map_aggregate(lifted.results[read], self._latest) for read in node.all_input_nodes}
            lifted.reads[node] = reads
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), reads.__getitem__)
            ops, lifted.results[node] = self._visit(node, args, kwargs)
            lifted.ops[node] = ops
            for op in ops:
                lifted.nodes[op], lifted.modes[op] = node, self._mode
                self._track(op)
        lifted.graph = Graph(lifted.nodes, recorded=False, hints=self._metadata.hints)
        return lifted

    def _visit(self, node: fx.Node, args: Any, kwargs: Any) -> tuple[list[Op], Any]:
        if node.op == "placeholder":
            return [], self._input(self._given[node] if node in self._given else args[0], node)
        if node.op == "get_attr":
            return [], self._attribute(str(node.target))
        if node.op == "output":
            self._mark_returned(args[0], node.meta.get(INTERNAL_OUTPUTS, ()))
            return [], None
        if node.op == "call_function" and node.target in self._switches:
            self._switch(node, args, kwargs)
            return [], None
        if node.target is operator.getitem and isinstance(args[0], (list, tuple)) and not values_of(args[1]):
            return [], args[0][self._metadata.hint(args[1]) if is_symbolic(args[1]) else args[1]]
        if is_tracers_note(node):
            return [], None
        try:
            return self._understood(node, args, kwargs)
        except (NotUnderstood, NoMetadata):
            return self._opaque(node, args, kwargs)

    def _understood(self, node: fx.Node, args: Any, kwargs: Any) -> tuple[list[Op], Any]:
        read = values_of((args, kwargs))
        if not all(value.is_plain for value in read):
            raise NotUnderstood
        if node.meta.get(EMITTED_FUNCTION):
            op = Op(FUNCTION, {"function": node.target, "args": list(args)}, ())
            return [self._metadata.complete(op, self._mode)], op.outputs
        function: Callable[..., Any] | None = transparent_callable(node, self._lifted.module)
        if function is None or (read and all(value.is_number for value in read)):
            raise NotUnderstood
        if isinstance(function, torch.nn.Module):
            names = [name for name, _ in (*function.named_parameters(), *function.named_buffers())]
            weights = {name: self._attribute(f"{node.target}.{name}") for name in names}
            function, args, kwargs = partial(_call_with, function), (weights, args, kwargs), {}
        ops, result = self._probe.ops_of(function, args, kwargs, self._mode)
        if not (ops or result is not None) or not _agrees(result, example_of(node)):
            raise NotUnderstood
        return ops, result

    def _opaque(self, node: fx.Node, args: Any, kwargs: Any) -> tuple[list[Op], Any]:
        read = values_of((args, kwargs))
        example = example_of(node)
        if changes_tensor_state(node):
            for value in read[:1]:
                for alias in self._on_storage[value.storage]:
                    alias.is_plain = False
            example = None
        for source, seen in self._lifted.reads[node].items():
            if isinstance(seen, Value) and has_storage(example_of(source)):
                self._storages[id(example_of(source).untyped_storage())] = seen.storage
        result = self._metadata.unknown() if example is None else map_aggregate(example, self._opaque_result)
        outputs = values_of(result)
        if not read and example is None:
            self._mode = self._mode._replace(region=self._mode.region + 1)
        self._lifted.outside.update(value.storage for value in (*read, *outputs))
        name = getattr(node.target, "__name__", str(node.target))
        op = Op(
            f"python::{name}", {"inputs": read}, tuple(outputs), opaque=True, grad_enabled=self._mode.grad
        )
        return [op], result

    def _opaque_result(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._tensor(leaf, leaf)
        if isinstance(leaf, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return self._metadata.number("float64" if isinstance(leaf, torch.SymFloat) else "int64")
        return leaf if leaf is None else self._metadata.unknown()

    def _input(self, given: Any, node: fx.Node) -> Any:
        example = example_of(node)
        if isinstance(given, torch.Tensor):
            value = self._tensor(example if isinstance(example, torch.Tensor) else given, given)
            value.name = node.name
            return value
        if isinstance(given, (list, tuple, dict)):
            return map_aggregate(given, self._nested_input)
        given = size_of(given if example is None else example)
        if is_symbolic(given):
            return given if self._metadata.is_known(given) else self._metadata.number("int64")
        if isinstance(given, (int, float, torch.SymFloat)) and not isinstance(given, bool):
            # Dynamo guards a number that it has made constant. Any other may differ in the next call.
            is_fixed = isinstance(example, (int, torch.SymInt))
            return (
                given if is_fixed else self._metadata.number("int64" if isinstance(given, int) else "float64")
            )
        return self._metadata.unknown()

    def _nested_input(self, leaf: Any) -> Any:
        return self._tensor(leaf, leaf) if torch.is_tensor(leaf) else leaf

    def _attribute(self, name: str) -> Any:
        if name not in self._attributes:
            found = operator.attrgetter(name)(self._lifted.module)
            value = (
                self._tensor(found, found) if isinstance(found, torch.Tensor) else self._metadata.unknown()
            )
            self._attributes[name] = value
            self._lifted.attributes[value] = name
        return self._latest(self._attributes[name])

    def _tensor(self, described: torch.Tensor, actual: torch.Tensor) -> Value:
        """A tensor from beyond the graph. Dynamo's description has its symbolic sizes, but not its type."""
        storage = self._metadata.new_storage()
        if has_storage(actual):
            storage = self._storages.setdefault(id(actual.untyped_storage()), storage)
        value = self._metadata.value_of(described, storage)
        value.is_plain &= not self._transformed and self._metadata.value_of(actual).is_plain
        value.is_parameter = isinstance(actual, torch.nn.Parameter)
        self._lifted.outside.add(storage)
        self._on_storage[storage].append(value)
        return value

    def _latest(self, leaf: Any) -> Any:
        if not isinstance(leaf, Value) or leaf not in self._successor:
            return leaf
        latest = leaf
        while latest in self._successor:
            latest = self._successor[latest]
        self._successor[leaf] = latest
        return latest

    def _track(self, op: Op) -> None:
        for value in op.outputs:
            value.is_plain &= not self._transformed
            self._on_storage[value.storage].append(value)
        if not updates_in_place(op):
            return
        self._successor[op.writes[0]] = op.output
        if op.output.requires_grad and not op.writes[0].requires_grad:
            # Writing a gradient's path into one view puts the whole buffer on it.
            for alias in self._on_storage[op.output.storage]:
                alias.requires_grad = alias.is_floating

    def _mark_returned(self, outputs: Any, internal: Any) -> None:
        for position, output in enumerate(outputs if isinstance(outputs, (list, tuple)) else [outputs]):
            for value in values_of(output):
                value.escapes = True
                if position not in internal:
                    self._lifted.returned.add(value)

    def _switch(self, node: fx.Node, args: Any, kwargs: Any) -> None:
        self._lifted.switches.add(node)
        mode = self._mode_before[node] = self._mode
        kind = self._switches[node.target]
        if kind == "grad":
            mode = mode._replace(grad=bool(args[0]) and not mode.inference)
        elif kind == "inference":
            mode = mode._replace(inference=bool(args[0]), grad=not args[0])
        elif kind == "autocast":
            mode = mode.with_autocast(*args, **kwargs)
        else:
            entry = node.all_input_nodes[0]
            outer = self._mode_before[entry]
            if self._switches[entry.target] == "autocast":
                mode = mode._replace(autocast=outer.autocast)
            else:
                mode = mode._replace(grad=outer.grad, inference=outer.inference)
        self._mode = mode


def picks_a_piece(node: fx.Node, lifted: Lifted) -> bool:
    is_pick = node.target is operator.getitem and isinstance(node.args[1], int)
    return (
        is_pick
        and isinstance(node.args[0], fx.Node)
        and isinstance(lifted.results[node.args[0]], (list, tuple))
    )


def updates_in_place(op: Op) -> bool:
    """Whether the op's result is the very tensor that it wrote."""
    return bool(op.writes) and op.name.endswith("_") and op.writes[0] is op.args.get("self")


def has_storage(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return is_dense and not tensor.is_nested and not compat.is_wrapped(tensor)


def _agrees(result: Any, example: Any) -> bool:
    """A check of our reading of a node against the tracer's, where it left one."""
    if not isinstance(example, torch.Tensor):
        return True
    if not isinstance(result, Value) or f"torch.{result.dtype}" != str(example.dtype):
        return False
    sizes = zip(result.shape, example.shape, strict=False)
    fixed = [(ours, theirs) for ours, theirs in sizes if isinstance(ours, int) and isinstance(theirs, int)]
    return result.ndim == example.ndim and all(ours == theirs for ours, theirs in fixed)


def _call_with(module: torch.nn.Module, weights: dict[str, Any], args: Any, kwargs: Any) -> Any:
    # `functional_call` writes to the dict, and `map_aggregate` has made it immutable.
    return torch.func.functional_call(module, dict(weights), args, kwargs)
