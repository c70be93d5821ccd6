"""Tensors that depend on no input: masks, tables and grids."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from torchtidy.graph.components import components
from torchtidy.graph.families import TEMPLATES
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.purity import is_deterministic, is_handed_to_numpy
from torchtidy.graph.regions import data_inputs, in_order, is_number, is_view, kind, readers

from .changing_numbers import (
    assigns_fixed_number,
    is_generated,
    is_replaced,
    is_typed_out,
    number_may_change,
    stores_by_data,
)

_LITERALS = ("tensor", "lift_fresh", "empty", "detach_")  # what `torch.tensor` runs
# Making a buffer, or counting, in a few ops is too little to be worth keeping.
_FEW_OPS = 8
_TRIVIAL = frozenset(
    {*TEMPLATES, "zeros", "ones", "full", "arange", "fill_", "zero_", "scalar_tensor", *_LITERALS}
)


@dataclass(eq=False)
class Constant:
    ops: list[Op]
    results: list[Value]  # what the rest of the graph reads

    @property
    def is_certain(self) -> bool:
        """False where a buffer or a Python number goes in, which one step cannot show to be fixed."""
        from_formulas = any(
            op.name in _LITERALS and not is_typed_out(op.site) for op in self.ops if not op.inputs
        )
        return not (any(map(_takes_number, self.ops)) or self.buffers or from_formulas)

    @property
    def buffers(self) -> list[Value]:
        return list(dict.fromkeys(value for op in self.ops for value in data_inputs(op) if value.is_buffer))


def find_constants(graph: Graph) -> Iterator[Constant]:
    constant = graph.shared(constant_ops)
    for ops in components(
        in_order(constant), lambda op: [v.storage for v in (*data_inputs(op), *op.outputs)]
    ):
        results = [value for op in ops for value in op.outputs if _is_read(value, constant)]
        work = [op for op in ops if not is_view(op)]
        if results and (len(work) > _FEW_OPS or any(op.name not in _TRIVIAL for op in work)):
            yield Constant(ops, results)


def _takes_number(op: Op) -> bool:
    return any(is_number(op.args.get(side)) for side in ("self", "other"))


def _is_read(value: Value, constant: set[Op]) -> bool:
    return value.escapes or not constant.issuperset(value.users)


def constant_ops(graph: Graph) -> set[Op]:
    """The ops that give the same result in every step, into memory that nothing else changes."""
    constant = set(graph.ops)
    written: set[int] = set()

    def exclude(pending: list[Op]) -> None:
        while pending:
            op = pending.pop()
            if op not in constant:
                continue
            constant.remove(op)
            varying = list(op.outputs)
            for value in op.inputs if op.opaque and op.phase != "backward" else op.writes:
                if value.storage not in written:
                    written.add(value.storage)
                    varying += graph.aliases(value)
            pending += [value.producer for value in varying if value.producer is not None]
            pending += [user for value in varying for user in readers(value)]

    # Only the source shows these, which is ground enough for advice but not for a rewrite.
    generated, by_data = cache(is_generated), cache(stores_by_data)
    formulas = {op for op in graph.named(*_LITERALS) if graph.recorded and generated(op.site)}
    exclude([op for op in graph.ops if not _could_be_constant(op, is_formula=op in formulas)])
    if graph.recorded:
        exclude([op for op in graph.named("fill_", "copy_") if op in constant and by_data(op.site)])
        shared = (alias for op in graph.ops if is_handed_to_numpy(op) for alias in graph.aliases(op.output))
        exclude([value.producer for value in shared if value.producer is not None])
    exclude([user for value in graph.inputs if not _is_fixed(graph, value) for user in readers(value)])
    may_change = cache(number_may_change)
    exclude([op for op in constant if _takes_number(op) and may_change(kind(op), op.site)])
    # What is read before its last write, as a counter is, has no one value to keep.
    while True:
        last_writes = {value.storage: op for op in in_order(constant) for value in op.writes}
        early = [op for op in last_writes.values() if _is_read_before(graph, op, constant)]
        if not early:
            return constant
        exclude(early)


def _is_read_before(graph: Graph, writer: Op, constant: set[Op]) -> bool:
    aliases = (alias for value in writer.writes for alias in graph.aliases(value))
    return any(
        user not in constant and user.index < writer.index for alias in aliases for user in alias.users
    )


def _could_be_constant(op: Op, *, is_formula: bool) -> bool:
    if op.phase != "forward" or any(value.requires_grad for value in op.outputs):
        return False
    if is_formula or (op.name in _LITERALS and is_typed_out(op.site)):
        return True
    return (is_deterministic(op) or op.name == "clone") and not _has_dynamic_size(list(op.args.values()))


def _has_dynamic_size(argument: Any) -> bool:
    if isinstance(argument, Value):
        return _has_dynamic_size(argument.shape) or _has_dynamic_size(argument.stride)
    if isinstance(argument, (list, tuple)):
        return any(map(_has_dynamic_size, argument))
    return hasattr(argument, "free_symbols")


def _is_fixed(graph: Graph, value: Value) -> bool:
    if value.is_buffer:
        return not graph.writers(value) and not is_replaced(value.name, value.users[0].site)
    if any(user.name != "lift_fresh" for user in value.users):
        return False
    return all(
        is_typed_out(user.site) or (not value.ndim and assigns_fixed_number(user.site))
        for user in value.users
    )
