"""Tensors copied along a dim, only to be read by ops that would broadcast them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.graph.components import components
from torchtidy.graph.families import CATS, MATMULS, RESHAPES, TRANSPOSES
from torchtidy.graph.ops import Graph, Op, Size, Value
from torchtidy.graph.regions import in_order, kind, operand, sole_reader

PRODUCTS = MATMULS | {"einsum", "baddbmm"}
# Ops that read a stride of 0 as it is, where others would first make the copy themselves.
_BROADCASTING = PRODUCTS | {
    *("add", "sub", "rsub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "bitwise_and", "bitwise_or"),
    *("__and__", "__or__", "where", "masked_fill", "copy", *CATS, "stack"),
    *("gather", "scatter", "scatter_add", "take_along_dim"),
    *("cosine_similarity", "pairwise_distance", "mse_loss", "l1_loss", "scaled_dot_product_attention"),
}


@dataclass(eq=False)
class Copy:
    """`source.reshape(compact).expand(shape)`, then `transposes`, has the same elements as `result`."""

    ops: list[Op]  # the first one copies
    source: Value
    compact: list[Size]
    shape: list[Size]
    transposes: list[Op]
    result: Value


@dataclass(eq=False)
class Copies:
    """Copies that meet in the same readers."""

    copies: list[Copy]
    readers: list[Op]

    @property
    def ops(self) -> list[Op]:
        return in_order([*self.readers, *(op for copy in self.copies for op in copy.ops)])


def find_copies(graph: Graph) -> Iterator[Copies]:
    candidates = graph.named("repeat", "tile", "repeat_interleave", "contiguous", "clone")
    copies = {op: copy for op in candidates if op.phase == "forward" and (copy := _read(graph, op))}
    for ops in components(list(copies), lambda op: copies[op].result.users):
        group = [copies[op] for op in ops]
        yield Copies(group, in_order(op for copy in group for op in copy.result.users))


def _read(graph: Graph, op: Op) -> Copy | None:
    source = operand(op)
    runs = _runs(op, source) if source.is_plain and len(op.inputs) == 1 and not op.opaque else []
    if not any(is_copy for _, is_copy in runs) or graph.writers(op.output):
        return None
    ops, result = [op], op.output
    while (reader := sole_reader(result)) and reader.name in RESHAPES and reader.inputs == [result]:
        ops.append(reader)
        result = reader.output
    compact, shape = _compact(runs, result.shape), list(result.shape)
    transposes = []
    while (reader := sole_reader(result)) and reader.name in TRANSPOSES:
        transposes.append(reader)
        result = reader.output
    if compact is None or result.dtype != source.dtype or result.escapes or not result.users:
        return None
    if not all(kind(reader) in _BROADCASTING and not reader.random for reader in result.users):
        return None
    if op.name in ("contiguous", "clone"):
        assert source.producer is not None
        ops, source = [op, source.producer, *ops[1:]], operand(source.producer)
    return Copy(ops + transposes, source, compact, shape, transposes, result)


def _runs(op: Op, source: Value) -> list[tuple[Size, bool]]:
    """The result as nested loops, outermost first: each one's length, and whether it only repeats."""
    if op.name in ("contiguous", "clone"):
        if source.producer is None or source.producer.name not in ("expand", "broadcast_to"):
            return []
        before = operand(source.producer).shape
        sizes = (1,) * (source.ndim - len(before)) + before
        loops = [(size, small == 1) for size, small in zip(source.shape, sizes, strict=True)]
    elif op.name == "repeat_interleave":
        dim = op.args["dim"]
        cut = source.ndim if dim is None or not source.ndim else dim % source.ndim + 1
        loops = [(size, False) for size in source.shape]
        loops.insert(cut, (op.args["repeats"], True))
    else:
        counts, ndim = operand(op, 1), op.output.ndim
        counts = [1] * (ndim - len(counts)) + list(counts)
        sizes = (1,) * (ndim - source.ndim) + source.shape
        loops = [loop for n, size in zip(counts, sizes, strict=True) for loop in ((n, True), (size, False))]
    runs: list[tuple[Size, bool]] = []
    for length, is_copy in loops:
        if length == 0:
            return []
        if runs and runs[-1][1] == is_copy:
            runs[-1] = (runs[-1][0] * length, is_copy)
        elif length != 1:
            runs.append((length, is_copy))
    return runs


def _compact(runs: list[tuple[Size, bool]], shape: tuple[Size, ...]) -> list[Size] | None:
    """The shape with 1 where it repeats, unless some dim holds both copies and distinct elements."""
    remaining, compact = runs[::-1], []
    for size in shape:
        if size == 1:
            compact.append(1)
            continue
        if not remaining:
            return None
        length, is_copy = remaining.pop()
        compact.append(1 if is_copy else size)
        if length == size:
            continue
        if isinstance(length, int) and isinstance(size, int):
            rest = None if length % size else length // size
        else:
            rest = length / size if (length / size).is_integer else None
        if rest is None:
            return None
        remaining.append((rest, is_copy))
    return compact
