"""The few calls that take a view from its base. The pass emits them, and the pattern prints them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from torchtidy.graph.cuts import at_most, plain
from torchtidy.graph.ops import Size
from torchtidy.graph.views import Stride, View


class ViewCall(NamedTuple):
    name: str  # an ATen op, which takes the tensor and then `args`
    args: tuple[Any, ...]


def calls_for(view: View) -> list[ViewCall] | None:
    """None where cuts and reshapes cannot give the view, as when it reads an element twice."""
    steps: list[ViewCall] = []
    loops: list[Stride | None] = []  # for each dim so far, the loop that it holds; None for a dim of size 1
    for dim, size in enumerate(view.base.shape):
        start, own = view.starts[dim], [each for each in view.walk if each.dim == dim]
        if not own:
            if size != 1 and 1 not in view.shape:
                steps.append(ViewCall("select", (len(loops), start)))
                continue
            steps += _slice(len(loops), size, start, 1, 1)
            loops.append(None)
        while own:
            outer = next((each for each in own if all(at_most(o.step, each.step) for o in own)), None)
            if outer is None:
                return None
            own.remove(outer)
            if own:
                # Fold whole rounds of the outer loop into rows, inside which the other loops go on.
                span = plain(outer.count * outer.step)
                first = start if at_most(start + span, size) else plain(size - span)
                reach = sum((each.count - 1) * each.step for each in own)
                if not (at_most(0, first) and at_most(first, start)):
                    return None
                if not at_most(start - first + reach + 1, outer.step):
                    return None
                steps += _slice(len(loops), size, first, span, 1)
                steps.append(ViewCall("unflatten", (len(loops), [outer.count, outer.step])))
                start, size = plain(start - first), outer.step
            else:
                steps += _slice(len(loops), size, start, outer.count, outer.step)
            loops.append(outer)
    order = [loops.index(each) for each in view.walk]
    if order != sorted(order):
        order += [position for position, each in enumerate(loops) if each is None]
        steps.append(_reorder(order))
        loops = [loops[position] for position in order]
    return steps + reshaping([1 if each is None else each.count for each in loops], view.shape)


def reshaping(shape: Sequence[Size], target: Sequence[Size]) -> list[ViewCall]:
    """Names as few sizes as it can, so that printed code holds for another batch size."""
    if tuple(shape) == tuple(target):
        return []
    lead = _shared(shape, target)
    trail = _shared(shape[lead:][::-1], target[lead:][::-1])
    old, new = shape[lead : len(shape) - trail], target[lead : len(target) - trail]
    if not old and len(new) == 1:
        return [ViewCall("unsqueeze", (lead,))]
    if not new and len(old) == 1:
        return [ViewCall("squeeze", (lead,))]
    if not (old and new):
        return [ViewCall("reshape", (list(target),))]
    flatten = [ViewCall("flatten", (lead, lead + len(old) - 1))] if len(old) > 1 else []
    unflatten = [ViewCall("unflatten", (lead, list(new)))] if len(new) > 1 else []
    return [ViewCall("reshape", (list(target),))] if flatten and unflatten else flatten + unflatten


def _shared(first: Sequence[Size], second: Sequence[Size]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _slice(dim: int, size: Size, start: Size, count: Size, step: Size) -> list[ViewCall]:
    if (start, count) == (0, size):
        return []
    end = plain(start + (count - 1) * step + 1)
    return [ViewCall("slice", (dim, start, None if end == size else end, step))]


def _reorder(order: list[int]) -> ViewCall:
    moved = [dim for dim, source in enumerate(order) if dim != source]
    return ViewCall("transpose", tuple(moved)) if len(moved) == 2 else ViewCall("permute", (order,))
