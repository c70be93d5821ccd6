from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchtidy.fx.base import Case, Pass
from torchtidy.graph.ops import Graph

from .lanes.search import Lanes, lanes_of_kind
from .selects import Selects, find_selects

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor


class VectorizeLoop(Pass[Lanes | Selects]):
    """Runs the independent iterations of a loop over a tensor as one batched computation.

    ## Rewrites

    - Loops that index, slice or iterate tensors, nested loops too, whether the results are stacked,
      concatenated, summed, written into a tensor or kept in a list.
    - Indices that are read from a tensor, as in `table[ids[i]]`, and counting, as in `m[a[i], b[i]] += 1`.
    - Sliding windows, and Python numbers that change with the iteration, as in `x[t] * decay**t`.
    - Elementwise ops, reductions, products, linears, norms, convolutions, pools, losses and attention have
      rules of their own. Any other op runs under `torch.vmap`.
    - Where the iterations cannot be batched, as in a recurrence, their selects become one `unbind`. The
      backward of a select fills a tensor as large as the whole, so a quadratic cost becomes a linear one.

    ## Declines

    - An iteration reads what an earlier one wrote, or a tensor changes while the loop reads it.
    - Indices read from a tensor may repeat, and the loop assigns different values through them.
    - The body draws random numbers, unless `allow_random=True`.
    - Half precision would round differently: products under autocast, and sums over the iterations.
    - Results that need gradients are used one by one, and one that is left out could spread NaN to the rest.
    - A result that needs a gradient is returned or hooked, and is also used inside the loop.
    - Results are returned apart and share no earlier work, so that each may get a `backward` of its own.
    - An op has no rule, and `vmap` would only loop over it.
    - The iterations are large enough to hide their overhead, or batching them needs over 256 MiB in one
      tensor. Close calls, and bodies that need `vmap`, are timed.
    """

    name = "vectorize-loop"
    order = 62
    safety = "close"

    def find(self, graph: Graph) -> list[Lanes | Selects]:
        # Selects come last, and are passed over where their lanes were batched.
        return [*lanes_of_kind(graph, "loop"), *graph.shared(find_selects)]

    def apply(self, match: Lanes | Selects, edit: Editor) -> None:
        from .emit.apply import batch_lanes
        from .emit.unbind import unbind_selects

        if isinstance(match, Lanes):
            batch_lanes(match, edit)
        else:
            unbind_selects(match, edit)

    def cases(self) -> list[Case]:
        return [
            Case("summed loss, 16 rows of 32", _summed_loss, ((16, 32), (16, 32))),
            Case("summed loss, 256 rows of 256", _summed_loss, ((256, 256), (256, 256))),
            Case("nested, 12 by 12 distances", _distances, ((12, 32), (12, 32))),
            Case("filled row by row, 128 rows", _filled, ((128, 64), (64, 64))),
            Case("attention, 8 heads, length 32", _per_head, ((4, 8, 32, 16),) * 3),
            Case("attention, 8 heads, length 256", _per_head, ((4, 8, 256, 32),) * 3),
            Case("recurrence, 32 steps", _recurrence, ((8, 32, 32),) * 2),
            Case("recurrence, 256 steps", _recurrence, ((16, 256, 128),) * 2),
        ]


def _summed_loss(guess: Any, truth: Any) -> Any:
    return sum((guess[i] - truth[i]).square().mean() for i in range(len(guess)))


def _distances(points: Any, centres: Any) -> Any:
    import torch

    points, centres = points.unbind(), centres.unbind()
    return torch.stack([torch.stack([(a - b).abs().sum() for b in centres]) for a in points])


def _filled(rows: Any, weight: Any) -> Any:
    result = rows.new_empty(len(rows), len(weight))
    for i in range(len(rows)):
        result[i] = (weight @ rows[i]).tanh()
    return result


def _per_head(query: Any, key: Any, value: Any) -> Any:
    import torch

    heads = []
    for head in range(query.size(1)):
        scores = query[:, head] @ key[:, head].mT * query.size(-1) ** -0.5
        heads.append(scores.softmax(-1) @ value[:, head])
    return torch.cat(heads, -1)


def _recurrence(gate: Any, drive: Any) -> Any:
    state = drive.new_zeros(drive.size(0), drive.size(2))
    for t in range(drive.size(1)):
        state = (gate[:, t] * state + drive[:, t]).tanh()
    return state
