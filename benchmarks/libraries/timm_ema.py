"""ResNet-18 at CIFAR size with a weight average. The fix is the release's new ModelEmaV3."""

import timm
import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV2, ModelEmaV3

from benchmarks.libraries.common import seed, trainer


def build(fixed: bool):
    seed()
    model = timm.create_model("resnet18", num_classes=10)
    ema = (ModelEmaV3 if fixed else ModelEmaV2)(model, decay=0.999)
    images, labels = torch.randn(16, 3, 32, 32), torch.randint(10, (16,))
    return trainer(model, lambda: F.cross_entropy(model(images), labels), lambda: ema.update(model))
