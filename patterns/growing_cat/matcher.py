"""Tensors that grow by being joined again and again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchtidy.graph.families import CATS, JOINS, PICKS, dim_of
from torchtidy.graph.ops import Graph, Op, Size, Value
from torchtidy.graph.regions import in_order, operand


@dataclass(eq=False)
class PieceView:
    """A select or slice of a joined tensor, such as `history[-1]`, that lies within one of its pieces."""

    op: Op
    join: Op
    piece: Value
    start: Size  # within the piece


@dataclass(eq=False)
class Growth:
    """Joins that each hold all of the one before.

    They are "chained" where each takes the last one's result, of which other ops see single pieces at most;
    "rejoined" where each joins a longer list from scratch, and only the last is read; and "read" where other
    ops read the tensor as it grows, in either way. One that grows "across steps" has a single join in each.
    """

    form: Literal["chained", "read", "rejoined", "across steps"]
    joins: list[Op]

    @property
    def dim(self) -> int:
        return dim_of(self.joins[-1])

    @property
    def ops(self) -> list[Op]:
        views = (user for join in self.joins[:-1] if self.form == "chained" for user in join.output.users)
        return in_order([*self.joins, *views, *(view.op for view in self.piece_views)])

    @property
    def piece_views(self) -> list[PieceView]:
        stages = (join.output for join in self.joins[:-1] if self.form == "chained")
        return [view for stage in stages for user in stage.users if (view := _piece_view(user, stage))]

    @property
    def result(self) -> Value:
        return self.joins[-1].output

    @property
    def appends(self) -> bool:
        """Whether each new piece goes to the end."""
        order = [join.index for _, join in self.pieces()]
        return order == sorted(order)

    def pieces(self) -> list[tuple[Value, Op]]:
        """The parts of the result in order, each with the join that first copied it."""
        if self.joins[-2].output not in _parts(self.joins[-1]):
            first = {piece: join for join in reversed(self.joins) for piece in operand(join)}
            return [(piece, first[piece]) for piece in operand(self.joins[-1])]
        before: list[tuple[Value, Op]] = []  # nearest first
        after: list[tuple[Value, Op]] = []
        grown: Value | None = None
        for join in self.joins:
            tensors = _parts(join)
            at = -1 if grown is None else tensors.index(grown)
            before += [(piece, join) for piece in reversed(tensors[: max(at, 0)])]
            after += [(piece, join) for piece in tensors[at + 1 :]]
            grown = join.output
        return before[::-1] + after


def find_growth(graph: Graph) -> Iterator[Growth]:
    joins = [op for op in graph.named(*JOINS) if op.phase != "backward" and not op.opaque]
    private = _chains(graph, joins, is_private=True)
    yield from (Growth("chained", chain) for chain in private)
    taken = {op for chain in private for op in chain}
    joins = [op for op in joins if op not in taken]
    yield from (Growth("read", chain) for chain in _chains(graph, joins, is_private=False))
    yield from _rejoined(graph, joins)


def _parts(join: Op) -> list[Value]:
    """What the op joins. In `stack([*earlier, new])`, an earlier stack stands for all of its rows."""
    tensors: list[Value] = operand(join)
    for at, row in enumerate(tensors if join.name == "stack" else ()):
        source = operand(row.producer) if row.producer and row.producer.name in PICKS else None
        if source and source.producer and source.producer.name == "stack" and source.ndim == join.output.ndim:
            count = source.shape[dim := dim_of(join)]
            rows = tensors[at : at + count] if isinstance(count, int) else []
            is_whole = len(rows) == count and all(
                _is_row(each, source, dim, n) for n, each in enumerate(rows)
            )
            return [*tensors[:at], source, *tensors[at + count :]] if is_whole else tensors
    return tensors


def _is_row(value: Value, source: Value, dim: int, index: int) -> bool:
    op = value.producer
    if op is None or op.name not in PICKS or operand(op) is not source:
        return False
    is_at_index = (
        op.args["index"] == index if op.name == "select" else op.outputs[index : index + 1] == (value,)
    )
    return bool(is_at_index and op.args["dim"] % source.ndim == dim)


def _chains(graph: Graph, joins: list[Op], *, is_private: bool) -> list[list[Op]]:
    open_chains: dict[Value, list[Op]] = {}
    for op in joins:
        grown = next((v for v in _parts(op) if v in open_chains and _extends(graph, op, v, is_private)), None)
        chain = [] if grown is None else open_chains.pop(grown)
        chain.append(op)
        open_chains[op.output] = chain
    return sorted(
        (chain for chain in open_chains.values() if len(chain) > 1), key=lambda chain: chain[0].index
    )


def _extends(graph: Graph, op: Op, grown: Value, is_private: bool) -> bool:
    earlier = grown.producer
    assert earlier is not None
    if is_private and (grown.escapes or not all(_is_private(user, grown, op) for user in grown.users)):
        return False
    if any(part.storage == grown.storage and part is not grown for part in _parts(op)) and op.name == "stack":
        return False
    is_changed = graph.writers(grown, None, None if is_private else op)
    return _manner(earlier) == _manner(op) and _parts(op).count(grown) == 1 and not is_changed


def _manner(join: Op) -> tuple[object, ...]:
    name = "cat" if join.name in CATS else join.name
    return name, dim_of(join), join.output.dtype, join.output.ndim, join.grad_enabled


def _is_private(user: Op, grown: Value, join: Op) -> bool:
    if join.name == "stack":
        is_row = user.name in PICKS
        return is_row and all(row.users == [join] and not row.escapes for row in user.outputs)
    return user is join or _piece_view(user, grown) is not None


def _piece_view(op: Op, joined: Value) -> PieceView | None:
    assert joined.producer is not None
    # In `x[:, -1]`, some versions of torch take the colon as a slice of its own.
    while op.name == "slice" and op.output.shape == joined.shape and len(op.output.users) == 1:
        if op.output.escapes:
            return None
        op = op.output.users[0]
    dim = dim_of(joined.producer)
    if op.name not in ("select", "slice") or op.args["dim"] % joined.ndim != dim:
        return None
    start = op.args["index"] if op.name == "select" else op.args["start"] or 0
    count = 1 if op.name == "select" else op.output.shape[dim]
    pieces = [piece for piece in operand(joined.producer) if piece.numel != 0]
    if not (isinstance(start, int) and isinstance(count, int)) or op.args.get("step", 1) != 1:
        return None
    for piece in pieces[:: -1 if start < 0 else 1]:
        if piece.ndim != joined.ndim or not isinstance(size := piece.shape[dim], int):
            return None
        if -size <= start < size:
            is_new = piece.producer is None or piece.producer.name not in JOINS  # not an earlier stage
            fits = start % size + count <= size and piece.dtype == joined.dtype
            return PieceView(op, joined.producer, piece, start % size) if is_new and fits else None
        start += size if start < 0 else -size
    return None


def _rejoined(graph: Graph, joins: list[Op]) -> Iterator[Growth]:
    runs: dict[tuple[object, ...], list[list[Op]]] = defaultdict(list)
    for op in joins:
        tensors = operand(op)
        found = runs[tensors[0], _manner(op)]
        earlier = operand(found[-1][-1]) if found else tensors
        if len(earlier) < len(tensors) and tensors[: len(earlier)] == earlier:
            found[-1].append(op)
        else:
            found.append([op])
    for run in (run for found in runs.values() for run in found if len(run) > 1):
        if not any(join.output.users or join.output.escapes for join in run[:-1]):
            yield Growth("rejoined", run)
        elif not any(graph.writers(piece, run[0], run[-1]) for piece in operand(run[0])):
            yield Growth("read", run)
