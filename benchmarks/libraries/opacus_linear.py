"""Per-sample gradients of a token tagger."""

import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModule

from benchmarks.libraries.common import mlp, seed


def build(fixed: bool):
    seed()
    model = GradSampleModule(mlp(128, 256, 16))
    tokens, tags = torch.randn(16, 32, 128), torch.randint(16, (16 * 32,))

    def step():
        model.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), tags).backward()
        return torch.stack([p.grad_sample.flatten(1).norm(dim=1) for p in model.parameters()]).norm(dim=0)

    return step
