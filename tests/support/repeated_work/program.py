"""Repeated work as people write it. Each program is filed under the one pattern that it should show.

The line that a finding has to point at ends in `# here`.
"""

import inspect

import torch
from torch import nn

N, D = 12, 8
PROGRAMS = {}


class Program(nn.Module):
    """Gives a function a few tensors and layers of each kind, so that it only has to say what it does."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.x, self.y = nn.Parameter(torch.randn(N, D)), nn.Parameter(torch.randn(N, D))
        self.sequence = nn.Parameter(torch.randn(3, N, D))
        self.images = nn.Parameter(torch.randn(N, 2, 4, 4))
        self.weights = nn.ParameterList(torch.randn(D, 4) for _ in range(N))
        self.labels, self.lengths = torch.randint(4, (N,)), torch.randint(2, D, (N,))
        self.classes = torch.randint(10, (N * D,))
        self.future = torch.ones(N, N, dtype=torch.bool).triu(1)
        self.linear, self.cell, self.conv = nn.Linear(D, D), nn.GRUCell(D, D), nn.Conv2d(2, 2, 3, padding=1)
        self.heads, self.tails = (nn.ModuleList(nn.Linear(D, D) for _ in range(N)) for _ in range(2))
        self.tasks = nn.ModuleList(nn.Linear(D, classes) for classes in (4, 7, 5, 4, 9, 6, 4, 8, 4))
        self.norms = nn.ModuleList(nn.LayerNorm(D) for _ in range(N))

    def forward(self):
        return self.function(self)

    def step(self):
        self.zero_grad()
        result = self()
        if result.requires_grad:
            result.sum().backward()

    @property
    def marked_lines(self):
        lines, first = inspect.getsourcelines(self.function)
        return {number for number, text in enumerate(lines, first) if text.endswith("# here\n")}


def program(slug):
    def register(function):
        PROGRAMS[function.__name__] = slug, function
        return function

    return register


loop, chunks, siblings = program("for-loop-indexing"), program("per-chunk-ops"), program("sibling-linears")
clean = program(None)
