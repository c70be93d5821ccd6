import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

from tests.support.advice import (
    Programs,
    check_advice,
    check_silence,
    fused_sgd,
    mlp,
)

SLUG = "per-parameter-loop"
programs = Programs()


def training(after_backward=None, after_step=None, penalty=None):
    model, x = mlp(*[16] * 6), torch.randn(4, 16)
    twin, optimizer = copy.deepcopy(model).requires_grad_(False), fused_sgd(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = model(x).square().sum()
        (loss + 1e-2 * penalty(model) if penalty else loss).backward()
        seen = after_backward(model) if after_backward else None
        optimizer.step()
        if after_step:
            after_step(model, twin)
        return loss.detach(), twin[0].weight.clone(), torch.as_tensor(0.0 if seen is None else seen)

    return step


@programs.slow
def polyak_through_data(fixed):
    def update(model, target):
        if fixed:
            with torch.no_grad():
                return torch._foreach_lerp_(list(target.parameters()), list(model.parameters()), 0.05)
        for old, new in zip(target.parameters(), model.parameters(), strict=True):
            old.data.copy_(0.05 * new.data + (1.0 - 0.05) * old.data)  # slow

    return training(after_step=update)


@programs.slow
def average_over_state_dicts(fixed):
    def update(model, average):
        current, kept = model.state_dict(), average.state_dict()
        if fixed:
            return torch._foreach_lerp_(list(kept.values()), list(current.values()), 0.01)
        for name, value in kept.items():
            value.mul_(0.99).add_(current[name], alpha=0.01)  # slow

    return training(after_step=update)


@programs.slow
def average_that_rebinds_its_entries(fixed):
    shadow = {}

    def update(model, twin):
        if not shadow:
            shadow.update(copy.deepcopy(model.state_dict()))
        if fixed:
            return torch._foreach_lerp_(list(shadow.values()), list(model.state_dict().values()), 0.1)
        for name, p in model.named_parameters():
            mixed = 0.1 * p.data + 0.9 * shadow[name]  # slow
            shadow[name] = mixed.clone()  # slow

    return training(after_step=update)


@programs.slow
def average_assigned_to_data(fixed):
    def update(model, twin):
        if fixed:
            return torch._foreach_lerp_(list(twin.parameters()), list(model.state_dict().values()), 0.1)
        for old, new in zip(twin.parameters(), model.parameters(), strict=True):
            old.data = old.data * 0.9 + new.data * 0.1  # slow

    return training(after_step=update)


@programs.slow
def torchs_averaged_model(fixed):
    model = mlp(*[8] * 6)
    function = swa_utils.get_ema_multi_avg_fn(0.9) if fixed else swa_utils.get_ema_avg_fn(0.9)
    averaged = swa_utils.AveragedModel(model, **{"multi_avg_fn" if fixed else "avg_fn": function})

    def step():
        model[0].weight.data.add_(1)
        averaged.update_parameters(model)  # slow
        return averaged.module[0].weight.detach().clone()

    return step


@programs.slow
def gradient_norm_for_logging(fixed):
    def norm(model):
        if fixed:
            return torch.stack(torch._foreach_norm([p.grad for p in model.parameters()])).norm().item()
        total = 0.0
        for p in model.parameters():
            total += p.grad.detach().norm(2).item() ** 2  # slow
        return total**0.5

    return training(after_backward=norm)


@programs.slow
def clipping_by_norm(fixed):
    def clip(model):
        if fixed:
            return nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        total = torch.sqrt(sum((p.grad**2).sum() for p in model.parameters()))  # slow
        if total > 0.1:
            for p in model.parameters():
                p.grad[:] *= 0.1 / total  # slow
        return total

    return training(after_backward=clip)


@programs.slow
def clipping_by_value(fixed):
    def clip(model):
        if fixed:
            return nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=True)
        for p in model.parameters():
            p.grad.data.clamp_(-0.1, 0.1)  # slow

    return training(after_backward=clip)


@programs.slow
def weight_penalty_in_the_loss(fixed):
    def penalty(model):
        if fixed:
            return torch.stack(torch._foreach_norm(list(model.parameters()))).square().sum()
        return sum(p.pow(2).sum() for p in model.parameters())  # slow

    return training(penalty=penalty)


@programs.slow
def descent_by_hand_that_also_zeroes(fixed):
    model, x = mlp(*[16] * 6), torch.randn(4, 16)
    params = list(model.parameters())

    def step():
        loss = model(x).square().sum()
        loss.backward()
        with torch.no_grad():
            if fixed:
                torch._foreach_add_(params, [p.grad for p in params], alpha=-0.01)
                torch._foreach_zero_([p.grad for p in params])
            for p in () if fixed else params:
                p -= 0.01 * p.grad  # slow
                p.grad.zero_()
        return loss.detach()

    return step


@programs.slow
def weights_clamped(fixed):
    @torch.no_grad()
    def clamp(model, _):
        if fixed:
            torch._foreach_clamp_min_(list(model.parameters()), -0.1)
            return torch._foreach_clamp_max_(list(model.parameters()), 0.1)
        for p in model.parameters():
            p.clamp_(-0.1, 0.1)  # slow

    return training(after_step=clamp)


@programs.slow
def each_gradient_clipped_by_itself(fixed):
    def clip(model):
        if fixed:
            grads = [p.grad for p in model.parameters()]
            scales = (0.1 / (torch.stack(torch._foreach_norm(grads)) + 1e-6)).clamp(max=1)
            torch._foreach_mul_(grads, scales.unbind())
            return
        for p in model.parameters():
            nn.utils.clip_grad_norm_(p, 0.1)  # slow

    return training(after_backward=clip)


@programs.near_miss
def torchs_own_clipping():
    return training(after_backward=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0))


@programs.near_miss
def layers_that_scale_their_own_weights():
    layers, x = [nn.Linear(8, 8) for _ in range(10)], torch.randn(4, 8)

    def step():
        hidden = x
        for layer in layers:
            hidden = F.linear(hidden, layer.weight * 0.5, layer.bias * 2) + x
        hidden.sum().backward()

    return step


@programs.near_miss
def gains_applied_in_turn_to_an_input():
    gains, x = nn.ParameterList(torch.rand(8) for _ in range(12)), torch.randn(4, 8)

    def step():
        hidden = x
        for gain in gains:
            hidden = hidden * gain
        return [x * gain for gain in gains], hidden.sum().backward()

    return step


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)
