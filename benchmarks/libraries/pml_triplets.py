"""Embedding training with ten random triplets per anchor."""

import torch
from pytorch_metric_learning import losses

from benchmarks.libraries.common import mlp, seed, trainer


def build(fixed: bool):
    seed()
    model, features = mlp(512, 512, 128), torch.randn(256, 512)
    labels = torch.arange(64).repeat_interleave(4)
    criterion = losses.TripletMarginLoss(margin=0.1, triplets_per_anchor=10)
    return trainer(model, lambda: criterion(model(features), labels))
