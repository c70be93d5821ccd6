"""Segmentation training with the Lovasz loss, 19 classes."""

import kornia
import torch

from benchmarks.libraries.common import convnet, seed, trainer


def build(fixed: bool):
    seed()
    model = convnet(3, 19)
    images, labels = torch.rand(4, 3, 96, 96), torch.randint(19, (4, 96, 96))
    return trainer(model, lambda: kornia.losses.lovasz_softmax_loss(model(images), labels))
