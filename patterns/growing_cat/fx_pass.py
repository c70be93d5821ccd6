"""The `hoist-cat` pass."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from torchtidy.fx.base import Case, Declined, Pass
from torchtidy.fx.emitting import require_close_sums
from torchtidy.graph.ops import Graph, Value

from .matcher import Glance, Growth, find_growth

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor


class HoistCat(Pass[Growth]):
    """Joins the pieces of a growing tensor once, instead of after each new piece.

    ## Rewrites

    - A chain of `cat`, `vstack`, `hstack` or `stack([*earlier, new])` in which each result only goes into the
      next, at either end, becomes one join of all the pieces. It copies each element once, so it cannot lose.
    - A look at the newest piece on the way, such as `history[:, -1]`, reads that piece itself.
    - Where a growing list is joined in each iteration and only the last result is read, the other joins go.

    Values keep their bits. So do gradients, unless a piece has three or more uses.

    ## Declines

    - Something reads the whole tensor while it grows, as attention reads a key cache.
    - A piece is changed in place after it was joined, as a reused buffer is.
    - Gradients would be added in another order in half precision.
    """

    name = "hoist-cat"
    order = 20
    safety = "close"

    def find(self, graph: Graph) -> Iterable[Growth]:
        return [growth for growth in find_growth(graph) if growth.form != "read" or len(growth.joins) > 2]

    def apply(self, match: Growth, edit: Editor) -> None:
        edit.note(f"{len(match.joins)} joins became one")
        if match.form == "read":
            raise Declined("the tensor is read while it grows, so each stage of it must exist")
        if match.form == "rejoined":
            for join in match.joins[:-1]:
                edit.erase(join)
            return
        pieces = match.pieces()
        for glance in match.glances:
            _look_at_the_piece(glance, match.dim, edit)
        edit.before(match.joins[-1])
        for piece, join in pieces:
            edit.require_unchanged(piece, join)
            # Its gradients arrive in another order, which shows in a sum of three.
            if piece.requires_grad and (match.glances or _uses(piece) > 2):
                require_close_sums(edit, [piece])
        (joined,) = edit.repeat(match.joins[-1], tensors=[piece for piece, _ in pieces])
        edit.replace(match.result, joined)

    def cases(self) -> list[Case]:
        return [
            Case("8 pieces of 4×32", partial(_grow, pieces=8), ((4, 32),)),
            Case("32 pieces of 64×128", partial(_grow, pieces=32), ((64, 128),)),
            Case("128 pieces of 64×256, inference", partial(_grow, pieces=128), ((64, 256),), backward=False),
        ]


def _look_at_the_piece(glance: Glance, dim: int, edit: Editor) -> None:
    edit.before(glance.op)
    edit.require_unchanged(glance.piece, glance.join)
    if glance.op.name == "select":
        part = edit.call("select", glance.piece, dim, glance.start)
    else:
        part = edit.call("narrow", glance.piece, dim, glance.start, glance.op.output.shape[dim])
    edit.replace(glance.op.output, part)


def _uses(value: Value) -> int:
    return value.escapes + sum(user.inputs.count(value) for user in value.users)


def _grow(state: Any, *, pieces: int) -> Any:
    import torch

    history = state
    for _ in range(pieces - 1):
        state = state.cos()
        history = torch.cat([history, state])
    return history
