"""ViT-Tiny training."""

import timm
import torch
import torch.nn.functional as F

from benchmarks.libraries.common import seed, trainer


def build(fixed: bool):
    seed()
    model = timm.create_model("vit_tiny_patch16_224", img_size=96, depth=6, num_classes=10)
    images, labels = torch.randn(8, 3, 96, 96), torch.randint(10, (8,))
    return trainer(model, lambda: F.cross_entropy(model(images), labels))
