"""Writes a new FX graph with a round's edits in it. A node that no edit touches is copied as it is."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from torchtidy import compat
from torchtidy.fx.calls import FUNCTION, LITERAL, call_for, operator_for, schema_of
from torchtidy.fx.lift import EMITTED_FUNCTION, Lifted, picks_a_piece, updates_in_place
from torchtidy.fx.liveness import Edits, has_effect
from torchtidy.fx.metadata import is_symbolic, leaves, size_of, values_of
from torchtidy.graph.ops import Op, Value

CONSTANT_PREFIX = "_torchtidy_constant_"
_ORIGIN_KEYS = ("stack_trace", "nn_module_stack")


class Writer:
    """Turns ops into nodes, and knows where in the new graph each value and size can be had."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._homes: dict[Value, tuple[fx.Node, tuple[Any, ...]]] = {}
        self._sizes: dict[Any, Any] = {}
        self._dims: dict[Any, tuple[Value, int]] = {}

    def bind(self, result: Any, node: fx.Node, path: tuple[Any, ...] = ()) -> None:
        if isinstance(result, (list, tuple, dict)):
            for key, item in result.items() if isinstance(result, dict) else enumerate(result):
                self.bind(item, node, (*path, key))
        elif isinstance(result, Value):
            if result not in self._homes or (self._homes[result][1] and not path):
                self._homes[result] = node, path
            for dim, size in enumerate(result.shape):
                if not isinstance(size, int):
                    self._dims.setdefault(size, (result, dim))
        elif is_symbolic(result) and not path:
            self._sizes.setdefault(result, node)

    def has(self, value: Value) -> bool:
        return value in self._homes

    def node_for(self, leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return self._size(size_of(leaf))
        node, path = self._homes[leaf]
        for key in path:
            node = self.graph.call_function(operator.getitem, (node, key))
        self._homes[leaf] = node, ()
        return node

    def write(self, op: Op, argument: Callable[[Any], Any]) -> fx.Node:
        args = {name: map_aggregate(given, argument) for name, given in op.args.items()}
        node = self.graph.call_function(*call_for(op.name, op.overload, args))
        if op.name == FUNCTION:
            node.meta[EMITTED_FUNCTION] = True
        if updates_in_place(op):
            self.bind(op.output, args["self"])
        else:
            self.bind(op.outputs if _returns_many(op) else op.output, node)
        return node

    def _size(self, size: Any) -> Any:
        if not is_symbolic(size):
            return size
        if size not in self._sizes:
            if size in self._dims:
                value, dim = self._dims[size]
                self._sizes[size] = self.graph.call_method("size", (self.node_for(value), dim))
            elif size.is_Symbol:
                raise LookupError(f"no input has the size {size}")
            else:
                tracer = fx.proxy.GraphAppendingTracer(self.graph)
                symbols = {symbol: fx.Proxy(self._size(symbol), tracer) for symbol in size.free_symbols}
                self._sizes[size] = compat.evaluate_size(size, symbols).node
        return self._sizes[size]


def _returns_many(op: Op) -> bool:
    if len(op.outputs) != 1 or op.name == FUNCTION:
        return True
    return op.name not in ("item", LITERAL) and schema_of(operator_for(op.name, op.overload)).returns_list


def as_function(ops: Iterable[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> fx.GraphModule:
    """Some ops on their own, as a function of `inputs` that returns a tuple."""
    writer = Writer()
    for position, value in enumerate(inputs):
        writer.bind(value, writer.graph.placeholder(f"input_{position}"))
    for op in ops:
        writer.write(op, writer.node_for)
    writer.graph.output(tuple(writer.node_for(value) for value in outputs))
    return fx.GraphModule(torch.nn.Module(), writer.graph)


def lower(lifted: Lifted, edits: Edits) -> fx.GraphModule:
    return _Lowering(lifted, edits).run()


class _Lowering:
    def __init__(self, lifted: Lifted, edits: Edits) -> None:
        self._lifted, self._edits = lifted, edits
        self._writer = Writer()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._beside: dict[tuple[int, int], list[Op]] = defaultdict(list)
        self._attributes: dict[str, Any] = {}
        self._live, self._wanted = self._sweep()
        for op in sorted(edits.emitted, key=edits.position):
            if op in self._live:
                self._beside[edits.emitted[op][:2]].append(op)

    def run(self) -> fx.GraphModule:
        source = self._lifted.module
        for node in source.graph.nodes:
            ops = self._lifted.ops[node]
            if not ops:
                self._copy_plumbing(node)
            elif self._stays_whole(node, ops):
                self._write_beside(ops[0], -1)
                self._copy(node)
                self._write_beside(ops[-1], 1)
            else:
                for op in ops:
                    self._write_beside(op, -1)
                    if op in self._live:
                        self._inherit(self._writer.write(op, self._substituted), op)
                    self._write_beside(op, 1)
        self._drop_unused_plumbing()
        return _module_for(self._writer.graph, source, self._attributes)

    def _sweep(self) -> tuple[set[Op], set[Value]]:
        """The ops that still run, and the values that an edit refers to."""
        edits, graph = self._edits, self._lifted.graph
        read = {self._stands_for(value) for op in graph.ops for value in op.outputs if value.escapes}
        live: set[Op] = set()
        for op in sorted((*graph.ops, *edits.emitted), key=edits.position, reverse=True):
            is_new = op in edits.emitted
            was_idle = not is_new and not any(value.users or value.escapes for value in op.outputs)
            is_root = has_effect(op) or (was_idle and op not in edits.matched)
            if op not in edits.erased and (is_root or not read.isdisjoint(op.outputs)):
                live.add(op)
                read.update(op.inputs if is_new else map(self._stands_for, op.inputs))
        wanted = {value for op in edits.emitted if op in live for value in op.inputs}
        return live, {*wanted, *edits.replaced, *edits.replaced.values()}

    def _stands_for(self, value: Value) -> Value:
        edits = self._edits
        while value not in edits.replaced and value.producer in edits.erased and value.producer.writes:
            value = value.producer.writes[0]
        return edits.replaced.get(value, value)

    def _stays_whole(self, node: fx.Node, ops: list[Op]) -> bool:
        if not self._live.issuperset(ops):
            return False
        if len(ops) == 1:
            return True
        inner = {value for op in ops for value in op.outputs} - set(values_of(self._lifted.results[node]))
        gaps = [(op.index, 1) for op in ops[:-1]] + [(op.index, -1) for op in ops[1:]]
        return inner.isdisjoint(self._wanted) and not any(gap in self._beside for gap in gaps)

    def _write_beside(self, op: Op, side: int) -> None:
        for emitted in self._beside.get((op.index, side), ()):
            self._inherit(self._writer.write(emitted, self._node_for), op)

    def _inherit(self, node: fx.Node, op: Op) -> None:
        origin = self._lifted.nodes[op].meta
        node.meta.update({key: origin[key] for key in _ORIGIN_KEYS if key in origin})

    def _copy_plumbing(self, node: fx.Node) -> None:
        """A node without ops: an input, the output, a mode switch, a size, or one piece out of a tuple."""
        is_optional = node.op.startswith("call") and node not in self._lifted.switches
        if not is_optional or all(self._is_intact(node, read) for read in node.all_input_nodes):
            self._copy(node)

    def _is_intact(self, node: fx.Node, read: fx.Node) -> bool:
        seen, made = self._lifted.reads[node][read], self._lifted.results[read]
        if picks_a_piece(node, self._lifted):
            seen, made = self._lifted.results[node], made[node.args[1]]
        pairs = zip(leaves(seen), leaves(made), strict=True)
        return read in self._copies and all(
            now is then and now not in self._edits.replaced for now, then in pairs if isinstance(now, Value)
        )

    def _copy(self, node: fx.Node) -> None:
        def argument(read: fx.Node) -> Any:
            if self._is_intact(node, read):
                return self._copies[read]
            return map_aggregate(self._lifted.reads[node][read], self._substituted)

        copy = self._copies[node] = self._writer.graph.node_copy(node, argument)
        for op in self._lifted.ops[node]:
            if updates_in_place(op) and op.writes[0].producer not in self._lifted.ops[node]:
                self._writer.bind(op.output, self._substituted(op.writes[0]))
        self._writer.bind(self._lifted.results[node], copy)

    def _substituted(self, leaf: Any) -> Any:
        return self._node_for(self._stands_for(leaf) if isinstance(leaf, Value) else leaf)

    def _node_for(self, leaf: Any) -> Any:
        if isinstance(leaf, Value) and not self._writer.has(leaf):
            name = self._lifted.attributes.get(leaf)
            if name is None:
                name = self._new_attribute(self._edits.constants[leaf])
            self._writer.bind(leaf, self._writer.graph.create_node("get_attr", name))
        return self._writer.node_for(leaf)

    def _new_attribute(self, tensor: Any) -> str:
        number = len(self._attributes)
        while hasattr(self._lifted.module, name := f"{CONSTANT_PREFIX}{number}") or name in self._attributes:
            number += 1
        self._attributes[name] = tensor
        return name

    def _drop_unused_plumbing(self) -> None:
        for node, copy in reversed(self._copies.items()):
            is_plumbing = not self._lifted.ops[node] and node not in self._lifted.switches
            if is_plumbing and node.op.startswith("call") and not copy.users:
                self._writer.graph.erase_node(copy)


def _module_for(graph: fx.Graph, source: fx.GraphModule, constants: dict[str, Any]) -> fx.GraphModule:
    """A module that shares the source's weights under the same names. Constants stay out of its state."""
    module: fx.GraphModule = compat.module_like(source, graph)
    for name, tensor in constants.items():
        setattr(module, name, tensor)
    return module
