from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchtidy.fx.base import Case, Pass
from torchtidy.graph.ops import Graph

from .lanes.search import Lanes, lanes_of_kind

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor


class BatchChunkOps(Pass[Lanes]):
    """Runs the same ops on every piece of a split once, on a view of the whole.

    ## Rewrites

    - Pieces of `split`, `chunk` or `tensor_split` that go through the same ops and are then concatenated,
      stacked, summed or used one by one. The split dim is unflattened, so nothing is copied on the way in.
    - Operands that differ by piece, such as a layer norm's weights for each group, are stacked.
    - Of pieces with several sizes, each run of one size is batched.

    ## Declines

    - A piece or an operand changes in place while the pieces are being read.
    - The ops draw random numbers, unless `allow_random=True`, or would round differently in half precision.
    - Results are returned apart and share no earlier work, so that each may get a `backward` of its own.
    - The pieces are large enough to hide their overhead. A loop over large chunks is usually there to save
      memory. Close calls are timed.
    """

    name = "batch-chunk-ops"
    order = 61
    safety = "close"

    def find(self, graph: Graph) -> list[Lanes]:
        return lanes_of_kind(graph, "chunks")

    def apply(self, match: Lanes, edit: Editor) -> None:
        from .emit.apply import batch_lanes

        batch_lanes(match, edit)

    def cases(self) -> list[Case]:
        return [
            Case("norm and tanh, 8 groups, batch 16", _normalized, ((16, 8 * 32),)),
            Case("norm and tanh, 96 groups, batch 64", _normalized, ((64, 96 * 32),)),
            Case("norm and tanh, 96 groups, batch 512", _normalized, ((512, 96 * 32),)),
            Case("pooled, 64 groups, batch 128", _pooled, ((128, 64 * 32),)),
        ]


def _normalized(features: Any) -> Any:
    import torch

    return torch.cat([torch.layer_norm(group, (32,)).tanh() for group in features.split(32, 1)], 1)


def _pooled(features: Any) -> Any:
    import torch

    return torch.stack([(group.softmax(1) * group).sum(1) for group in features.split(32, 1)], 1)
