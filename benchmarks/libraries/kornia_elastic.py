"""Training with elastic augmentation at its default kernel."""

import kornia
import torch
import torch.nn.functional as F

from benchmarks.libraries.common import convnet, seed, trainer


def build(fixed: bool):
    seed()
    model, images = convnet(3, 3), torch.rand(4, 3, 64, 64)

    def loss():
        warped = kornia.geometry.transform.elastic_transform2d(images, torch.rand(4, 2, 64, 64) * 2 - 1)
        return F.mse_loss(model(warped), warped)

    return trainer(model, loss)
