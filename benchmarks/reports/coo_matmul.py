"""Solves a sparse linear inverse problem by gradient descent."""

import torch
import torch.nn.functional as F


def build(fixed: bool):
    torch.manual_seed(0)
    rows, columns, entries = 20000, 10000, 200000
    where = torch.stack([torch.randint(rows, (entries,)), torch.randint(columns, (entries,))])
    system = torch.sparse_coo_tensor(
        where, torch.rand(entries), (rows, columns), check_invariants=False
    ).coalesce()
    measured = torch.randn(rows, 1)
    unknown = torch.zeros(columns, 1, requires_grad=True)
    opt = torch.optim.SGD([unknown], lr=0.1)
    forward, adjoint = system.to_sparse_csr(), system.t().coalesce().to_sparse_csr()

    class Apply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward @ x

        @staticmethod
        def backward(ctx, grad):
            return adjoint @ grad

    def step():
        opt.zero_grad()
        predicted = Apply.apply(unknown) if fixed else system @ unknown  # slow
        loss = F.mse_loss(predicted, measured)
        loss.backward()
        opt.step()
        return loss.detach()

    return step
