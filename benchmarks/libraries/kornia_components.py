"""Instances from a binary segmentation, at evaluation."""

import kornia
import torch
import torch.nn.functional as F

from benchmarks.libraries.common import convnet, seed


def build(fixed: bool):
    seed()
    model = convnet(3, 1).eval()
    images = F.interpolate(torch.randn(2, 3, 12, 12), size=128, mode="bilinear")

    @torch.no_grad()
    def step():
        logits = model(images)
        return kornia.contrib.connected_components((logits > logits.mean()).float(), num_iterations=100)

    return step
