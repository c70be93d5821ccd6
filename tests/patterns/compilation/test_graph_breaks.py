from contextlib import ExitStack

import pytest
import torch
from torch import nn

from tests.support.advice import (
    Programs,
    check_advice,
    check_silence,
)
from tests.support.gpu import found, of_pattern, real_summary
from tests.support.trace_builder import TraceBuilder

SLUG = "graph-breaks"
programs = Programs()


@programs.slow
def branch_in_every_block(fixed):
    class Block(nn.Module):
        def forward(self, x):
            x = x.sin() * 3
            if fixed:
                return torch.where(x.max() > 2, x / 2, x)
            if x.max() > 2:  # slow
                x = x / 2
            return x

    model, x = torch.compile(nn.Sequential(*(Block() for _ in range(4))), backend="eager"), torch.randn(16)
    return lambda: model(x)


@programs.slow
def printing_between_stages(fixed):
    def stages(x):
        x = x.sin()
        if not fixed:
            print("encoded")  # slow
        x = x.cos()
        if not fixed:
            print("mixed")
        x = x.exp()
        if not fixed:
            print("decoded")
        return x * 2

    compiled, x = torch.compile(stages, backend="eager"), torch.randn(16)
    return lambda: compiled(x)


@programs.slow
def break_in_the_loop_over_layers(fixed):
    class Layer(nn.Module):
        def forward(self, x):
            return x.sin() + 1

    def forward(x):
        for layer in layers:
            x = layer(x)
            if not fixed and x.isnan().any():  # slow
                raise ValueError("diverged")
        return x

    layers, x = [Layer() for _ in range(6)], torch.randn(16)
    compiled = torch.compile(forward, backend="eager")
    return lambda: compiled(x)


@programs.near_miss
def blocks_compiled_one_by_one():
    block = torch.compile(lambda x: x.sin() + 1, backend="eager")
    return lambda: [block(torch.ones(4)) for _ in range(8)]


@programs.near_miss
def blocks_called_by_a_function_that_dynamo_once_gave_up():
    def apply_all(function):
        for _ in range(8):
            if function(torch.ones(4)).isnan().any():
                raise ValueError("diverged")

    torch.compile(apply_all, backend="eager")(torch.cos)
    block = torch.compile(lambda x: x.sin() + 1, backend="eager")
    return lambda: apply_all(block)


@programs.near_miss
def one_break():
    compiled = torch.compile(lambda x: x.sin() if x.sum() > 0 else x.cos(), backend="eager")
    return lambda: compiled(torch.ones(4))


@pytest.mark.parametrize("program", programs.slow_ones)
def test_it_is_found_and_the_advice_holds(program):
    check_advice(program, SLUG)


@pytest.mark.parametrize("program", programs.near_misses)
def test_a_near_miss_gets_silence(program):
    check_silence(program, SLUG)


@pytest.mark.parametrize(("device_us", "findings"), [(5, 1), (5000, 0)])
def test_breaks_cost_nothing_while_the_device_is_busy(device_us, findings):
    job = TraceBuilder()
    for _ in job.steps(4):
        with ExitStack() as regions:
            for number in range(8):
                job.op("TorchDynamo Cache Lookup", 10, category="cpu_op")
                regions.enter_context(job.span(f"Torch-Compiled Region: {number}/0", category="cpu_op"))
                job.python(30)
                job.op(
                    "triton_poi_fused_0", kernel="triton_poi_fused_0", device_us=device_us, category="cpu_op"
                )
    assert len(found(job, SLUG)) == findings


def test_real_traces_of_compiled_training_get_silence():
    summary = real_summary("rtx3060-compile-train")
    assert of_pattern(summary, SLUG) + of_pattern(summary, "recompilation") == []
