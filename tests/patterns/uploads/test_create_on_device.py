import pytest
import torch
from torch import fx

import torchtidy
from tests.support.equivalence import assert_same
from torchtidy.fx.lift import lift
from torchtidy.fx.registry import passes

PASS = "create-on-device"
DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.cuda)]


def poked(x):
    row = torch.zeros(3, 4)
    row[:, 0] = 1
    row[1].fill_(2.5)
    return row.to(x.device)


def twice(x):
    blank = torch.zeros(3, 4)
    first, second = blank.to(x.device), blank.to(x.device)
    return first.add_(1), second


def refilled(x):
    blank = torch.zeros(3, 4)
    first = blank.to(x.device)
    return first, blank.fill_(3).to(x.device)


EXACT = {
    "zeros": lambda x: torch.zeros(x.shape).to(x.device),
    "ones as another": lambda x: torch.ones(3, 4).to(x),
    "type_as": lambda x: torch.eye(3, dtype=torch.int64).type_as(x),
    "keywords": lambda x: torch.full((3, 4), 7).to(device=x.device, non_blocking=True),
    "narrowed": lambda x: torch.zeros(3, 4).to(x.device, torch.bfloat16),
    "widened after rounding": lambda x: torch.full((3, 4), 0.1).to(x.device, torch.float64),
    "filled": lambda x: torch.empty(3, 4).fill_(2).mul_(3).to(x.device),
    "cast first": lambda x: torch.arange(4).float().unsqueeze(0).to(x.device),
    "expanded": lambda x: torch.arange(4).expand(3, 4).to(x.device),
    "sliced": lambda x: torch.arange(12)[2:8:2].to(x.device),
    "transposed": lambda x: torch.arange(12).view(3, 4).t().to(x.device),
    "mask": lambda x: (torch.ones(4, 4).triu(1) == 0).to(x.device),
    "grid": lambda x: (torch.arange(3)[:, None] < torch.arange(4)).to(x.device),
    "like": lambda x: torch.ones_like(x, device="cpu").to(x.device),
    "new": lambda x: x.new_full((2,), 3, device="cpu").to(x.device),
    "channels last": lambda x: torch.ones(1, 2, 3, 4).to(x.device, memory_format=torch.channels_last),
    "poked": poked,
    "twice": twice,
    "refilled": refilled,
}


def host_work(module, *inputs):
    ops = lift(module, inputs).graph.ops
    return [op.name for op in ops if any(value.device == "cpu" and value.shape for value in op.outputs)]


def on_the_host(module):
    """The meta device holds no values, so run what was written for it on the CPU."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda leaf: "cpu" if leaf == torch.device("meta") else leaf
        )
    module.recompile()
    return module


def graph_of(function, x):
    captured = []
    torch.compiler.reset()
    torch.compile(function, backend=lambda *graph: captured.append(graph) or graph[0].forward)(x)
    ((module, inputs),) = captured
    return module, list(inputs)


@pytest.mark.parametrize("name", EXACT)
def test_the_host_does_nothing_and_the_values_are_the_same(name):
    def function(x):
        made = EXACT[name](x)
        return (*made, x + 1) if isinstance(made, tuple) else (made, x + 1)

    x = torch.ones(3, 4, device="meta")
    module, inputs = graph_of(function, x)
    result = torchtidy.rewrite(module, inputs, only=[PASS], exact=True)
    assert host_work(module, x) and not host_work(result.graph_module, x), result.declined
    for before, after in zip(module(x), result.graph_module(x), strict=True):
        assert (after.device, after.dtype, after.stride()) == (before.device, before.dtype, before.stride())

    expected = {
        "twice": (torch.ones(3, 4), torch.zeros(3, 4)),
        "refilled": (torch.zeros(3, 4), torch.full((3, 4), 3.0)),
    }
    host = torch.ones(3, 4)  # `to` copies nothing from the host to the host, which those two depend on
    wanted = expected.get(name) or function(host)[:-1]
    torch.testing.assert_close(on_the_host(result.graph_module)(host)[:-1], wanted, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", EXACT)
def test_a_gpu_gives_the_same_bits(name):
    assert_same(EXACT[name], torch.ones(3, 4, device="cuda"), applied=PASS, only=[PASS], exact=True)


@pytest.mark.cuda
def test_cuda_as_a_method():
    x = torch.ones(3, device="cuda", requires_grad=True)
    assert_same(lambda x: x * torch.ones(3, pin_memory=True).cuda(non_blocking=True), x, applied=PASS)


@pytest.mark.parametrize("device", DEVICES)
def test_a_buffer_that_is_written_later_is_not_copied(device):
    def function(x):
        rows = torch.zeros(3, 4).to(x.device)
        rows[0] = x
        return rows

    x = torch.ones(4, device=device, requires_grad=True)
    result = assert_same(function, x, applied=PASS, only=[PASS])
    assert "clone" not in result.graph_module.code


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_may_be_dynamic(device):
    fast = torchtidy.optimize(lambda x: x + torch.arange(x.size(0)).to(x.device), dynamic=True)
    assert [fast(torch.ones(n, device=device)).shape for n in (5, 6, 9)] == [(5,), (6,), (9,)]
    assert fast.rewrites.graphs == 1 and [entry.name for entry in fast.rewrites.applied] == [PASS]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(3),
        lambda: torch.randint(5, (3,)),
        lambda: torch.empty(3).uniform_(-1, 1).mul_(2),
        lambda: torch.normal(0.0, 1.0, (3,)),
    ],
)
def test_random_tensors_are_opt_in(draw, device):
    def function(x):
        return x + draw().to(x.device)

    x = torch.ones(3, device=device)
    assert_same(function, x, applied=(), declined="allow_random=True")
    fast = torchtidy.optimize(function, allow_random=True)
    state = torch.get_rng_state()
    assert fast(x).device == x.device
    assert [entry.name for entry in fast.rewrites.applied] == [PASS]
    assert torch.equal(torch.get_rng_state(), state)


def also_returned(x):
    blank = torch.zeros(3)
    return x + blank.to(x.device), blank


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (also_returned, {}, "used on the host"),
        (lambda x: x + torch.linspace(0, 1, 3).to(x.device), {"exact": True}, "exact=True"),
        (lambda x: x + torch.linspace(0, 9, 3).long().to(x.device), {}, "whole number"),
    ],
)
def test_declines(function, options, reason, device):
    assert_same(function, torch.ones(3, device=device), applied=(), declined=reason, only=[PASS], **options)


def filled_with_data(x, data):
    staged = torch.zeros(3)
    staged[:2] = data[:2]
    return x + staged.to(x.device)


@pytest.mark.parametrize(
    "function",
    [
        filled_with_data,
        lambda x, data: x + data.to(x.device),
        lambda x, data: data + torch.zeros(3).to("cpu", torch.float64),
        lambda x, data: x + torch.zeros(3, device=x.device).to(x.device),
    ],
)
def test_real_copies_and_no_copies_are_not_matches(function):
    result = assert_same(function, torch.ones(3, device="meta"), torch.ones(3), applied=(), only=[PASS])
    assert not result.declined


def test_every_benchmark_case_is_rewritten():
    for case in passes()[PASS].cases():
        inputs = [torch.ones(shape, device="meta") for shape in case.shapes]
        assert_same(case.function, *inputs, applied=PASS, only=[PASS])
