"""Spearman correlation on 10,000 targets given to two decimals."""

import torch
from torchmetrics.functional import spearman_corrcoef

from benchmarks.libraries.common import mlp, seed


def build(fixed: bool):
    seed()
    model = mlp(64, 128, 1).eval()
    features, scores = torch.randn(10000, 64), (torch.rand(10000) * 5).round(decimals=2)

    @torch.no_grad()
    def step():
        return spearman_corrcoef(model(features).squeeze(1), scores)

    return step
