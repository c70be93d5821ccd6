"""Embedding training with the multi-similarity loss."""

import torch
from pytorch_metric_learning import losses

from benchmarks.libraries.common import mlp, seed, trainer


def build(fixed: bool):
    seed()
    model, features = mlp(512, 512, 128), torch.randn(128, 512)
    labels = torch.arange(32).repeat_interleave(4)
    criterion = losses.MultiSimilarityLoss(alpha=2, beta=50)
    return trainer(model, lambda: criterion(model(features), labels))
