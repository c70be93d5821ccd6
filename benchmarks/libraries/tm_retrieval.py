"""Mean average precision of a ranker: 100 queries of 100 documents."""

import torch
from torchmetrics import RetrievalMAP

from benchmarks.libraries.common import mlp, seed


def build(fixed: bool):
    seed()
    model, metric = mlp(136, 128, 1).eval(), RetrievalMAP()
    features, relevant = torch.randn(10000, 136), torch.rand(10000) < 0.1
    queries = torch.arange(100).repeat_interleave(100)

    @torch.no_grad()
    def step():
        return metric(model(features).squeeze(1), relevant, indexes=queries)

    return step
