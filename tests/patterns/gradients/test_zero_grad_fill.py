import pytest
import torch
from torch import nn

from tests.support.advice import (
    Programs,
    causes_of,
    check_advice,
    check_silence,
    descend,
    fused_sgd,
    mlp,
)
from tests.support.gpu import found, of_pattern, real_summary, true_saving_s
from tests.support.trace_builder import TraceBuilder

SLUG = "zero-grad-fill"
programs = Programs()


def clearing_with(clear, micro_batches=1):
    model, x = mlp(256, 256, 256, 4), torch.randn(4, 256)
    optimizer = fused_sgd(model.parameters())

    def step():
        for _ in range(micro_batches):
            model(x).square().mean().backward()
        optimizer.step()
        clear(model)
        return model[0].weight.detach().clone()

    return step


@programs.slow
def through_the_module_with_accumulation(fixed):
    return clearing_with(lambda model: model.zero_grad(set_to_none=fixed), micro_batches=3)  # slow


@programs.slow
def loop_by_hand(fixed):
    def clear(model):
        for p in model.parameters():
            if fixed:
                p.grad = None
            elif p.grad is not None:
                p.grad.data.zero_()  # slow

    return clearing_with(clear)


@programs.slow
def new_zeros_assigned(fixed):
    def clear(model):
        for p in model.parameters():
            p.grad = None if fixed else torch.zeros_like(p)  # slow

    return clearing_with(clear)


@programs.slow
def plain_tensors_as_weights(fixed):
    weights, x = [torch.randn(128, 128, requires_grad=True) for _ in range(2)], torch.randn(4, 128)

    def step():
        loss = ((x @ weights[0]).tanh() @ weights[1]).square().mean()
        loss.backward()
        with torch.no_grad():
            for weight in weights:
                weight -= 0.01 * weight.grad
                weight.grad = None if fixed else weight.grad.fill_(0)  # slow
        return loss.detach()

    return step


@programs.near_miss
def gradient_accumulation():
    return clearing_with(nn.Module.zero_grad, micro_batches=3)


@programs.near_miss
def gradients_masked_before_the_update():
    model, x = mlp(8, 8, 4), torch.randn(4, 8)
    optimizer = fused_sgd(model.parameters())

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        model[0].weight.grad[0].zero_()
        model[0].bias.grad.zero_()
        optimizer.step()

    return step


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


def test_a_parameter_that_gets_no_gradient_makes_the_fix_change_training():
    model, x = mlp(8, 8, 8), torch.randn(4, 8)
    optimizer = fused_sgd(model.parameters())
    descend(optimizer, model(x))

    def step():
        optimizer.zero_grad(set_to_none=False)
        model[0](x).sum().backward()
        optimizer.step()

    (cause,) = causes_of(step, SLUG)
    assert cause.lead.safety == "changes-training"
    assert "2 of them got no new gradient" in cause.lead.fix


def program(fixed, steps, *, micro_batches=1, backlog_us=0, graphed=False):
    job = TraceBuilder()
    for _ in job.steps(steps):
        job.op("aten::mm", kernel="gemm", device_us=100 + backlog_us)
        with job.span("Optimizer.zero_grad#SGD.zero_grad"):
            for _ in range(0 if fixed else 50):
                with job.span("aten::zero_"):
                    job.op("aten::fill_", kernel="fill", device_us=1)
        for batch in range(micro_batches):
            for _ in range(50):
                with (
                    job.backward("torch::autograd::AccumulateGrad"),
                    job.span("torch::autograd::AccumulateGrad"),
                ):
                    if batch or not fixed:
                        job.op("aten::add_", kernel="add", device_us=1)
        if graphed:
            job.graph_launch([("gemm", 10)])
        job.item()
    return job


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_the_saving_on_a_trace_is_the_fills_and_the_first_additions(micro_batches):
    (finding,) = found(program(False, 4, micro_batches=micro_batches), SLUG)
    assert finding.saving_s == pytest.approx(true_saving_s(program, micro_batches=micro_batches), rel=0.1)


@pytest.mark.parametrize(
    ("fixed", "options"), [(True, {}), (False, {"backlog_us": 10**5}), (False, {"graphed": True})]
)
def test_dropped_gradients_a_busy_device_and_a_cuda_graph_get_silence(fixed, options):
    assert found(program(fixed, 4, **options), SLUG) == []


def test_real_traces():
    (finding,) = of_pattern(real_summary("v100-resnet50-workers0"), SLUG)
    assert finding.line == 49
    assert of_pattern(real_summary("a100-ddp-resnet50"), SLUG) == []
