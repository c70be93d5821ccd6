"""Diagonal matrices that are built only to be multiplied."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.graph.families import TRANSPOSES
from torchtidy.graph.ops import Graph, Op, Size, Value
from torchtidy.graph.products import read_product
from torchtidy.graph.regions import in_order, is_plain_cast, operand, permutation, readers, sole_reader

_BATCHING = ("unsqueeze", "expand", "repeat", "tile")


@dataclass(eq=False)
class Scaling:
    """A product with a diagonal matrix, which scales the rows or the columns of the other operand."""

    op: Op
    other: Value
    of_rows: bool


@dataclass(eq=False)
class Diagonal:
    building: list[Op]
    entries: Value | None  # none for the identity
    batch: tuple[Size, ...]  # the leading dims of the entries
    uses: list[Scaling]

    @property
    def matrix(self) -> Value:
        return self.building[-1].output

    @property
    def ops(self) -> list[Op]:
        return in_order([*self.building, *(use.op for use in self.uses)])


def find_diagonals(graph: Graph) -> Iterator[Diagonal]:
    for op in graph.named("diag", "diagflat", "diag_embed", "eye"):
        diagonal = _read_diagonal(op) if op.phase == "forward" and not op.opaque else None
        if diagonal is None or is_seen(graph, diagonal.building):
            continue
        uses = [_read_use(reader, diagonal.matrix) for reader in readers(diagonal.matrix)]
        if uses and None not in uses:
            diagonal.uses = [use for use in uses if use]
            yield diagonal


def is_identity(op: Op) -> bool:
    return op.name == "eye" and op.output.shape[0] == op.output.shape[1] and not op.output.requires_grad


def with_casts(ops: list[Op]) -> list[Op]:
    """The ops, and the casts that follow them, which keep a 0 and a 1 what they are."""
    while (op := sole_reader(ops[-1].output)) and is_plain_cast(op):
        ops = [*ops, op]
    return ops


def is_seen(graph: Graph, building: list[Op]) -> bool:
    """Whether what the ops make is returned, or changed by another op."""
    values = [op.output for op in building]
    return any(value.escapes or not set(building).issuperset(graph.writers(value)) for value in values)


def _read_diagonal(op: Op) -> Diagonal | None:
    if op.name == "eye":
        return _read_scaled_identity(op) if is_identity(op) else None
    entries, ndim = operand(op), op.output.ndim
    if op.args.get("diagonal", op.args.get("offset")) != 0 or ndim != entries.ndim + 1:
        return None
    if op.name == "diag_embed" and {op.args["dim1"] % ndim, op.args["dim2"] % ndim} != {ndim - 2, ndim - 1}:
        return None
    return Diagonal(_still_diagonal([op]), entries, entries.shape[:-1], [])


def _read_scaled_identity(op: Op) -> Diagonal | None:
    building, size = _still_diagonal(with_casts([op])), op.output.shape[0]
    scaling = sole_reader(building[-1].output)
    if scaling is None or scaling.name != "mul" or len(set(scaling.inputs)) != 2:
        return Diagonal(building, None, (), [])
    entries = next(value for value in scaling.inputs if value is not building[-1].output)
    if size == 1 or entries.shape[-2:] not in ((size,), (1, size), (size, 1)):
        return None
    return Diagonal(_still_diagonal([*building, scaling]), entries, entries.shape[:-2], [])


def _still_diagonal(ops: list[Op]) -> list[Op]:
    """The ops, and those that follow and only transpose the matrix or repeat it for a batch."""
    while op := sole_reader(matrix := ops[-1].output):
        batch = list(range(matrix.ndim - 2))
        is_transposed = op.name in TRANSPOSES and permutation(op)[:-2] == batch
        is_batched = op.name in _BATCHING and op.output.shape[-2:] == matrix.shape[-2:] != (1, 1)
        if op.name == "unsqueeze":  # anywhere else it would move the batch dims
            is_batched = is_batched and op.output.shape == (1, *matrix.shape)
        elif is_batched:
            pairs = zip(matrix.shape[::-1], op.output.shape[::-1], strict=False)
            is_batched = all(before in (1, after) for before, after in pairs)
        # The entries will be converted once, so they may have been rounded once.
        is_first = matrix.dtype == ops[0].output.dtype and op.output.is_floating
        is_cast = is_plain_cast(op) and (is_first or op.output.dtype == matrix.dtype)
        if not (is_transposed or is_batched or is_cast):
            break
        ops = [*ops, op]
    return ops


def _read_use(op: Op, matrix: Value) -> Scaling | None:
    others = [value for value in op.inputs if value is not matrix]
    if len(others) != 1 or len(op.inputs) != 2 or not others[0].is_plain or not others[0].ndim:
        return None
    other = others[0]
    if op.name == "linear":
        return Scaling(op, other, False) if op.args["weight"] is matrix else None
    if op.name in ("matmul", "mv") and other.ndim == 1:
        return Scaling(op, other, False) if matrix.ndim == 2 else None
    product = read_product(op)
    if product is None or op.name == "baddbmm":
        return None
    side = product.operands.index(matrix)
    mine, theirs, result = product.labels[side], product.labels[1 - side], product.result
    summed = [label for label in mine[-2:] if label in theirs[-2:] and label not in result]
    if len(summed) != 1 or other.shape[theirs.index(summed[0])] != matrix.shape[-1]:
        return None
    (kept,) = set(mine[-2:]) - set(summed)
    renamed = [kept if label == summed[0] else label for label in theirs]
    # The result must be laid out as the other operand is, with batch dims that line up from the right.
    if kept in theirs or renamed != result[-len(renamed) :] or mine[:-2] != result[-len(mine) : -2]:
        return None
    return Scaling(op, other, theirs[-1] != summed[0])
