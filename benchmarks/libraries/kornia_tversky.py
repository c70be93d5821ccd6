"""Segmentation training with the Tversky loss, 19 classes."""

import kornia
import torch

from benchmarks.libraries.common import convnet, seed, trainer


def build(fixed: bool):
    seed()
    model = convnet(3, 19)
    images, labels = torch.rand(4, 3, 128, 128), torch.randint(19, (4, 128, 128))
    return trainer(model, lambda: kornia.losses.tversky_loss(model(images), labels, 0.3, 0.7))
