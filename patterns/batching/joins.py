"""The places where the results of a loop come together: a stack, a cat or a running sum."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from torchtidy.graph.families import JOINS, dim_of
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import kind, sole_reader
from torchtidy.graph.similarity import Similarity

MIN_LANES = 3


@dataclass(eq=False)
class Accumulation:
    how: Literal["stack", "cat", "sum"]
    dim: int
    ops: list[Op]  # in order; the last one gives the result
    terms: list[Any]  # values, and in a sum also numbers
    negated: list[bool]
    groups: list[list[int]]  # the positions of terms that can be handled as one, or of a single term


def find_joins(similar: Similarity) -> dict[Value, Accumulation]:
    """By result, the joins that have enough alike terms to be worth a look."""
    joins: dict[Value, Accumulation] = {}
    inside: set[Op] = set()
    for op in reversed(similar.graph.ops):
        if op.phase != "forward" or op in inside:
            continue
        if op.name in JOINS and similar.can_batch(op):
            join = _concatenation(op, similar)
        elif _is_addition(op, similar):
            join = _running_sum(op, similar)
            inside.update(join.ops)
        else:
            continue
        if any(len(group) > 1 for group in join.groups):
            joins[op.output] = join
    return joins


def _concatenation(op: Op, similar: Similarity) -> Accumulation:
    terms = op.args["tensors"]
    dim = dim_of(op)
    missing_dims = op.output.ndim - max(term.ndim for term in terms)
    uneven = missing_dims > 1 or len({term.ndim for term in terms}) > 1
    runs = [list(run) for _, run in groupby(range(len(terms)), key=lambda at: similar.group[terms[at]])]
    groups = [] if uneven else _without_small(runs)
    return Accumulation("stack" if missing_dims else "cat", dim, [op], terms, [False] * len(terms), groups)


def _running_sum(last: Op, similar: Similarity) -> Accumulation:
    terms: list[Any] = []
    ops, negated = [last], []
    while True:
        op = ops[-1]
        total, term = op.args["self"], op.args["other"]
        if (
            kind(op) == "add"
            and isinstance(term, Value)
            and similar.depth[term] > similar.depth.get(total, 0)
        ):
            total, term = term, total
        if not isinstance(term, Value) and terms and _group(total, similar) in _recent(terms, similar):
            total, term = term, total  # `0 + first`, where `first` is itself a sum
        terms.append(term)
        negated.append(kind(op) == "sub" and term is op.args["other"])
        if not _continues(total, op, similar) or _group(total, similar) in _recent(terms, similar):
            terms.append(total)
            negated.append(kind(op) == "sub" and term is not op.args["other"])
            break
        ops.append(total.producer)
    for sequence in (ops, terms, negated):
        sequence.reverse()
    alike = defaultdict(list)
    for position, term in enumerate(terms):
        alike[_group(term, similar), negated[position]].append(position)
    return Accumulation("sum", 0, ops, terms, negated, _without_small(list(alike.values())))


def _recent(terms: list[Any], similar: Similarity) -> list[Hashable]:
    """What the last few terms are like. An iteration seldom adds more than that."""
    return [similar.group[term] for term in terms[-4:] if isinstance(term, Value)]


def _group(term: Any, similar: Similarity) -> int | str:
    return similar.group[term] if isinstance(term, Value) else type(term).__name__


def _is_addition(op: Op, similar: Similarity) -> bool:
    return (
        kind(op) in ("add", "sub")
        and op.args.get("alpha") == 1
        and similar.can_batch(op)
        and op.output.dtype != "bool"
    )


def _continues(total: Any, op: Op, similar: Similarity) -> bool:
    """Whether `total` is a partial sum that only `op` sees."""
    if not isinstance(total, Value) or total.producer is None or sole_reader(total) is not op:
        return False
    same_kind = (total.shape, total.dtype, total.device) == (
        op.output.shape,
        op.output.dtype,
        op.output.device,
    )
    return same_kind and op.inputs.count(total) == 1 and _is_addition(total.producer, similar)


def _without_small(groups: list[list[int]]) -> list[list[int]]:
    return [
        part for group in groups for part in ([group] if len(group) >= MIN_LANES else [[at] for at in group])
    ]
