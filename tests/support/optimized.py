"""Small programs that `optimize` rewrites, and a way to run one beside its eager twin."""

import copy

import torch
from torch import nn

import torchtidy


def slow(x):
    """A hand-written SiLU, which `fuse-native` takes."""
    return x * torch.sigmoid(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.25)
        self.scale, self.shifted = 2.0, False

    def forward(self, x):
        hidden = self.drop(self.norm(slow(self.first(x)))) * self.scale
        return hidden + 1 if self.shifted else hidden


def names(fast):
    return {entry.name for entry in fast.rewrites.applied}


def twins(model, **options):
    """The model optimized, and a copy that stays eager."""
    return torchtidy.optimize(model, **options), copy.deepcopy(model)


def agree(fast, eager, *inputs):
    """Both give the same results and leave the same random state."""
    seen = []
    for function in (fast, eager):
        torch.manual_seed(1)
        seen.append((function(*inputs), torch.rand(1)))
    torch.testing.assert_close(*seen)
    return seen[0][0]
