import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.advice import (
    Programs,
    built,
    check_advice,
    check_silence,
    descend,
    found_in_own_trace,
    fused_sgd,
)
from tests.support.gpu import found, of_pattern, real_summary
from tests.support.trace_builder import TraceBuilder

SLUG = "conv-bias-before-norm"
programs = Programs()


def without_bias_if(fixed, layer):
    """The same weights either way."""
    if fixed:
        layer.bias = None
    return layer


def training(model, x, forward):
    optimizer = fused_sgd(model.parameters())
    return lambda: descend(optimizer, forward(x))


@programs.slow
def in_a_sequential_1d(fixed):
    blocks = [
        (without_bias_if(fixed, nn.Conv1d(8, 8, 3)), nn.BatchNorm1d(8), nn.ReLU(True)) for _ in range(3)
    ]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    return training(model, torch.randn(8, 8, 512), lambda x: model(x))  # slow


@programs.slow
def on_two_lines_3d(fixed):
    conv, norm = without_bias_if(fixed, nn.Conv3d(2, 4, 1)), nn.BatchNorm3d(4)

    def forward(x):
        x = conv(x)  # slow
        return norm(x)

    return training(nn.ModuleList([conv, norm]), torch.randn(2, 2, 8, 8, 8), forward)


@programs.slow
def transposed_before_instance_norm(fixed):
    conv, norm = without_bias_if(fixed, nn.ConvTranspose2d(4, 4, 2, stride=2)), nn.InstanceNorm2d(4)
    return training(conv, torch.randn(2, 4, 16, 16), lambda x: norm(conv(x)))  # slow


@programs.slow
def functional_with_same_padding(fixed):
    conv = without_bias_if(fixed, nn.Conv2d(4, 4, 3))

    def forward(x):
        x = F.conv2d(x, conv.weight, conv.bias, padding="same")  # slow
        return F.batch_norm(x, None, None, training=True)

    return training(conv, torch.randn(2, 4, 16, 16), forward)


@programs.near_miss
def bias_that_is_needed():
    convs, norm = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(5)), nn.BatchNorm2d(4)
    frozen, groups = nn.BatchNorm2d(4).eval(), nn.GroupNorm(2, 4)

    def forward(x):
        skipped = convs[0](x)
        x = norm(skipped) + skipped
        x = norm(convs[1](x).relu_())
        x = groups(convs[2](frozen(convs[3](x))))
        return convs[4](norm(convs[4](x)))

    return training(convs, torch.randn(2, 4, 6, 6), forward)


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG, compare=True)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


def test_a_trace_of_ones_own_shows_the_skip_in_its_backward():
    (finding,) = found_in_own_trace(built(on_two_lines_3d, False), SLUG)
    assert finding.fix.startswith("nn.Conv3d(")
    conv, norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    step = training(conv, torch.randn(2, 4, 6, 6), lambda x: norm(skipped := conv(x)) + skipped)
    assert found_in_own_trace(step, SLUG) == []


def convolving(*, bias=(16,), in_training=True, between=None):
    job, activations = TraceBuilder(), [8, 16, 100]
    for _ in job.steps(3):
        with job.span("aten::conv1d", shapes=[activations, [16, 16, 1], list(bias)]):
            job.op("aten::cudnn_convolution", kernel="convolve", device_us=300)
            if bias:
                job.op("aten::add_", kernel="add", device_us=100)
        if between:
            job.op(between, kernel="elementwise", shapes=[activations])
        if in_training:
            job.op("aten::add_", kernel="add", device_us=1, shapes=[[], [], []])
        concrete = [""] * 5 + [str(in_training)]
        job.op("aten::batch_norm", kernel="bn", device_us=300, shapes=[activations], concrete=concrete)
    return job


def test_on_a_gpu_the_saving_is_the_kernel_that_adds_the_bias():
    (finding,) = found(convolving(), SLUG)
    assert finding.saving_s == pytest.approx(100e-6, rel=0.1)


@pytest.mark.parametrize("change", [{"bias": ()}, {"in_training": False}, {"between": "aten::relu"}], ids=str)
def test_a_trace_of_a_near_miss_gets_silence(change):
    assert found(convolving(**change), SLUG) == []


def test_real_traces():
    (finding,) = of_pattern(real_summary("a100-particle-amp"), SLUG)
    assert finding.count == 4
    for name in ("a100-ddp-resnet50", "v100-resnet50-workers0"):
        assert of_pattern(real_summary(name), SLUG) == []
