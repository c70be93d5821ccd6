"""The `reuse-results` pass."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from torchtidy.fx.base import Case, Declined, Pass
from torchtidy.fx.emitting import require_close_sums
from torchtidy.graph.ops import Graph

from .constants import Constant, find_constants
from .repeats import OutputsReached, Repeats, find_repeats

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

_MAX_KEPT_BYTES = 256 * 2**20


class ReuseResults(Pass[Repeats | Constant]):
    """Runs a repeated computation once, and builds a constant only once for all calls.

    ## Rewrites

    - An op that runs again on the same unchanged inputs takes the first result. Where gradients flow, they
      are added before they go through the op instead of after, so the result is close and not exact.
    - A tensor that depends on no input, such as a mask or a position table, is built when the graph is
      rewritten. It stays out of `state_dict`, and whatever could change or return it gets a copy.

    Random ops, ops of a dynamic size, and tensors that depend on a parameter or buffer are never kept across
    calls.

    ## Declines

    - The repeats lead to different outputs, on which the caller may call `backward` one at a time, or one of
      them is itself an output that takes a gradient.
    - Gradients would be added in half precision, which rounds them differently.
    - The constant would hold more than 256 MiB for good.
    """

    name = "reuse-results"
    order = 90  # after those that look into masks and tables, which it hides
    safety = "close"

    def find(self, graph: Graph) -> Iterable[Repeats | Constant]:
        return [*find_constants(graph), *find_repeats(graph)]

    def apply(self, match: Repeats | Constant, edit: Editor) -> None:
        if isinstance(match, Constant):
            _build_once(match, edit)
        else:
            _reuse(match, edit)

    def cases(self) -> list[Case]:
        return [
            Case("projection of 8×16, 4 times", partial(_project, times=4), ((8, 16), (16, 16))),
            Case("projection of 1024×128, 20 times", partial(_project, times=20), ((1024, 128), (128, 128))),
            Case("position table of 64×32", partial(_add_positions, longest=64), ((4, 16, 32),)),
            Case("position table of 4096×256", partial(_add_positions, longest=4096), ((4, 128, 256),)),
        ]


def _reuse(match: Repeats, edit: Editor) -> None:
    if any(value.requires_grad for op in match.results for value in op.outputs):
        require_close_sums(edit, (value for op in match.originals for value in op.outputs))
    for op in match.results:
        for again, first in zip(op.outputs, match.originals[op].outputs, strict=True):
            if again.requires_grad:
                reached = edit.graph.shared(OutputsReached(frozenset(edit.returned)))
                if reached.get(again, 0) & ~reached.get(first, 0):
                    raise Declined("the repeats lead to different outputs, and each may get its own backward")
                if not edit.returned.isdisjoint(edit.graph.aliases(first)):
                    raise Declined(
                        "the first result is returned, and the caller may ask for its own gradient"
                    )
            edit.replace(again, first)
    for op in match.originals:
        if op.writes:
            edit.erase(op)
    edit.note(f"{len(match.originals)} repeated ops take earlier results")


def _build_once(match: Constant, edit: Editor) -> None:
    kept = {value.storage for value in match.results}
    allocated = {value.storage: value.nbytes for op in reversed(match.ops) for value in op.outputs}
    if (size := sum(allocated[storage] for storage in kept)) > _MAX_KEPT_BYTES:
        raise Declined(f"keeping the constant would take {size / 2**20:.0f} MiB")
    for old, new in zip(match.results, edit.constant(match.ops, match.results), strict=True):
        edit.replace(old, new)
    for op in match.ops:
        if op.writes:
            edit.erase(op)
    edit.note(f"a constant of {len(match.ops)} ops is built once")


def _project(memory: Any, weight: Any, *, times: int) -> Any:
    state = memory[0]
    for _ in range(times):
        keys = memory @ weight
        state = (keys @ state).softmax(0) @ memory
    return state


def _add_positions(x: Any, *, longest: int) -> Any:
    import torch

    _, length, width = x.shape
    angles = torch.arange(longest, device=x.device)[:, None] / 1e4 ** (
        torch.arange(0, width, 2, device=x.device) / width
    )
    table = torch.zeros(longest, width, device=x.device)
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return x + table[:length]
