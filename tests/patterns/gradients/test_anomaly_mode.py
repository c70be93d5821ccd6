import itertools

import pytest
import torch

from tests.support.advice import (
    Programs,
    built,
    check_advice,
    check_silence,
    descend,
    found_in_own_trace,
    fused_sgd,
    mlp,
)

SLUG = "anomaly-mode"
programs = Programs()
pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")


@pytest.fixture(autouse=True)
def _detection_off_afterwards():
    yield
    torch.autograd.set_detect_anomaly(False)


@programs.slow
def switched_on_before_the_loop(fixed):
    if fixed:
        torch.autograd.set_detect_anomaly(False)
    else:
        torch.autograd.set_detect_anomaly(True)  # slow
    model, x = mlp(*[8] * 5), torch.randn(4, 8)
    optimizer = fused_sgd(model.parameters())
    return lambda: descend(optimizer, model(x))


@programs.slow
def context_without_nan_checks(fixed):
    model, x = mlp(*[8] * 5), torch.randn(4, 8)
    optimizer = fused_sgd(model.parameters())

    def step():
        if fixed:
            return descend(optimizer, model(x))
        with torch.autograd.detect_anomaly(check_nan=False):  # slow
            return descend(optimizer, model(x))

    return step


@programs.slow
def context_around_backward_only(fixed):
    model, x = mlp(*[8] * 5), torch.randn(4, 8)

    def step():
        loss = model(x).sum()
        with torch.autograd.set_detect_anomaly(not fixed):  # slow
            loss.backward()
        return loss.detach()

    return step


@programs.near_miss
def nan_checks_of_ones_own():
    model, x = mlp(8, 8, 8), torch.randn(4, 8)
    for p in model.parameters():
        p.register_hook(lambda grad: grad.nan_to_num() if grad.isnan().any() else grad)
    return lambda: model(x).sum().backward()


@programs.near_miss
def switched_on_where_autograd_is_off():
    torch.autograd.set_detect_anomaly(True)
    model, x = mlp(8, 8, 8), torch.randn(4, 8)
    return torch.no_grad()(lambda: model(x))


@programs.near_miss
def switched_on_for_the_first_step_only():
    model, x, steps = mlp(8, 8, 8), torch.randn(4, 8), itertools.count()

    def step():
        with torch.autograd.set_detect_anomaly(next(steps) == 0):
            model(x).sum().backward()

    return step


def compiled_with_its_backward():
    model, x = torch.compile(mlp(8, 8), backend="aot_eager"), torch.randn(4, 8)
    return lambda: model(x).sum().backward()


def test_the_compilers_own_use_of_it_is_not_the_users():
    check_silence(compiled_with_its_backward, SLUG, steps=1)


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


def test_a_trace_shows_the_engines_checks_and_not_those_of_a_hook():
    assert found_in_own_trace(built(nan_checks_of_ones_own), SLUG) == []
    (finding,) = found_in_own_trace(built(switched_on_before_the_loop, False), SLUG)
    assert finding.evidence == "likely"
