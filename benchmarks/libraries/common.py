"""Small pieces that the drivers share. They are written to hold no slow pattern of their own."""

import itertools
import random

import numpy as np
import torch
from torch import nn


def seed(n=0):
    random.seed(n)
    np.random.seed(n)
    torch.manual_seed(n)


def trainer(model, loss_fn, after=None, lr=1e-3):
    """One Adam step on `loss_fn()`; `after()` runs behind the optimizer."""
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=lr, fused=True)

    def step():
        optimizer.zero_grad()
        loss = loss_fn()
        loss.backward()
        optimizer.step()
        if after is not None:
            after()
        return loss.detach()

    return step


def convnet(inputs, outputs, width=16):
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, outputs, 3, padding=1)
    )


def mlp(*widths):
    layers = []
    for a, b in itertools.pairwise(widths):
        layers += [nn.Linear(a, b), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
