"""What the tests of `profile()` share."""

import torch
from torch import nn


def training(forward):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        loss = forward(model, torch.randn(4, 8)).tanh().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def assert_captured(run):
    assert run.warnings == []
    assert run.graph.ops
