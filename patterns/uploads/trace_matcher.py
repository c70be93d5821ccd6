"""In a trace without dataflow: host factories whose result seems to go straight to the device."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from math import prod

import numpy as np

from torchtidy.model.run import Run
from torchtidy.trace import vocabulary
from torchtidy.trace.trace import Event

from . import matcher as uploads

_MOVES = ("aten::to", "aten::type_as")
# `Module.to` asks this of each parameter that it has moved.
_MOVES_A_PARAMETER = "aten::_has_compatible_shallow_copy_type"
_PIECES = ("select", "slice", "narrow", "diagonal")
# How many ops before a move its factory may stand.
_REACH = 12


def name_of(event: Event) -> str:
    return event.name.removeprefix("aten::")


def find_uploads(run: Run) -> Iterator[list[Event]]:
    """Each is the factory, the steps after it, and the move."""
    host, timeline = run.trace.host, run.timeline
    outer = host.outermost(vocabulary.aten_ops(host))
    copying = np.zeros(len(host) + 1, np.int64)
    copying[1:] = np.cumsum(timeline.kernels.calls_of(timeline.kernels.uploads))
    uploading = outer & host.named(*_MOVES) & (copying[host.stop] > copying[:-1])
    moves = np.flatnonzero(uploading & timeline.steady_host & ~host.within(host.is_backward_node))
    if not len(moves) or not host.named(*(f"aten::{name}" for name in uploads.FACTORIES)).any():
        return
    ops = np.flatnonzero(outer)
    taken: set[Event] = set()
    for position in ops.searchsorted(moves).tolist():
        move = run.trace.event(ops[position])
        around = run.trace.events(ops[max(position - _REACH, 0) : position + 2])
        if any(op.name == _MOVES_A_PARAMETER for op in around):
            continue
        before = (op for op in reversed(around) if op.row < move.row and op not in taken)
        siblings = takewhile(partial(_are_siblings, move), before)
        chain = _chain(list(siblings), move)
        if chain and any(_writes_elements(op) for op in chain):
            taken.update(chain, [move])
            yield [*chain, move]


def _are_siblings(first: Event, second: Event) -> bool:
    return first.thread == second.thread and first.parent == second.parent


def _chain(earlier: list[Event], move: Event) -> list[Event]:
    """Walk back from the move. Sizes tell which ops concern its tensor; without them, all are taken to."""
    size = _size_read(move)
    chain: list[Event] = []
    for op in earlier:
        name = name_of(op)
        stem = name.removesuffix("_")
        if op.device_work:
            if size is None or _size_made(op) == size:
                return []
        elif name in uploads.FACTORIES and (name != "normal" or not any(op.shapes[:2])):
            made = _size_made(op)
            if size is None or made == size or (made is None and op is earlier[len(chain)]):
                return [op, *chain]
        elif size is None or size in map(_size_of, op.shapes):
            is_piece = stem in _PIECES  # which is then filled, or read, under another size
            if stem not in uploads.STEPS or is_piece or (stem not in uploads.VIEWS and any(op.shapes[1:])):
                return []
            chain.insert(0, op)
        elif stem in ("repeat", "expand", "tile") and op is earlier[len(chain)]:
            chain.insert(0, op)
            size = _size_read(op)
    return []


def _writes_elements(op: Event) -> bool:
    """A bare `empty` is filled out of sight, as by `torch.tensor`."""
    name = name_of(op)
    return name in uploads.FACTORIES - uploads.BLANKS or name.removesuffix("_") in uploads.FILLS


def _size_of(shape: list[int]) -> int | None:
    return prod(shape) if shape and all(isinstance(size, int) for size in shape) else None


def _size_read(op: Event) -> int | None:
    return _size_of(op.shapes[0]) if op.shapes else None


def _size_made(op: Event) -> int | None:
    """A factory's size is among its own arguments, or those of the op that allocates or fills for it."""
    name = name_of(op)
    if name not in uploads.FACTORIES:
        return None
    if name.endswith("_like"):
        return _size_read(op)
    for event in (op, *op.descendants()):
        listed = next((text for text in event.concrete if text.startswith("[")), "")
        if size := _size_of([int(number) for number in re.findall(r"\d+", listed)]):
            return size
        if name_of(event).removesuffix("_") in uploads.FILLS and (size := _size_read(event)):
            return size
    return None
