"""Takes the result of a join, or the pieces that are cut from one, from the tensors behind them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from torchtidy.fx.base import Declined
from torchtidy.graph.families import TRANSPOSES
from torchtidy.graph.layout import is_contiguous, same_strides
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import sole_reader
from torchtidy.graph.view_calls import calls_for
from torchtidy.graph.views import View, Views

from .cost import is_slow_to_read, may_lose
from .emit import by_base, cut_once, joined, reshaped, take
from .matcher import (
    Recut,
    Rejoined,
    Unjoined,
)
from .view_gradients import addends, gradient_sources

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

_FEW_SLICES = 3


def rewrite(match: Rejoined | Unjoined | Recut, edit: Editor) -> None:
    if match.obstacle:
        raise Declined(match.obstacle)
    if isinstance(match, Rejoined):
        (_merge_by_hand if edit.by_hand else _merge)(match, edit)
    elif isinstance(match, Unjoined):
        _bypass(match, edit)
    else:
        _recut(match, edit)
    if may_lose(edit):
        edit.require_faster()


def _merge(match: Rejoined, edit: Editor) -> None:
    wanted: dict[Hashable, View] = {
        (join, position): run.view
        for join, runs in match.runs.items()
        for position, run in enumerate(runs)
        if run.view
    }
    wanted.update(match.others.items())
    views = _cut(edit, match.ops, wanted, match.merged)
    others = {piece: _replace_piece(edit, piece, views[piece]) for piece in match.others}
    for join, runs in sorted(match.runs.items(), key=lambda item: item[0].op.index):
        edit.before(join.op)
        parts = [
            take(edit, views[join, position]) if run.view else others.get(run.parts[0], run.parts[0])
            for position, run in enumerate(runs)
        ]
        _replace(edit, join.op.output, _laid_out(edit, join.op.output, joined(edit, join, parts)))
    before, after = sum(len(join.parts) for join in match.runs), sum(map(len, match.runs.values()))
    if before == after > len(match.runs):
        edit.note(f"{len(wanted)} slices became one split")
    else:
        edit.note(f"{before} joined piece{'s' * (before > 1)} became {after}")


def _merge_by_hand(match: Rejoined, edit: Editor) -> None:
    """Each join reads its views straight from their base. The splits stay for whatever else reads them."""
    bases = {run.view.base for runs in match.runs.values() for run in runs if run.view}
    if any(base.requires_grad and addends(base, match.merged) > 2 for base in bases):
        edit.inexact()
    views = Views()
    for join, runs in sorted(match.runs.items(), key=lambda item: item[0].op.index):
        edit.before(join.op)
        wanted = {at: run.view for at, run in enumerate(runs) if run.view}
        if len(wanted) > _FEW_SLICES:
            wanted = {
                at: view for each in by_base(wanted).values() for at, view in cut_once(edit, each).items()
            }
        for at, run in enumerate(runs):
            known = (view for base, view in views.of(run.parts[0]).items() if base in bases)
            if at not in wanted and (view := next(known, None)) and calls_for(view) is not None:
                wanted[at] = view
        new = joined(
            edit,
            join,
            [take(edit, wanted[at]) if at in wanted else run.parts[0] for at, run in enumerate(runs)],
        )
        old = join.op.output
        edit.replace(
            old, edit.call("contiguous", new) if is_contiguous(old) and not is_contiguous(new) else new
        )


def _recut(match: Recut, edit: Editor) -> None:
    views = _cut(edit, match.ops, dict(match.pieces.items()), {})
    for piece in match.pieces:
        _replace_piece(edit, piece, views[piece])
    edit.note(
        f"{len(match.ops)} ops became one split" if len(match.ops) > 1 else "a split into one piece went"
    )


def _cut(
    edit: Editor, ops: list[Op], wanted: Mapping[Hashable, View], merged: Mapping[Op, list[list[Value]]]
) -> dict[Hashable, View]:
    """Cut each base where the first of the old ops read it."""
    first_readers = {value: op for op in reversed(ops) for value in op.inputs}
    views: dict[Hashable, View] = {}
    for base, group in by_base(wanted).items():
        edit.before(first_readers[base])
        if edit.exact and base.requires_grad and ops[0].grad_enabled:
            source = _with_exact_gradient(edit, base, merged)
            group = {key: view._replace(base=source) for key, view in group.items()}
        views |= cut_once(edit, group)
    return views


def _with_exact_gradient(edit: Editor, base: Value, merged: Mapping[Op, list[list[Value]]]) -> Value:
    """A slice of everything, whose backward gathers one contiguous gradient as that of a split does."""
    may_be_channels_last = base.ndim > 3 and not is_contiguous(base)
    if may_be_channels_last or addends(base, merged) > 2:
        edit.inexact()
    return edit.call("narrow", base, 0, 0, base.shape[0]) if base.ndim else base


def _replace_piece(edit: Editor, piece: Value, view: View) -> Value:
    assert piece.producer is not None
    edit.before(piece.producer)
    return _replace(edit, piece, take(edit, view))


def _replace(edit: Editor, old: Value, new: Value) -> Value:
    """A result stays a tensor of its own if the caller gets it, or if its gradients must sum as before."""
    if (old.escapes and new.producer not in edit.edits.emitted) or (edit.exact and old.requires_grad):
        new = edit.call("view_as", new, new)
    edit.replace(old, new)
    return new


def _laid_out(edit: Editor, old: Value, new: Value) -> Value:
    """Keeps other strides only where they cannot slow the readers, or make each of them copy."""
    if same_strides(old, new) or not is_contiguous(old):
        return new
    strides = [edit.graph.hint(step) for size, step in zip(new.shape, new.stride, strict=True) if size != 1]
    has_only_gaps = strides[-1] == 1 and strides == sorted(strides, reverse=True)
    is_cheap = has_only_gaps and len(old.users) <= 1 and not is_slow_to_read(edit.graph, new)
    reader = sole_reader(old)
    if not edit.exact and (is_cheap or (reader and reader.name in TRANSPOSES)):
        return new
    return edit.call("contiguous", new)


def _bypass(match: Unjoined, edit: Editor) -> None:
    join = match.join
    edit.before(join.op)
    sources = {part: part for part in join.parts}
    is_tied = False
    if join.op.output.requires_grad:
        edit.inexact()
        if edit.by_hand:
            _require_same_gradients(match, edit)
        elif is_tied := _gradients_would_differ(match, edit):
            from .runtime import together

            sources = dict(zip(sources, edit.function(together, *sources), strict=True))
    portions = {view.window(join.dim): portion for view, portion in match.pieces.values()}
    wanted = {
        (window, position): view._replace(base=sources[view.base])
        for window, portion in portions.items()
        for position, view in enumerate(portion.views)
    }
    views = {key: view for group in by_base(wanted).values() for key, view in cut_once(edit, group).items()}
    holders = {}
    for window, portion in portions.items():
        parts = [take(edit, views[window, position]) for position in range(len(portion.views))]
        holder = parts[0] if len(parts) == 1 else joined(edit, join, parts)
        shape = join.shape(window[1] - window[0])
        is_usable = holder.shape in (shape, shape[: join.dim] + shape[join.dim + 1 :])
        holders[window] = holder if is_usable else reshaped(edit, holder, shape)
    inner = {
        piece: view.within(holders[view.window(join.dim)], join.dim, portion.start)
        for piece, (view, portion) in match.pieces.items()
    }
    # Autograd forbids an in-place change to what `together` returns, and a caller might make one.
    must_copy = is_tied and not edit.returned.isdisjoint(edit.graph.aliases(join.op.output))
    for piece, view in inner.items():
        new = take(edit, view)
        edit.replace(piece, edit.call("clone", new) if must_copy else new)
    edit.note(f"what is cut from a {join.op.name} of {len(join.parts)} now comes from its inputs")


def _require_same_gradients(match: Unjoined, edit: Editor) -> None:
    """Without `together`, it takes a recorded backward pass that came to every part by a piece of its own."""
    used = [portion for piece, (_, portion) in match.pieces.items() if any(op.backward for op in piece.users)]
    reached = {view.base for portion in used for view in portion.views}
    if match.join.op.backward and any(
        part.requires_grad and part not in reached for part in match.join.parts
    ):
        edit.may_differ("a tensor whose piece goes unused would get None for its gradient, in place of zeros")


def _gradients_would_differ(match: Unjoined, edit: Editor) -> bool:
    """Through a join, every input gets a gradient once any piece does. Without it, one could get None."""
    if not all(part.requires_grad for part in match.join.parts):
        return True
    sources = edit.graph.shared(gradient_sources)
    reached: dict[Value, int] = defaultdict(int)
    for piece, (_, portion) in match.pieces.items():
        for view in portion.views:
            reached[view.base] |= sources[piece]
    # A replayed subgraph returns nothing to a caller: its outputs lead on to one loss.
    return len({reached[part] if edit.returned else bool(reached[part]) for part in match.join.parts}) > 1
