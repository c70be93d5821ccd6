from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from torchtidy.costs.work import Work
from torchtidy.graph.regions import describe, in_order
from torchtidy.graph.similarity import Similarity
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

from .indexing_loops import IndexingLoop, indexing_loops
from .lanes.cost import lane_cost, overhead_s
from .lanes.names import source_names
from .ragged_loops import ragged_loops
from .repeated_work import (
    BASIS,
    SYMPTOMS,
    fix_for,
    graph_break,
    match_of,
    op_names,
)
from .trace_loops import TraceLoop, find_trace_loops, trace_saving_s

_BATCH = """\
# Drop the loop and its index: f(x[i]) becomes f(x), with each dim that f names one further on.
# Nested loops broadcast, as in f(x[:, None], y[None]). Where an op takes no batch, vmap does it:
results = torch.vmap(one_iteration)(x)"""
_WHERE = """\
# Compute both sides of the `if` for all rows at once, and choose between them.
results = torch.where(condition, one_side(x), other_side(x))"""
_COLLECT = """\
# Keep the state in a variable and the results in a list, and join them once.
states = []
for x_t in x.unbind(dim):
    state = step(state, x_t)
    states.append(state)
out = torch.stack(states, dim)"""
_IN_TRACE = """\
# Independent iterations become one op on the whole tensor:
total = x.sum()  # for total += x[i]
# Where each needs the one before, unbind once in place of indexing:
for x_t in x.unbind(dim):
    state = step(state, x_t)"""


class ForLoopIndexing(Pattern):
    """A Python loop reads or writes a tensor one row or element at a time.

    ## Why it is slow

    Every iteration pays for calling each of its ops, and on a GPU for launching them, however little they
    compute. With gradients it is worse: the backward of each `x[i]` fills a tensor as large as all of `x`, so
    the cost grows with the square of the length.

    A recurrence over `unbind` is as it should be, and is not reported. A saved trace has no dataflow, so
    there only loops that index are found, not those that iterate.

    ## Example

    ```python
    total = 0.0
    for i in range(len(x)):
        total = total + F.cosine_similarity(x[i], table[ids[i]], dim=0)
    ```

    ## Fix

    Run each op once, on all rows.

    ```python
    total = F.cosine_similarity(x, table[ids], dim=1).sum()
    ```

    Where each step needs the one before, keep the loop and take the rows with one `unbind`.

    ```python
    for x_t in x.unbind(1):
        state = cell(x_t, state)
    ```

    Rows of different lengths are worked on at full length under a mask, and segments of different sizes are
    reduced by one `index_add`. `optimize` does neither.
    """

    slug = "for-loop-indexing"
    title = "A Python loop indexes a tensor"
    safety = "close"
    fix_pass = "vectorize-loop"
    explains = (*SYMPTOMS, "per-chunk-ops")

    def check(self, run: Run) -> Iterator[Match]:
        if run.graph is None:
            yield from _in_trace(run)
            return
        for loop in indexing_loops(run.graph):
            yield _within_its_cost(run, _stepwise(loop) if loop.is_recurrence else _batchable(loop))
        yield from (loop.match(run.graph) for loop in run.graph.shared(ragged_loops) if not loop.is_split)


def _within_its_cost(run: Run, match: Match) -> Match:
    """The model assumes a typical machine, and this one may be faster."""
    if match.modelled_s and (profiled_s := Work.of(run, [match]).profiled_s):
        match.modelled_s = min(match.modelled_s, profiled_s)
    return match


def _batchable(loop: IndexingLoop) -> Match:
    count, work = max(lanes.count for lanes in loop.lanes), op_names(loop.lanes)
    fixes = [_WHERE] if loop.branches else list(dict.fromkeys(fix_for(each, _BATCH) for each in loop.lanes))
    selects = [op for group in loop.selects for op in group.indexing]
    return match_of(
        loop.lanes,
        message=f"A loop {'writes' if loop.written else 'reads'} a {describe(loop.largest)} tensor "
        f"piece by piece, in {count:,} independent iterations{f' of {work}' if work else ''}.",
        fix="\n".join([*fixes[:3], *([_unbind(loop)] if selects and not loop.branches else [])]),
        more=selects,
        site=loop.site,
        modelled_s=sum(lane_cost(lanes).saving_s for lanes in loop.lanes) + overhead_s(selects, loop.graph),
    )


def _stepwise(loop: IndexingLoop) -> Match:
    """A loop that has to stay, as a rule because each step needs the one before."""
    selects = [op for group in loop.selects for op in group.indexing]
    ops = in_order([*selects, *(op for lanes in loop.lanes for op in lanes.ops)])
    count = max([len(group.ops) for group in loop.selects] + [lanes.count for lanes in loop.lanes])
    has_backward = any(op.backward for op in ops)
    cost = ", and the backward of each fills a tensor of that size" if has_backward else ""
    return Match(
        message=f"A loop indexes a {describe(loop.largest)} tensor {count:,} times{cost}.",
        fix=_COLLECT if loop.written else _unbind(loop),
        ops=ops,
        site=loop.site,
        count=count,
        safety="exact",
        modelled_s=overhead_s(ops, loop.graph) / (1 if has_backward else 2),
        basis=BASIS,
        unreachable=graph_break(ops, loop.graph),
    )


def _unbind(loop: IndexingLoop) -> str:
    similar: Similarity = loop.graph.shared(Similarity)
    groups = loop.selects[:4]
    known = source_names(sorted((group.ops[0] for group in groups), key=lambda op: op.index), similar.pieces)
    pieces, sources = [], []
    for position, group in enumerate(groups):
        base = similar.pieces[group.ops[0].output].base
        name = known.get(base if base.shape == group.source.shape else group.source, "xyzw"[position])
        pieces.append(f"{name.rpartition('.')[2]}_t")
        cut = f"unbind({group.dim})" if group.width is None else f"split({group.width}, {group.dim})"
        sources.append(f"{name}.{cut}")
    over = sources[0] if len(sources) == 1 else f"zip({', '.join(sources)})"
    return f"for {', '.join(pieces)} in {over}:\n    ...  # the same body, without indexing"


def _in_trace(run: Run) -> Iterator[Match]:
    by_place: dict[object, list[TraceLoop]] = defaultdict(list)
    for loop in find_trace_loops(run.trace):
        if not loop.only_reads:
            by_place[run.trace.event(loop.rows[0]).site.statement or frozenset(loop.body)].append(loop)
    for loops in by_place.values():
        rows = np.concatenate([loop.rows for loop in loops])
        longest = max(loops, key=lambda loop: loop.iterations)
        sizes = longest.shape or []
        shape = f"a {'×'.join(map(str, sizes))}{'-element' * (len(sizes) == 1)}".rstrip()
        work = ", ".join(f"`{name}`" for name in list(dict.fromkeys(longest.body))[:5])
        yield Match(
            message=f"A loop indexes {shape} tensor again and again, with {work} in each iteration.",
            fix=_IN_TRACE,
            events=run.trace.events(rows),
            count=sum(loop.iterations for loop in loops) / run.step_count,
            modelled_s=trace_saving_s(run, rows),
            basis="The timeline without the selects, their backward, and the fixed cost of each other op",
        )
