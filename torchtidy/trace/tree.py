"""How events relate: which lies inside which, who launched what, and which op a backward node undoes."""

from array import array
from bisect import bisect_right
from itertools import count, pairwise

import numpy as np

from torchtidy.trace.columns import Column, Mask

_CHUNK = 1 << 16
_FOREVER = 2**63
_TRIED = 16


def nest(thread: Column, start: Column, end: Column, is_leaf: Mask | None = None) -> tuple[Column, Column]:
    """Each row's parent, and the row after its last descendant.

    Rows are sorted by thread, then start, then longer first. An event that outlasts its parent is cut
    off with it, so that an op left running cannot swallow the next step.
    """
    parents = array("i")
    stops = array("i", np.arange(1, len(start) + 1, dtype=np.intc).tobytes())
    edges = [0, *(np.flatnonzero(np.diff(thread)) + 1).tolist(), len(start)]
    for first, last in pairwise(edges):
        stack: list[tuple[int, int]] = []
        parent, parent_end = -1, _FOREVER
        for low in range(first, last, _CHUNK):
            chunk = slice(low, min(low + _CHUNK, last))
            # An event of no length belongs to a parent that ends at that same instant.
            needs = start[chunk] - (start[chunk] == end[chunk])
            ends = end[chunk] if is_leaf is None else np.where(is_leaf[chunk], -1, end[chunk])
            for row, need, own_end in zip(count(low), needs.tolist(), ends.tolist()):
                while parent_end <= need:
                    stops[parent] = row
                    parent, parent_end = stack.pop()
                parents.append(parent)
                if own_end >= 0:
                    stack.append((parent, parent_end))
                    parent = row
                    if own_end < parent_end:
                        parent_end = own_end
        while stack:
            stops[parent] = last
            parent, _ = stack.pop()
    return np.frombuffer(parents, np.intc), np.frombuffer(stops, np.intc)


def look_up(keys: Column, rows: Column, wanted: Column) -> Column:
    """For each wanted key, the last of `rows` that has it, or -1. Negative keys match nothing."""
    if not len(rows):
        return np.full(len(wanted), -1, np.int32)
    ordered = rows[np.argsort(keys[rows], kind="stable")]
    found = ordered[np.searchsorted(keys[ordered], wanted, side="right") - 1]
    return np.where((keys[found] == wanted) & (wanted >= 0), found, -1).astype(np.int32)


def link_backward(
    thread: Column, start: Column, parent: Column, sequence: Column, forward_thread: Column
) -> tuple[Mask, Column]:
    """Which rows are autograd nodes, and for each the row of the op that made it, or -1.

    Ops carry the sequence number that the next node will get, so the last op with a number made that node.
    Each thread counts on its own, and nodes name their thread by an id that appears nowhere else: it is
    taken to be the thread that accounts for most of them.
    """
    numbered = sequence >= 0
    runs_node = numbered & (forward_thread > 0)
    is_node = runs_node & ~((parent >= 0) & runs_node[parent] & (sequence[parent] == sequence))
    forward = np.full(len(start), -1, np.int32)
    makers = np.flatnonzero(numbered & ~runs_node)
    nodes = np.flatnonzero(is_node)
    unclaimed = sorted((ops for _, ops in _groups(makers, thread)), key=lambda ops: start.item(ops[0]))
    for _, group in _groups(nodes, forward_thread):
        best: tuple[int, int, Column] | None = None
        begun = bisect_right(unclaimed, start[group].max(), key=lambda ops: start.item(ops[0]))
        # DataParallel starts threads in every step. Of so many, the oldest and the newest are tried.
        for candidate in (*range(min(begun, _TRIED)), *range(max(begun - _TRIED, _TRIED), begun)):
            found = look_up(sequence, unclaimed[candidate], sequence[group])
            found[start[found] > start[group]] = -1
            linked = int((found >= 0).sum())
            if linked > (best[0] if best else 0):
                best = linked, candidate, found
            if linked == len(group):
                break
        if best:
            forward[group] = best[2]
            del unclaimed[best[1]]
    return is_node, forward


def _groups(rows: Column, keys: Column) -> list[tuple[int, Column]]:
    ordered = rows[np.argsort(keys[rows], kind="stable")]
    values, firsts = np.unique(keys[ordered], return_index=True)
    return list(zip(values.tolist(), np.split(ordered, firsts[1:]), strict=False))
