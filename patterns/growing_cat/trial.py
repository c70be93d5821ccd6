"""A tensor grown by `cat`, against writing each piece into a buffer of the final size."""

import torch

from torchtidy.estimate.subgraph import Subgraph
from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from .matcher import Growth


def build(run: Run, match: Match) -> Trial:
    growth: Growth = match.details
    pieces = [make_tensor(piece) for piece, _ in growth.pieces() if piece.numel]
    result = growth.result
    pieces = [piece if piece.ndim == result.ndim else piece.unsqueeze(growth.dim) for piece in pieces]

    def after() -> torch.Tensor:
        buffer = torch.empty(result.shape, dtype=getattr(torch, result.dtype), device=result.device)
        filled = 0
        for piece in pieces:
            length = piece.size(growth.dim)
            buffer.narrow(growth.dim, filled, length).copy_(piece)
            filled += length
            buffer.narrow(growth.dim, 0, filled)
        return buffer

    return Trial(
        before=Subgraph(growth.joins, run.dataflow()).callable(),
        after=after,
        device=result.device,
        basis=f"{len(growth.joins)} joins were replayed at the recorded shapes, against writes to a buffer",
    )
