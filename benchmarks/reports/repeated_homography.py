"""Learns a homography per image, and warps a grid of points with it."""

import torch
import torch.nn.functional as F
from torch import nn


def build(fixed: bool):
    torch.manual_seed(0)
    side = 96
    net = nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 9)
    )
    opt = torch.optim.SGD(net.parameters(), lr=1e-3)
    images, wanted = torch.rand(16, 1, side, side), torch.rand(16, 1, side, side)
    ys, xs = (axis.flatten() for axis in torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij"))
    eye = torch.eye(3)

    def step():
        opt.zero_grad()
        m = (eye + 0.01 * net(images).view(-1, 3, 3))[:, None]
        if not fixed:
            m = m.repeat(1, side * side, 1, 1)  # slow
        u = m[:, :, 0, 0] * xs + m[:, :, 0, 1] * ys + m[:, :, 0, 2]  # slow
        v = m[:, :, 1, 0] * xs + m[:, :, 1, 1] * ys + m[:, :, 1, 2]  # slow
        w = m[:, :, 2, 0] * xs + m[:, :, 2, 1] * ys + m[:, :, 2, 2]  # slow
        grid = torch.stack([u / w, v / w], -1).view(-1, side, side, 2)
        loss = F.l1_loss(F.grid_sample(images, grid, align_corners=True), wanted)
        loss.backward()
        opt.step()
        return loss.detach()

    return step
