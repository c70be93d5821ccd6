import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchtidy
from tests.support import spellings
from tests.support.equivalence import assert_same
from tests.support.spellings import future
from torchtidy.fx.base import NotFaster
from torchtidy.fx.editor import Editor

gelu = spellings.ACTIVATIONS["gelu_tanh"][0]
layer_norm = spellings.centred_first
rms_norm = spellings.RMS_NORMS[1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()  # or a number that differs between tests becomes an input


def tensors(*shapes, **options):
    return [torch.randn(shape, **{"requires_grad": True, **options}) for shape in shapes]


def heads(**options):
    return tensors(*[(2, 3, 6, 16)] * 3, **options)


def fused(fn, *inputs, **options):
    result = assert_same(fn, *inputs, only=["fuse-native"], **{"applied": "fuse-native", **options})
    return [entry.detail for entry in result.applied]


def declines(reason, fn, *inputs, **options):
    fused(fn, *inputs, applied=(), declined=reason, **options)


def ops_run(fn, *inputs):
    fn(*inputs)
    with torch.profiler.profile() as prof:
        fn(*inputs)
    return {event.name.removeprefix("aten::") for event in prof.events()}


def masked(q, k, v, hidden, fill=-math.inf):
    return (q @ k.mT / 4).masked_fill(hidden, fill).softmax(-1) @ v


def biased(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


@pytest.mark.parametrize(
    ("name", "fn"), [(name, fn) for name, fns in spellings.ACTIVATIONS.items() for fn in fns]
)
def test_activations(name, fn):
    assert fused(fn, *tensors((2, 4, 8))) == [name]


@pytest.mark.parametrize("fn", spellings.LAYER_NORMS)
def test_layer_norms(fn):
    assert fused(fn, *tensors((2, 4, 8), 8, 8)) == ["layer_norm"]


@pytest.mark.parametrize("fn", spellings.RMS_NORMS)
def test_rms_norms(fn):
    assert fused(fn, *tensors((2, 4, 8), 8)) == ["rms_norm"]


@pytest.mark.parametrize("fn", spellings.LOG_SOFTMAXES)
def test_log_softmaxes(fn):
    assert fused(fn, *tensors((2, 4, 8))) == ["log_softmax"]


@pytest.mark.parametrize("fn", spellings.OTHER_FUNCTIONS)
def test_other_functions_stay(fn):
    fused(fn, *tensors((2, 4, 8)), applied=())


@pytest.mark.parametrize("fn", spellings.ATTENTIONS)
def test_attentions(fn):
    result = assert_same(fn, *heads(), only=["fuse-native"], applied="fuse-native")
    assert "scaled_dot_product_attention" in result.graph_module.code
    assert "softmax" not in result.graph_module.code


@pytest.mark.parametrize("fn", spellings.NOT_ATTENTION)
def test_what_is_not_attention_stays(fn):
    fused(fn, *heads(), applied=())


def test_constants_from_numpy():
    def block(q, k, v):
        x = (q @ k.mT / np.sqrt(16)).softmax(-1) @ v
        return 0.5 * x * (1 + torch.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    fast, inputs = torchtidy.optimize(block), heads()
    torch.testing.assert_close(fast(*inputs), block(*inputs))
    assert len(fast.rewrites.applied) == 2, fast.rewrites


def test_weights_that_are_returned_stay():
    fused(lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), *heads(), applied=())


def test_multihead_attention_is_fused_only_where_its_weights_go_unused():
    layer, (x,) = nn.MultiheadAttention(16, 2, batch_first=True), tensors((2, 6, 16))
    parameters = list(layer.parameters())
    fused(lambda x: layer(x, x, x, attn_mask=future(x))[0], x, parameters=parameters)
    fused(lambda x: layer(x, x, x), x, parameters=parameters, applied=())


@pytest.mark.parametrize(
    ("reason", "fn"),
    [
        ("after the square root", lambda x: (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-3)),
        ("after the square root", lambda x: x / (x.square().mean(-1, True).sqrt() + 1e-3)),
        ("constants are rounded", lambda x: 0.5 * x * (1 + (0.7979 * (x + 0.0447 * x**3)).tanh())),
        ("epsilon", lambda x: (x.softmax(-1) + 1e-8).log()),
        ("epsilon", lambda x: x.softmax(-1).clamp(min=1e-8).log()),
        ("bfloat16", lambda x: gelu(x.bfloat16())),
    ],
)
def test_what_would_not_be_close_is_declined(reason, fn):
    declines(reason, fn, *tensors((4, 8)))


def test_exact_declines():
    declines("exact=True", gelu, *tensors((4, 8)), exact=True)


def test_autocast_keeps_what_it_rounds_and_fuses_the_rest():
    def block(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return masked(gelu(q), k, v, future(q))

    assert fused(block, *heads(), declined="bfloat16") == ["gelu_tanh"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def block(q, k, v, hidden):
        return layer_norm(gelu(masked(q, k, v, hidden)), q[0, 0, 0], k[0, 0, 0]).softmax(-1).log()

    inputs = [*heads(), torch.eye(6).bool()]
    with mode():
        assert len(fused(block, *inputs)) == 4


def test_float64_keeps_its_digits():
    fused(lambda q, k, v: gelu(masked(q, k, v, future(q))), *heads(dtype=torch.float64))
    declines("rounded", spellings.ACTIVATIONS["gelu_tanh"][-1], *tensors((4, 8), dtype=torch.float64))


@pytest.mark.parametrize("fn", [gelu, lambda x: x.softmax(1).log(), lambda x: layer_norm(x, 1, 0)])
def test_channels_last_and_empty_tensors(fn):
    fused(fn, torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_(), applied=None)
    fused(fn, *tensors((0, 3, 4)), applied=None)


def test_empty_attention_is_declined():
    declines("empty", spellings.ATTENTIONS[0], *tensors(*[(0, 2, 4, 8)] * 3))


@pytest.mark.parametrize(
    "fn", [lambda x: x * x.sigmoid(), lambda x: x.softmax(-1).log(), spellings.in_place_gelu]
)
def test_the_source_and_the_result_may_be_changed_later(fn):
    def block(x):
        x = x + 1
        return fn(x).mul_(2)

    fused(block, *tensors((4, 8)))


def test_a_residual_added_in_place_after_a_norm():
    def block(x, w, b):
        x = x * 2
        x += layer_norm(x, w, b).cos()
        return x

    fused(block, *tensors((4, 8), 8, 8))


def test_a_source_changed_halfway_is_no_formula():
    def block(x):
        gate = x.sigmoid()
        x.add_(1)
        return x * gate

    fused(block, *tensors((4, 8), requires_grad=False), applied=())


def test_a_cache_written_before_attention_and_after_it():
    def decode(q, keys, values):
        keys[:, :, 2], values[:, :, 2] = q[:, :, 0], q[:, :, 1]
        mixed = (q[:, :, :1] @ keys[:, :, :3].mT).softmax(-1) @ values[:, :, :3]
        keys.zero_()
        return mixed

    fused(decode, *heads(requires_grad=False))


def test_keys_changed_between_the_products_stay():
    def block(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        k.mul_(2)
        return weights @ v

    fused(block, *heads(requires_grad=False), applied=())


def test_the_caller_may_change_the_result_and_what_eager_did_not_save():
    q, k, v = heads()
    k = k.detach()
    gradients = []
    for fn in (masked, torchtidy.optimize(masked)):
        queries = q.clone()
        out = fn(queries, k, v, future(q)).add_(1)
        queries.detach().zero_()
        gradients.append(torch.autograd.grad(out.square().sum(), [q, v]))
    assert fn.rewrites.applied
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min, -math.inf])
@pytest.mark.parametrize("added", [False, True])
def test_a_row_hidden_entirely_gives_what_it_did(fill, added):
    def attend(q, k, v, hidden):
        return biased(q, k, v, torch.where(hidden, fill, 0.0)) if added else masked(q, k, v, hidden, fill)

    inputs, hidden = heads(), torch.zeros(2, 1, 6, 6, dtype=torch.bool)
    fast = torchtidy.optimize(attend)
    fast(*inputs, hidden)
    hidden[1, 0, 2] = True
    outputs = [fn(*inputs, hidden) for fn in (fast, attend)]
    gradients = [torch.autograd.grad(out.sum(), inputs) for out in outputs]
    assert fast.rewrites.applied
    torch.testing.assert_close(*outputs, equal_nan=True)
    torch.testing.assert_close(*gradients, equal_nan=True)


def test_a_hidden_key_may_hold_anything():
    q, k, v = heads(requires_grad=False)
    k[:, :, -1] = math.nan
    fused(masked, q, k, v, torch.arange(6) == 5)


@pytest.mark.parametrize("fn", [masked, biased])
def test_a_mask_may_be_causal_in_one_call_and_not_in_the_next(fn):
    inputs, fast = heads(), torchtidy.optimize(fn)
    for hidden in (future(inputs[0]), future(inputs[0]).T, torch.ones(6, 6).triu(2).bool()):
        mask = hidden if fn is masked else torch.where(hidden, -math.inf, 0.0)
        torch.testing.assert_close(fast(*inputs, mask), fn(*inputs, mask))
        assert "_scaled_dot_product_flash_attention_for_cpu" in ops_run(fast, *inputs, mask)


def test_a_causal_bias_with_slopes_keeps_them():
    bias = torch.randn(6, 6).masked_fill(torch.ones(6, 6).triu(1).bool(), -math.inf)
    fused(biased, *heads(), bias)


@pytest.mark.parametrize("fn", [spellings.ATTENTIONS[0], spellings.in_place, spellings.two_masks])
def test_attention_keeps_its_second_derivative(fn):
    inputs, fast = heads(dtype=torch.float64), torchtidy.optimize(fn)
    penalties = []
    for each in (fn, fast):
        gradients = torch.autograd.grad(each(*inputs).square().sum(), inputs, create_graph=True)
        penalties.append(torch.autograd.grad(sum(g.square().sum() for g in gradients), inputs))
    assert fast.rewrites.applied
    torch.testing.assert_close(*penalties)


def with_dropout(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.2) @ v


def test_what_has_no_fused_kernel_on_a_cpu_is_declined():
    declines("drops weights out", with_dropout, *heads(), allow_random=True)
    declines("gives the mask a gradient", biased, *heads(), *tensors((6, 6)))
    declines("different widths", spellings.ATTENTIONS[0], *tensors((2, 6, 8), (2, 6, 8), (2, 6, 4)))


def on_meta(fn, *inputs, **options):
    return torchtidy.rewrite(torch.fx.symbolic_trace(fn), inputs, only=["fuse-native"], **options)


def test_on_a_device_dropout_needs_leave_and_masks_are_never_read():
    inputs = heads(device="meta")
    assert "allow_random" in on_meta(with_dropout, *inputs).declined[0].detail
    assert on_meta(with_dropout, *inputs, allow_random=True).modified
    inputs.append(torch.ones(6, 6, dtype=torch.bool, device="meta"))
    result = on_meta(lambda q, k, v, hidden: masked(q, k, v, hidden), *inputs)
    assert result.modified
    assert result.graph_module(*inputs).shape == (2, 3, 6, 16)  # reading a meta tensor would raise


def test_what_can_lose_on_a_cpu_must_measure_faster(monkeypatch):
    def loses(_):
        raise NotFaster("it measures 0.90x")

    def over_channels(x):
        return (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-6).sqrt()

    monkeypatch.setattr(Editor, "require_faster", loses)
    declines("these very ops", spellings.RMS_NORMS[0], *tensors((256, 64), 64))
    declines("0.90x", rms_norm, *tensors((256, 64), 64))
    declines("0.90x", over_channels, *tensors((2, 8, 4, 4)))
    declines("0.90x", spellings.ATTENTIONS[0], *tensors(*[(2, 2, 64, 32)] * 3))
    monkeypatch.setattr(Editor, "require_faster", lambda _: None)
    assert fused(over_channels, *tensors((2, 8, 4, 4))) == ["layer_norm"]


def test_dynamic_shapes_compile_once():
    def block(q, k, v, w):
        scores = (q @ k.mT / math.sqrt(q.size(-1))).masked_fill(future(q), -1e9)
        mixed = scores.softmax(-1) @ v
        return layer_norm(mixed * mixed.sigmoid(), w, w).softmax(-1).log()

    fast = torchtidy.optimize(block, dynamic=True)
    for length in (7, 9, 12):
        inputs = tensors(*[(2, 3, length, 16)] * 3, 16)
        torch.testing.assert_close(fast(*inputs), block(*inputs))
    assert (fast.rewrites.graphs, len(fast.rewrites.applied)) == (1, 4), fast.rewrites


@pytest.mark.cuda
@pytest.mark.parametrize("fn", [spellings.ATTENTIONS[0], spellings.ATTENTIONS[1], spellings.ATTENTIONS[3]])
def test_attention_on_cuda(fn):
    fused(fn, *heads(device="cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize("fill", [-math.inf, -1e9])
@pytest.mark.parametrize("hidden", ["queries", "transposed"])
def test_cuda_kernels_take_a_mask_whose_keys_are_not_dense(hidden, fill):
    inputs = tensors(*[(2, 4, 100, 64)] * 3, device="cuda")
    mask = torch.zeros(2, 1, 100, 1 if hidden == "queries" else 100, dtype=torch.bool, device="cuda")
    fast = torchtidy.optimize(lambda q, k, v, mask: masked(q, k, v, mask, fill))
    result = fast(*inputs, mask if hidden == "queries" else mask.mT)
    result.sum().backward()
    assert [entry.name for entry in fast.rewrites.applied] == ["fuse-native"]
    assert result.shape == inputs[0].grad.shape


@pytest.mark.parametrize("size", [1, 200])
@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: masked(q, k, v, future(q), -1e4),
        lambda q, k, v: masked(q, k, v, k[:, :1, None, :, 0] > 0, -1e4),
        lambda q, k, v: biased(q, k, v, future(q) * -1e4),
        lambda q, k, v: biased(q, k, v, torch.full((6, 6), -1e4).triu(1)),
    ],
)
def test_large_scores_outweigh_a_mild_fill_as_they_did(fn, size):
    q, k, v = heads(requires_grad=False)
    fast = torchtidy.optimize(fn)
    torch.testing.assert_close(fast(q * size, k * size, v), fn(q * size, k * size, v), atol=1e-3, rtol=1e-3)
    assert "fuse-native" in [entry.name for entry in fast.rewrites.applied]


@pytest.mark.parametrize(
    "guard", [lambda x: x.nan_to_num(neginf=0), lambda x: x.clamp(min=-500), lambda x: x]
)
def test_a_probability_that_underflows_gives_what_it_did(guard):
    def fn(x):
        return guard(x.softmax(-1).log())

    x = torch.tensor([[0.0, -102.0, -300.0], [1.0, 2.0, 3.0]])  # a denormal probability, and a zero
    assert fused(fn, x) == ["log_softmax"]


def test_what_needs_a_check_of_values_is_declined_on_other_devices():
    hidden = torch.ones(6, 6, dtype=torch.bool, device="meta")
    mild = on_meta(lambda q, k, v, hidden: masked(q, k, v, hidden, -1e4), *heads(device="meta"), hidden)
    guarded = on_meta(lambda x: x.softmax(-1).log().nan_to_num(), *tensors((4, 8), device="meta"))
    assert not mild.modified and "outweigh" in mild.declined[0].detail
    assert not guarded.modified and "nan_to_num" in guarded.declined[0].detail
