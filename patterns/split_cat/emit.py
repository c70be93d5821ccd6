"""Emits views of a base, with as few cuts as will give them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

from torchtidy.fx.base import Declined
from torchtidy.graph.ops import Size, Value
from torchtidy.graph.view_calls import ViewCall, calls_for, reshaping
from torchtidy.graph.views import View

from .neighbours import Join

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

K = TypeVar("K", bound=Hashable)


def by_base(wanted: Mapping[K, View]) -> dict[Value, dict[K, View]]:
    groups: dict[Value, dict[K, View]] = defaultdict(dict)
    for key, view in wanted.items():
        groups[view.base][key] = view
    return groups


def cut_once(edit: Editor, wanted: Mapping[K, View]) -> dict[K, View]:
    """Split one base so that each view lies in a piece of its own, and give them as views of those pieces.

    Backward joins the pieces of a split in one go, while each slice fills a gradient for the whole base.
    """
    found = dict(wanted)
    base = next(iter(wanted.values())).base
    options = [(dim, _narrower(wanted, dim)) for dim in range(base.ndim) if isinstance(base.shape[dim], int)]
    options = [(dim, views) for dim, views in options if len(views) > 1]
    stretches = {dim: _stretches(view.window(dim) for view in views.values()) for dim, views in options}
    options = [(dim, views) for dim, views in options if stretches[dim] != [(0, base.shape[dim])]]
    if not options:
        return found
    dim, inside = max(options, key=lambda option: len(stretches[option[0]]))
    bounds = sorted({0, base.shape[dim], *(bound for stretch in stretches[dim] for bound in stretch)})
    if len(bounds) > base.shape[dim] and all(1 not in view.shape for view in inside.values()):
        pieces = edit.call_many("unbind", base, dim)
    else:
        pieces = edit.call_many("split_with_sizes", base, [high - low for low, high in pairwise(bounds)], dim)
    holders = {
        at: position for position, (low, high) in enumerate(pairwise(bounds)) for at in (low, high - 1)
    }
    moved = {}
    for key, view in inside.items():
        start = view.starts[dim]
        position = holders[start] if start in holders else sum(bound <= start for bound in bounds) - 1
        if calls_for(inner := view.within(pieces[position], dim, bounds[position])) is not None:
            moved[key] = inner
    for group in by_base(moved).values():
        found |= cut_once(edit, group) if len(group) > 1 else group
    return found


def take(edit: Editor, view: View) -> Value:
    steps = calls_for(view)
    if steps is None:
        raise Declined("a piece cannot be cut from the tensor that it came from")
    return _apply(edit, view.base, steps)


def reshaped(edit: Editor, value: Value, shape: Sequence[Size]) -> Value:
    return _apply(edit, value, reshaping(value.shape, shape))


def joined(edit: Editor, join: Join, parts: Sequence[Value]) -> Value:
    """The join of other parts, which may lack its dim."""
    if all(part.ndim < join.op.output.ndim for part in parts):
        return edit.repeat(join.op, tensors=list(parts))[0]
    lifted = [
        part if part.ndim == join.op.output.ndim or part.numel == 0 else reshaped(edit, part, join.shape(1))
        for part in parts
    ]
    return lifted[0] if len(lifted) == 1 else edit.call("cat", lifted, join.dim)


def _apply(edit: Editor, value: Value, steps: Iterable[ViewCall]) -> Value:
    for name, args in steps:
        if name == "slice" and args[-1] == 1 and not isinstance(value.shape[args[0]], int):
            # `slice` would clamp its bounds, and the size would no longer read as the one that it replaces.
            dim, start, end, _ = args
            name, args = "narrow", (dim, start, (value.shape[dim] if end is None else end) - start)
        value = edit.call(name, value, *args)
    return value


def _narrower(wanted: Mapping[K, View], dim: int) -> dict[K, View]:
    """The views that take a fixed part of the dim, and not all of it."""
    return {
        key: view
        for key, view in wanted.items()
        if (window := view.window(dim)) != (0, view.base.shape[dim])
        and all(isinstance(at, int) for at in window)
    }


def _stretches(windows: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The windows, with those that overlap made one."""
    found: list[tuple[int, int]] = []
    for start, end in sorted(windows):
        if found and start < found[-1][1]:
            found[-1] = found[-1][0], max(found[-1][1], end)
        else:
            found.append((start, end))
    return found
