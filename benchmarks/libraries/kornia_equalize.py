"""CIFAR-sized training with histogram equalisation."""

import kornia
import torch
import torch.nn.functional as F

from benchmarks.libraries.common import mlp, seed, trainer


def build(fixed: bool):
    seed()
    model, images, labels = mlp(3072, 256, 10), torch.rand(128, 3, 32, 32), torch.randint(10, (128,))
    return trainer(model, lambda: F.cross_entropy(model(kornia.enhance.equalize(images).flatten(1)), labels))
