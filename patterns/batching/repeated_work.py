"""What the patterns for loops, chunks and sibling linears have in common: from lanes to a match."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchtidy.graph.families import READS
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import in_order, is_view
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.source.places import Frame, source_lines

from .lanes.code import batched_code
from .lanes.cost import lane_cost
from .lanes.hazards import find_hazard
from .lanes.numerics import is_exact, random_op
from .lanes.search import Kind, Lanes, lanes_of_kind
from .uneven_linears import UnevenLinears, even_linears

# What shows up once in every iteration, and goes away with the loop.
SYMPTOMS = (
    "hand-written-kernel",
    "needless-materialization",
    "repeated-computation",
    "scalar-reads",
    "split-cat",
)
_TO_LIST = "resolve_conj"  # the only op that `tolist` calls
_EXPLICIT_READ = re.compile(r"\.item\(\)|(?<![\w.])int\(")
_OVER_ARRAY = re.compile(r"\bfor\b.+\bin (?:np|numpy)\.arange\(")
BASIS = "A few microseconds for each op that goes away, and the backward of the indexing"
# Four linears are as likely the gates of a cell, or query, key, value and a gate.
_FEWEST_LANES = {"loop": 4, "chunks": 4, "linears": 5}


@dataclass
class HandEdit:
    """Where the advised edit goes further than the pass."""

    stacked: list[tuple[Value, ...]] = field(default_factory=list)  # parameters that become one
    padded: list[Op] = field(default_factory=list)  # cuts to many lengths, which a mask replaces
    widened: UnevenLinears | None = None  # layers that become one wide layer
    scattered: Value | None = None  # a tensor whose segments one `index_add` reduces

    def trial(self, run: Run, match: Match) -> Trial:
        from .trial import build

        return build(self, run, match)


def worth_batching(graph: Graph, kind: Kind) -> Iterator[Lanes]:
    for lanes in even_linears(graph) if kind == "linears" else lanes_of_kind(graph, kind):
        if (
            lanes.count < _FEWEST_LANES[kind]
            or lane_cost(lanes).objection
            or spans_training(lanes.body, graph)
        ):
            continue
        hazard = find_hazard(lanes)
        if hazard is None or not hazard.carried:
            yield lanes


def spans_training(ops: Sequence[Op], graph: Graph) -> bool:
    """A loop with a backward or an update in it is over mini-batches, which are apart on purpose."""
    return any(op.phase in ("backward", "optimizer") for op in graph.ops[ops[0].index : ops[-1].index])


def match_of(
    group: Sequence[Lanes], *, message: str, fix: str, more: Sequence[Op] = (), **fields: Any
) -> Match:
    """One match for lanes that belong to one loop. `more` are its other ops."""
    ops = in_order([*more, *(op for lanes in group for op in (*lanes.ops, *reads_of(lanes)))])
    is_random = any(map(random_op, group))
    defaults = {
        "count": max(lanes.count for lanes in group),
        "safety": "changes-training" if is_random else "exact" if all(map(is_exact, group)) else "close",
        "modelled_s": sum(lane_cost(lanes).saving_s for lanes in group),
        "basis": BASIS,
        "trial": HandEdit().trial if is_random else None,
        "unreachable": graph_break(ops, group[0].similar.graph),
    }
    return Match(message=message, fix=fix, ops=ops, **{**defaults, **fields})


def fix_for(lanes: Lanes, otherwise: str) -> str:
    code = batched_code(lanes)
    return otherwise if code is None else str(code)


def reads_of(lanes: Lanes) -> list[Op]:
    """The ops that read the results into Python."""
    return [user for value in lanes.loose for user in value.users if is_read(user)]


def graph_break(ops: Sequence[Op], graph: Graph) -> str | None:
    """Why Dynamo gives no lasting graph for the loop that these ops are in, if it does not."""
    span = graph.ops[ops[0].index : ops[-1].index + 1]
    reads = [op for op in span if is_read(op) or op.name == _TO_LIST]
    # `x[t]` reads `t` by itself, and `optimize` sees through that. Only the text tells it from `x[t.item()]`.
    lines = {op.site.statement for op in reads}
    if not all(map(_is_index, reads)) or any(_EXPLICIT_READ.search(_text(line)) for line in lines):
        return "the loop reads tensor values into Python, so Dynamo gives no graph for it"
    start = ops[0].site.statement
    if start and any(_OVER_ARRAY.search(text) for text in _enclosing(start)):
        return "the loop runs over a NumPy array, so Dynamo gives no graph for it: use `range`"
    for op in graph.named(_TO_LIST):
        line = op.site.statement
        if start and line and line.file == start.file and 0 <= start.line - line.line <= 2:
            return "the loop runs over values from `tolist`, so Dynamo would trace it again in every step"
    return None


def _is_index(read: Op) -> bool:
    users = [user.name for value in read.outputs for user in value.users]
    return read.name in READS and set(users) == {"select"}


def _text(line: Frame | None) -> str:
    return "".join(source_lines(line.file)[line.line - 1 : line.line]) if line else ""


def _enclosing(line: Frame) -> Iterator[str]:
    """The line's text, then the heads of the blocks that it lies in, up to its function's."""
    depth = None
    for text in reversed(source_lines(line.file)[: line.line]):
        indent = len(text) - len(text.lstrip())
        if text.strip() and (depth is None or indent < depth):
            if text.lstrip().startswith("def "):
                return
            depth = indent
            yield text


def op_names(group: Sequence[Lanes]) -> str:
    """The work of one iteration, as a message names it."""
    ops = [pack.ops[0] for lanes in group for pack in lanes.packs]
    names = list(dict.fromkeys(f"`{op.name}`" for op in in_order(ops) if not is_view(op)))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def is_read(op: Op) -> bool:
    return op.name in READS or op.name == "is_nonzero"
