"""Keypoint heatmap training, 17 joints."""

import kornia
import torch
import torch.nn.functional as F

from benchmarks.libraries.common import convnet, seed, trainer


def build(fixed: bool):
    seed()
    model, images = convnet(3, 17), torch.rand(16, 3, 64, 64)
    joints, std = torch.rand(16, 17, 2) * 63, torch.ones(16, 17, 2)
    render = kornia.geometry.subpix.render_gaussian2d
    return trainer(model, lambda: F.mse_loss(model(images), render(joints, std, (64, 64), False)))
