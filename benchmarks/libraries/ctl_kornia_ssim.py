"""Denoiser training with the SSIM loss, current release."""

import kornia
import torch

from benchmarks.libraries.common import convnet, seed, trainer


def build(fixed: bool):
    seed()
    model, clean = convnet(3, 3), torch.rand(4, 3, 128, 128)
    noisy = clean + 0.1 * torch.randn_like(clean)
    return trainer(model, lambda: kornia.losses.ssim_loss(model(noisy), clean, 11))
