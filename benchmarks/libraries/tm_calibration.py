"""Calibration error of a binary segmentation."""

import torch
from torchmetrics.functional import calibration_error

from benchmarks.libraries.common import convnet, seed


def build(fixed: bool):
    seed()
    model = convnet(3, 1).eval()
    images, truth = 10 * torch.randn(8, 3, 128, 128), torch.randint(2, (8 * 128 * 128,))

    @torch.no_grad()
    def step():
        return calibration_error(model(images).sigmoid().flatten(), truth, n_bins=15)

    return step
