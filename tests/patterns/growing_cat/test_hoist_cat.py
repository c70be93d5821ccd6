import pytest
import torch

import torchtidy
from tests.support import spellings
from tests.support.equivalence import assert_same


def hoisted(fn, x=None, **options):
    x = torch.randn(3, 4, requires_grad=True) if x is None else x
    return assert_same(fn, x, only=["hoist-cat"], **{"applied": "hoist-cat", **options})


def joins_in(result):
    names = [getattr(node.target, "__name__", "") for node in result.graph_module.graph.nodes]
    return sum("cat" in name or "stack" in name for name in names)


@pytest.mark.parametrize("fn", spellings.GROWTHS)
def test_spellings(fn):
    assert joins_in(hoisted(fn)) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_keep_the_bits(mode):
    x = torch.randn(3, 4, requires_grad=True)
    with mode():
        hoisted(lambda x: spellings.from_none(x @ x.T), x, exact=True)


def test_a_piece_with_three_uses_is_not_exact():
    def fn(x):
        out = x
        for _ in range(3):
            x = x.sin() * x.cos()
            out = torch.cat([out, x])
        return out

    hoisted(fn)
    hoisted(fn, exact=True, applied=(), declined="exact=True")


def test_a_key_cache_is_declined():
    hoisted(spellings.with_a_key_cache, applied=(), declined="read while it grows")


def test_a_reused_buffer_is_declined():
    def fn(x):
        out = x.clone()
        for _ in range(3):
            out = torch.cat([out, x.add_(1)])
        return out

    hoisted(fn, torch.randn(3, 4), applied=(), declined="changed in place")


def changed_as_it_grows(x):
    out = x
    for n in range(3):
        out = torch.cat([out, x * n])
        out[-1] += 1
    return out


def windowed(x):
    for _ in range(3):
        x = torch.cat([x, x[-2:].sum(0, keepdim=True)])
    return x


def stages_returned(x):
    stages = [x]
    for n in range(3):
        stages.append(torch.cat([stages[-1], x * n]))
    return stages


def newest_returned(x):
    out, newest = x, []
    for n in range(3):
        out = torch.cat([out, x * n])
        newest.append(out[-1])
    return out, newest


def promoted(x):
    out = (x * 1000).long()
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float32, torch.float64):
        out = torch.cat([out, x.to(dtype)])
    return out


def turning(x):
    for dim in (0, 1, 0, 1):
        x = torch.cat([x, torch.ones_like(x)], dim)
    return x


def doubling(x):
    for _ in range(3):
        x = torch.cat([x, x])
    return x


def reordered(x):
    out = torch.stack([x, -x])
    for n in range(3):
        out = torch.stack([*reversed(out.unbind()), x * n])
    return out


def with_a_row_twice(x):
    out = torch.stack([x, -x])
    for _ in range(3):
        out = torch.stack([*out, out[0]])
    return out


@pytest.mark.parametrize(
    "fn",
    [
        changed_as_it_grows,
        windowed,
        stages_returned,
        newest_returned,
        promoted,
        turning,
        doubling,
        reordered,
        with_a_row_twice,
    ],
)
def test_near_misses_keep_their_results(fn):
    hoisted(fn, applied=None)


def test_channels_last():
    def fn(x):
        out = x
        for n in range(3):
            out = torch.cat([out, x * n], 1)
        return out

    hoisted(fn, torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last))


def test_dynamic_shapes_compile_once():
    fast = torchtidy.optimize(spellings.appended, dynamic=True)
    for rows in (5, 7, 9):
        x = torch.randn(rows, 4)
        assert torch.equal(fast(x), spellings.appended(x))
    assert fast.rewrites.graphs == 1
    assert "hoist-cat" in {entry.name for entry in fast.rewrites.applied}
