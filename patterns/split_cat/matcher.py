"""Finds tensors that are taken apart and put together for nothing, in either order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from torchtidy.graph.components import components
from torchtidy.graph.cuts import at_most, path, plain
from torchtidy.graph.families import JOINS, MULTI_VIEWS, SLICES, SPLITS, SPLITS_AND_UNBIND
from torchtidy.graph.ops import Graph, Op, Size, Value
from torchtidy.graph.regions import in_order, is_view
from torchtidy.graph.view_calls import calls_for
from torchtidy.graph.views import View, Views, source_of

from .neighbours import Join, Neighbours, merge_parts

_FEWEST_LOOSE_CUTS = 4
_MOST_LIFTED = 4  # other tensors in a stack that may each need an `unsqueeze`, whatever is merged


@dataclass(eq=False)
class Rejoined:
    """Joins of pieces. Those that share a split stand together, since it only goes when they all do."""

    runs: dict[Join, list[Neighbours]]
    ops: list[Op]
    obstacle: str | None = None
    others: dict[Value, View] = field(default_factory=dict)  # pieces of those splits that are still needed

    @property
    def merged(self) -> dict[Op, list[list[Value]]]:
        return {join.op: [run.parts for run in runs] for join, runs in self.runs.items()}


class Portion(NamedTuple):
    """A stretch of a join's result, as views of the tensors that went in."""

    views: list[View]
    start: Size


@dataclass(eq=False)
class Unjoined:
    """A join that is cut up again along its own dim."""

    join: Join
    pieces: dict[Value, tuple[View, Portion]]  # each as a view of the join's result, and where that lies
    is_still_read: bool  # the whole result has other readers
    ops: list[Op]
    obstacle: str | None = None


@dataclass(eq=False)
class Recut:
    """Splits that one split could do, or none."""

    pieces: dict[Value, View]
    ops: list[Op]
    obstacle: str | None = None


def find_rejoined(graph: Graph) -> list[Rejoined]:
    views: Views = graph.shared(_views)
    found = []
    for join in _joins(graph):
        runs = _with_loose_cuts(join, merge_parts(join, views), views)
        merged = [(part, run.view.base) for run in runs if run.view for part in run.parts]
        lifted = sum(not run.view and run.parts[0].ndim < join.op.output.ndim for run in runs)
        if merged and lifted <= max(_MOST_LIFTED, len(merged)):
            ops = in_order([join.op, *(op for part, base in merged for op in path(part, base))])
            touched = [value for op in ops[:-1] for value in (op.args["self"], op.output)]
            found.append(Rejoined({join: runs}, ops, _obstacle(graph, ops, touched)))
    free = [each for each in found if not each.obstacle]
    groups = [
        Rejoined(
            {join: runs for each in group for join, runs in each.runs.items()},
            in_order(op for each in group for op in each.ops),
        )
        for group in components(free, _links)
    ]
    for group in groups:
        group.others = _other_pieces(group, views)
    return groups + [each for each in found if each.obstacle]


def find_unjoined(graph: Graph) -> list[Unjoined]:
    views: Views = graph.shared(_views)
    return [found for join in _joins(graph) if (found := _unjoined(graph, join, views))]


def find_recut(graph: Graph) -> list[Recut]:
    views: Views = graph.shared(_views)
    found: list[Recut] = []
    covered: set[Op] = set()
    for op in graph.named(*SPLITS_AND_UNBIND):
        if op not in covered and op.outputs and source_of(op.output) and (recut := _recut(op, views)):
            recut.obstacle = _obstacle(graph, recut.ops, []) or _lost_freedom(graph, recut.ops)
            covered.update(recut.ops)
            found.append(recut)
    return found


def is_read(value: Value) -> bool:
    return value.escapes or bool(value.users)


def _views(graph: Graph) -> Views:
    return Views()


def _joins(graph: Graph) -> Iterator[Join]:
    for op in graph.named(*JOINS):
        if op.opaque or op.writes or len(op.outputs) != 1 or op.output.numel == 0:
            continue
        is_plain = all(isinstance(part, Value) and part.is_plain for part in (op.output, *op.args["tensors"]))
        if is_plain and isinstance(op.args.get("dim", 0), int):
            yield Join(op)


def _links(found: Rejoined) -> Iterable[object]:
    last = found.ops[-1]
    bases = {run.view.base for runs in found.runs.values() for run in runs if run.view}
    return [*found.ops, *((base, last.grad_enabled, last.autocast) for base in bases)]


def _obstacle(graph: Graph, ops: Sequence[Op], touched: Iterable[Value]) -> str | None:
    if len({(op.grad_enabled, op.autocast) for op in ops}) > 1:
        return "its ops run under different grad or autocast modes"
    writers = [op for op in ops if op.writes]
    for value in {value.storage: value for value in touched}.values():
        writers += graph.writers(value, ops[0], ops[-1])
    if not writers:
        return None
    verb = "may be changed" if writers[0].opaque else "is changed in place"
    return f"a piece or its base {verb} by {writers[0].name.removeprefix('python::')} in between"


def _lost_freedom(graph: Graph, ops: Sequence[Op]) -> str | None:
    piece = ops[0].output
    if not piece.requires_grad or ops[0].name in MULTI_VIEWS or len(ops) == len(ops[0].outputs) == 1:
        return None
    if graph.writers(piece, ops[0]) or any(alias.escapes for alias in graph.aliases(piece)):
        return "a piece may be changed in place, which autograd would forbid for the pieces of one split"
    return None


def _other_pieces(found: Rejoined, views: Views) -> dict[Value, View]:
    runs = [run for runs in found.runs.values() for run in runs]
    bases = {
        op: run.view.base
        for run in runs
        if run.view
        for part in run.parts
        for op in path(part, run.view.base)
    }
    needed = {run.parts[0] for run in runs if not run.view} | {run.view.base for run in runs if run.view}
    members, others = set(found.ops), {}
    for op in reversed(in_order(bases)):
        splits = MULTI_VIEWS if op.output.requires_grad else SPLITS_AND_UNBIND
        for value in op.outputs:
            if value in needed or value.escapes or not members.issuperset(value.users):
                view = views.of(value).get(bases[op]) if op.name in splits else None
                if (
                    view
                    and value.numel != 0
                    and value.storage == view.base.storage
                    and calls_for(view) is not None
                ):
                    others[value] = view
                else:
                    needed.add(op.args["self"])
    return others


def _with_loose_cuts(join: Join, runs: list[Neighbours], views: Views) -> list[Neighbours]:
    """Also take over many separate slices of one tensor, each of which fills a whole gradient for it."""
    loose: dict[Value, list[int]] = {}
    for position, (parts, view) in enumerate(runs):
        part = parts[0]
        op, source = part.producer, source_of(part)
        if view or not (op and source) or op.name not in SLICES:
            continue
        while (above := source_of(source)) and source.producer and source.producer.name == "slice":
            if above.shape != source.shape:
                break
            source = above  # older torch spells the `:` of `x[:, i]` as a slice of everything
        if source.requires_grad and source in views.of(part) and part.users == [join.op]:
            loose.setdefault(source, []).append(position)
    for source, positions in loose.items():
        pieces = [views.of(runs[position].parts[0])[source] for position in positions]
        if len(pieces) >= _FEWEST_LOOSE_CUTS and any(are_apart(pieces, dim) for dim in range(source.ndim)):
            for position, piece in zip(positions, pieces, strict=True):
                runs[position] = runs[position]._replace(view=piece)
    return runs


def are_apart(pieces: Iterable[View], dim: int) -> bool:
    windows = [piece.window(dim) for piece in pieces]
    if not all(isinstance(bound, int) for window in windows for bound in window):
        return False
    return all(first[1] <= second[0] for first, second in pairwise(sorted(windows)))


def _unjoined(graph: Graph, join: Join, views: Views) -> Unjoined | None:
    whole, dim = join.op.output, join.dim
    ops, taken, is_still_read = [join.op], {}, False
    pending = [(whole, View.whole(whole))]
    for value, view in pending:
        if view.window(dim) != (0, whole.shape[dim]):
            taken[value] = view
            continue
        is_still_read |= value.escapes
        for op in value.users:
            results = [result for result in op.outputs if is_read(result)]
            is_followed = is_view(op) and source_of(op.output) is value
            found = [views.through(view, result) for result in results] if is_followed else [None]
            if all(found) and all(result.numel != 0 for result in results):
                pending += [(result, each) for result, each in zip(results, found, strict=True) if each]
                ops.append(op)
            else:
                is_still_read = True
    windows = {view.window(dim) for view in taken.values()}
    if not taken or len(windows) > 2 * len(join.parts):
        return None
    bounds = [plain(bound) for bound in accumulate(map(join.extent, join.parts), initial=0)]
    portions = {window: portion for window in windows if (portion := _portion(join, bounds, *window))}
    if len(portions) < len(windows) or not _pays(join, bounds, portions, is_still_read=is_still_read):
        return None
    pieces = {value: (view, portions[view.window(dim)]) for value, view in taken.items()}
    ops = in_order([join.op, *(op for value in taken for op in path(value, whole))])
    obstacle = _obstacle(graph, ops, [whole, *join.parts])
    if any(part.dtype != whole.dtype for part in join.parts):
        obstacle = f"the {join.op.name} converts its inputs to {whole.dtype}"
    return Unjoined(join, pieces, is_still_read, ops, obstacle)


def _portion(join: Join, bounds: list[Size], start: Size, end: Size) -> Portion | None:
    found = []
    for part, (low, high) in zip(join.parts, pairwise(bounds), strict=True):
        if low == high or at_most(high, start) or at_most(end, low):
            continue
        first = start if at_most(low, start) else low if at_most(start, low) else None
        last = end if at_most(end, high) else high if at_most(high, end) else None
        if first is None or last is None:
            return None
        view = View.whole(part)
        if (first, last) != (low, high):
            walk = [
                each._replace(count=plain(last - first)) if each.dim == join.dim else each
                for each in view.walk
            ]
            view = view._replace(walk=tuple(each for each in walk if each.count != 1))
            view = view.shifted(join.dim, first - low)._replace(shape=join.shape(last - first))
        found.append(view)
    return Portion(found, start) if found else None


def _pays(
    join: Join, bounds: list[Size], portions: dict[tuple[Size, Size], Portion], *, is_still_read: bool
) -> bool:
    """Shifting a padded tensor, or reading the end of a cache, is no round trip."""
    are_parts = all(window in set(pairwise(bounds)) for window in portions)
    if is_still_read:
        return are_parts and len(portions) == len(join.parts) and join.op.output.requires_grad
    if are_parts:
        return True
    if not all(isinstance(bound, int) for window in portions for bound in window):
        return False
    is_apart = all(first[1] <= second[0] for first, second in pairwise(sorted(portions)))
    is_aligned = {bound for window in portions for bound in window} <= set(bounds)
    return is_apart and (is_aligned or all(len(portion.views) == 1 for portion in portions.values()))


def _recut(root: Op, views: Views) -> Recut | None:
    base, cut = root.args["self"], views.cut(root.output)
    if cut is None:
        return None
    dim, ops, pieces, squeezed = cut[0], [root], {}, 0
    pending = [(piece, views.through(View.whole(base), piece)) for piece in root.outputs if is_read(piece)]
    for piece, view in pending:
        if view is None or piece.numel == 0 or calls_for(view) is None:
            return None
        user = piece.users[0] if len(piece.users) == 1 and not piece.escapes else None
        if user and user.outputs and source_of(user.output) is piece and piece.ndim == base.ndim:
            inner = views.cut(user.output) if user.name in SPLITS else None
            drops_dim = (
                user.name == "squeeze" and user.output.shape == piece.shape[:dim] + piece.shape[dim + 1 :]
            )
            if drops_dim or (inner and inner[0] == dim):
                ops.append(user)
                squeezed += drops_dim
                pending += [(each, views.through(view, each)) for each in user.outputs if is_read(each)]
                continue
        pieces[piece] = view
    is_idle = len(root.outputs) == 1 and root.name != "unbind"
    is_nested = len(ops) - squeezed > 1 and are_apart(pieces.values(), dim)
    is_unbind = squeezed == len(pieces) == base.shape[dim] > 1
    return Recut(pieces, in_order(ops)) if pieces and (is_idle or is_nested or is_unbind) else None
