from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torchtidy.costs.op_sizes import cost_s, saved_by_shrinking
from torchtidy.graph.families import CASTS, MATMULS, POINTWISE, RESHAPES, SLICES, TRANSPOSES, dim_of
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import describe, in_order, kind, operand, readers
from torchtidy.model.match import Match, Skip
from torchtidy.model.run import Run
from torchtidy.rules import Trial
from torchtidy.rules.general import GeneralRule, is_costly

_PRODUCTS = MATMULS | {"linear", "einsum", "cdist"}
_SORTS = ("sort", "argsort")
_DIAGONALS = frozenset({"diagonal", "linalg_diagonal", "diag", "trace"})
_PICKING = SLICES | _DIAGONALS | {"index", "index_select"}
_PASSING = POINTWISE | CASTS | {"clone", "contiguous", "detach"}
_MOST_READ, _MOST_READ_OF_A_SORT = 1 / 4, 1 / 16


@dataclass
class PartRead:
    """How much of a value is read, by which cuts, after which ops on the whole of it."""

    share: float
    cuts: list[Op]
    between: list[Op]


@dataclass
class Sliver:
    op: Op
    demand: PartRead


class UnusedResults(GeneralRule[Sliver]):
    """A product or a sort is computed in full, and only a sliver of it is read.

    ## Why it is slow

    The work grows with the whole result, and so does its backward. Typical are logits for every position
    where the last is used, a matrix for its diagonal, and a sort for its first few.

    ## Example

    ```python
    token = lm_head(hidden)[:, -1].argmax(-1)
    matches = (queries @ keys.T).diagonal()
    best = scores.argsort(descending=True)[:10]
    ```

    ## Fix

    Cut first, and then compute.

    ```python
    token = lm_head(hidden[:, -1]).argmax(-1)
    matches = (queries * keys).sum(-1)
    best = scores.topk(10).indices
    ```

    `topk` may order equal values differently. A recording does not show what Python keeps for later, so
    check that nothing outside the step reads the rest.
    """

    slug = "unused-results"
    title = "A result that is mostly thrown away"
    safety = "changes-training"  # a smaller product takes another kernel, and nothing checks the rest

    def find_in_run(self, run: Run) -> Iterable[Sliver]:
        if run.is_cut_off:
            raise Skip("needs a whole step, and the recorded one was cut off")
        return super().find_in_run(run)

    def find(self, graph: Graph) -> Iterator[Sliver]:
        for op in graph.named(*_PRODUCTS, *_SORTS):
            if op.phase != "forward" or op.opaque or any(graph.writers(value, op) for value in op.outputs):
                continue
            demands = [_demand(value, frozenset()) for value in op.outputs if value.users]
            if not demands:
                continue
            demand = PartRead(
                max(each.share for each in demands),
                [cut for each in demands for cut in each.cuts],
                [step for each in demands for step in each.between],
            )
            if _is_sort_for_an_end(op, demand) if op.name in _SORTS else demand.share <= _MOST_READ:
                yield Sliver(op, demand)

    def describe(self, found: Sliver, run: Run) -> Match | None:
        op, demand = found.op, found.demand
        ops = in_order([op, *demand.between])
        saving_s = saved_by_shrinking(run, ops, demand.share) + cost_s(run, _backward_of(demand.cuts))
        if not is_costly(run, saving_s) or not demand.cuts:
            return None
        cut = demand.cuts[0]
        where = cut.site.statement
        elsewhere = f", in `{where.function}`" if where and where != op.site.statement else ""
        match = Match(
            message=f"`{op.name}` computes a {describe(op.output)} result, of which "
            f"{demand.share:.1%} is read{elsewhere}.",
            fix=f"# Take the part that is read from the inputs of `{op.name}`, and not from its result.",
            ops=[*ops, *_backward_of(demand.cuts)],
            evidence="likely",
            modelled_s=saving_s,
            basis="the same ops on the part that is read",
        )
        if op.name in _SORTS:
            largest = bool(op.args["descending"]) == _is_at_start(cut)
            match.fix = f"values, indices = x.topk(k, dim={op.args['dim']}, largest={largest})"
            match.safety = "changes-training" if op.outputs[-1].users or op.backward else "exact"
        elif cut.name in _DIAGONALS and op.name in MATMULS:
            match.fix = "diagonal = (a * b.mT).sum(-1)  # for the diagonal of a @ b"
        return match

    def trial(self, found: Sliver, run: Run) -> Trial | None:
        if found.op.name not in _SORTS:
            return None
        from torchtidy.measure.stand_ins import make_tensor

        source, dim = operand(found.op), found.op.args["dim"]
        x, k = make_tensor(source, dtype="float32"), max(round(source.shape[dim] * found.demand.share), 1)
        return Trial(
            before=lambda: x.sort(dim),
            after=lambda: x.topk(k, dim),
            device=source.device,
            basis=f"a sort at the recorded shape, against topk({k})",
        )


def _demand(value: Value, coupled: frozenset[int]) -> PartRead:
    """`coupled` are the dims that a softmax has mixed, so that a cut along them saves nothing."""
    users, total = readers(value), PartRead(0.0, [], [])
    if not users or not value.numel:  # Python holds it
        return PartRead(1.0, [], [])
    for op in users:
        is_source = bool(op.outputs) and not op.opaque and op.inputs[0] is value
        is_alone = all(each is value or each.numel == 1 for each in op.inputs)
        if is_source and op.name in _PICKING and op.output.numel < value.numel and _spares(op, coupled):
            total.share += op.output.numel / value.numel
            total.cuts.append(op)
            continue
        if is_source and kind(op) in ("softmax", "log_softmax"):
            coupled |= {op.args["dim"] % max(value.ndim, 1)}
        elif (
            not op.outputs
            or not is_alone
            or op.random
            or op.output.numel != value.numel
            or (kind(op) not in _PASSING | SLICES and (coupled or op.name not in RESHAPES | TRANSPOSES))
        ):
            return PartRead(1.0, [], [])
        further = _demand(op.output, coupled)
        total = PartRead(
            total.share + further.share, total.cuts + further.cuts, total.between + further.between
        )
        total.between.append(op)
    return total


def _spares(cut: Op, coupled: frozenset[int]) -> bool:
    if cut.name in SLICES or cut.name == "index_select":
        return dim_of(cut) not in coupled
    if cut.name == "index":
        indexed = sum(index.ndim if index and index.dtype == "bool" else 1 for index in cut.args["indices"])
        return all(dim >= indexed for dim in coupled)
    return not coupled


def _is_sort_for_an_end(op: Op, demand: PartRead) -> bool:
    dim = op.args["dim"] % max(op.output.ndim, 1)
    if demand.share > _MOST_READ_OF_A_SORT or any(step.name not in SLICES for step in demand.between):
        return False
    return all(cut.name in SLICES and dim_of(cut) == dim and _is_at_an_end(cut) for cut in demand.cuts)


def _start(cut: Op) -> float:
    """Where the cut begins, as a share of its dim."""
    source, dim = operand(cut), dim_of(cut)
    return float((cut.output.offset - source.offset) / max(source.stride[dim], 1) / source.shape[dim])


def _is_at_start(cut: Op) -> bool:
    return _start(cut) <= _MOST_READ_OF_A_SORT


def _is_at_an_end(cut: Op) -> bool:
    return cut.args.get("step", 1) == 1 and (_is_at_start(cut) or _start(cut) >= 1 - _MOST_READ_OF_A_SORT)


def _backward_of(cuts: list[Op]) -> list[Op]:
    """Each fills a tensor as large as the whole result."""
    return [node for cut in cuts for node in cut.backward]
