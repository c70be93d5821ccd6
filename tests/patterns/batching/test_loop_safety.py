"""What the passes that batch must leave as it was, and the reasons that they give."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.equivalence import assert_same
from tests.support.loops import BATCHING, assert_batched, assert_declined, at_any_cost, randn, rewritten
from torchtidy.fx.editor import Editor
from torchtidy.fx.rewrite import rewrite

N = 6


def rows(x, w):
    return torch.stack([(x[i] @ w).tanh() for i in range(N)])


def running_in_a_buffer(x, ids):
    out = torch.zeros(N + 1, 4)
    for i in range(N):
        out[i + 1] = out[i] + x[i]
    return out


def input_changes_meanwhile(x):
    scale, out = x[0].detach().clone(), []
    for i in range(N):
        out.append(x[i] + scale)
        scale.mul_(2)
    return torch.stack(out)


def read_while_filled(x, ids):
    out, totals = torch.zeros(N, 4), []
    for i in range(N):
        out[i] = x[i] * 2
        totals.append(out.sum())
    return out, totals


def last_write_wins(x, ids):
    out = torch.zeros(N, 4)
    for i in range(N):
        out[ids[i]] = x[i] * 2
    return out


def overlapping_writes(x, ids):
    out = torch.zeros(N + 1, 4)
    for i in range(N):
        out[i : i + 2] = x[i] * 2
    return out


def one_left_out(x, ids):
    roots = [x[i].sqrt() for i in range(N)]
    return [root * (i + 1) if i % 2 else root for i, root in enumerate(roots)]


def handed_out_and_summed(x, ids):
    hidden = [x[i].tanh() for i in range(N)]
    return hidden, sum(hidden)


DECLINES = {
    handed_out_and_summed: "would lose that gradient",
    running_in_a_buffer: "reads what an earlier one wrote",
    read_while_filled: "also used while it is being filled",
    last_write_wins: "the last write has to win",
    overlapping_writes: "slices that may overlap",
    one_left_out: "could spread NaN",
    (lambda x, ids: torch.stack([F.dropout(x[i], 0.5) for i in range(N)])): "allow_random=True",
    (lambda x, ids: sum(x[i].bfloat16() for i in range(N))): "half precision",
    (
        lambda x, ids: sum(F.embedding(ids[i], x, scale_grad_by_freq=True) for i in range(N))
    ): "looked up together",
}


@pytest.mark.parametrize("loop", DECLINES, ids=list(DECLINES.values()))
def test_declines_with_its_reason(loop):
    assert_declined(loop, randn(N, 4), torch.tensor([2, 0, 2, 3, 1, 0]), because=DECLINES[loop])


def test_an_operand_that_changes_between_iterations_is_not_shared():
    rewritten(input_changes_meanwhile, randn(N, 4))


def test_exact_keeps_to_the_same_bits():
    assert_declined(rows, randn(N, 5), randn(5, 4), because="exact=True", exact=True)
    x = randn(N, 5, grad=False)
    assert_batched(
        lambda x: torch.stack([x[i].relu() * 3 for i in range(N)]), x, by="vectorize-loop", exact=True
    )


def test_exact_unbinds_unless_gradients_would_be_added_in_another_order():
    def recurrence(x, start):
        for t in range(N):
            start = (start + x[:3, t]).tanh()
        return start

    assert rewritten(recurrence, randn(4, N), randn(3), exact=True).modified
    result = rewritten(lambda x: recurrence(x, (x * x).sum()), randn(4, N), exact=True)
    assert not result.modified


def test_allow_random_draws_for_each_iteration():
    def dropped(x):
        return torch.stack([F.dropout(x[i], 0.5) for i in range(N)])

    graph, x = torch.fx.symbolic_trace(dropped), torch.ones(N, 64)
    with at_any_cost():
        result = rewrite(graph, [x], only=BATCHING, allow_random=True)
    assert "run as one" in result.applied[0].detail
    output = result.graph_module(x)
    assert set(output.unique().tolist()) == {0, 2}
    assert len(output.unique(dim=0)) == N


def test_results_do_not_share_memory_with_the_input_or_one_another():
    def listed(x):
        x = x.sin()
        return x, [x[i] * 2 + 1 for i in range(N)], torch.stack([x[i : i + 1] for i in range(N)] * 2)

    assert_batched(listed, randn(N, 4), by="vectorize-loop")


def test_a_later_view_and_a_later_write_still_work():
    def joined(x):
        columns = torch.stack([x[:, k].tanh() for k in range(4)])
        return columns.view(-1).mul_(2), torch.stack([x[:, k] * 2 for k in range(4)]).view(2, -1)

    assert_batched(joined, randn(N, 4), by="vectorize-loop")


def test_an_inner_join_is_still_a_copy():
    def scaled(x, w):
        result = torch.stack([torch.stack([x[i, j] for j in range(4)]) * w for i in range(N)])
        x.zero_()
        return result

    assert_batched(scaled, randn(N, 4, grad=False), randn(4), by="vectorize-loop")


def test_on_another_device_constants_go_there():
    def weighted(x):
        return sum(x[i * 5 % N] * (i + 2) for i in range(N))

    x = torch.empty(N, 4, device="meta", requires_grad=True)
    result = rewrite(torch.fx.symbolic_trace(weighted), [x], only=BATCHING)
    assert "run as one" in result.applied[0].detail
    assert result.graph_module(x).is_meta


def test_an_input_is_written_as_before():
    def doubled(x, y):
        for i in range(N):
            y[i] = y[i] * 2 + x[i]

    assert_batched(doubled, randn(N, 4, grad=False), randn(N, 4, grad=False), by="vectorize-loop")


def test_the_result_of_a_write_is_still_the_written_piece():
    def filled(x, ids):
        out = torch.zeros(N, 4)
        for i in range(N):
            last = out[i, ids[i]].copy_(x[i].sum())
        return out, last

    assert_batched(filled, randn(N, 4), torch.tensor([2, 0, 2, 3, 1, 0]), by="vectorize-loop")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def filled(x, w):
        out = x.new_empty(N, 4)
        for i, row in enumerate(x):
            out[i] = row @ w * i
        return out

    with mode(), at_any_cost():
        assert_same(filled, randn(N, 5, grad=False), randn(5, 4), applied="vectorize-loop", only=BATCHING)


def test_under_autocast_products_stay_as_they_are():
    def mixed(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return rows(x, w), torch.stack([x[i].exp() * 2 for i in range(N)])

    with at_any_cost():
        result = assert_same(mixed, randn(N, 5), randn(5, 4), declined="autocast", only=BATCHING)
    assert any("run as one" in entry.detail for entry in result.applied)


def test_empty_rows():
    assert_batched(rows, randn(N, 0, 5), randn(5, 4), by="vectorize-loop")


def test_channels_last():
    def each_image(images, weight):
        return torch.cat([F.conv2d(images[i : i + 1], weight, padding=1).relu() for i in range(N)])

    images = randn(N, 3, 4, 4, grad=False).contiguous(memory_format=torch.channels_last)
    assert_batched(each_image, images, randn(3, 3, 3, 3), by="vectorize-loop")


def by_step(x, w):
    return torch.stack([F.layer_norm(x[:, t] @ w, (4,)).sum(-1) for t in range(N)], 1)


def by_chunk(x, w):
    return torch.cat([(part @ w).softmax(-1) for part in x.split(1, 1)], 1)


@pytest.mark.parametrize("loop", [by_step, by_chunk])
def test_a_dynamic_batch_size_compiles_once(loop):
    results = []

    def backend(graph, inputs):
        results.append(rewrite(graph, inputs, only=BATCHING))
        return results[-1].graph_module.forward

    torch.compiler.reset()
    compiled, w = torch.compile(loop, backend=backend, dynamic=True), randn(5, 4)
    with at_any_cost():
        for size in (7, 9, 2):
            x = randn(size, N, 5)
            torch.testing.assert_close(compiled(x, w), loop(x, w))
    assert [len(result.applied) for result in results] == [1]
    assert "run as one" in results[0].applied[0].detail


def test_large_iterations_are_left_alone():
    def attend(q):
        return torch.cat([(q[:, h] @ q[:, h].mT).softmax(-1) @ q[:, h] for h in range(4)], -1)

    result = rewrite(torch.fx.symbolic_trace(attend), [torch.empty(8, 4, 512, 16)], only=BATCHING)
    assert any(entry.not_faster and "hide its overhead" in entry.detail for entry in result.declined)


def test_a_loop_that_bounds_memory_is_left_alone():
    def nearest(x, y):
        return torch.stack([(x[i] - y).abs().amin() for i in range(64)])

    inputs = [torch.empty(64, 1024), torch.empty(1, 1024).expand(2048, 1024)]
    result = rewrite(torch.fx.symbolic_trace(nearest), inputs, only=BATCHING)
    assert any("512 MiB" in entry.detail for entry in result.declined)


def test_vmap_has_to_prove_itself():
    def traces(x):
        return torch.stack([x[i].tanh().diagonal().sum() for i in range(32)])

    graph = torch.fx.symbolic_trace(traces)
    with mock.patch.object(Editor, "require_faster") as timed:
        result = rewrite(graph, [randn(32, 3, 3)], only=BATCHING)
    assert "vmap for diagonal" in result.applied[0].detail
    timed.assert_called_once()


def test_an_op_for_which_vmap_would_loop_is_declined_in_silence():
    def histograms(x):
        return torch.stack([x[i].histc(3, -1, 1) for i in range(N)])

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_declined(histograms, randn(N, 4, grad=False), because="`histc` cannot be batched")


@pytest.mark.parametrize(
    "name", ["median", "nanmedian", "max", "min", "amax", "mode", "msort", "prod", "norm", "logsumexp"]
)
def test_ties_get_the_gradient_that_they_did(name):
    def loop(x):
        extra = {"norm": (float("inf"),), "logsumexp": (0,)}.get(name, ())
        results = [getattr(x[i], name)(*extra) for i in range(N)]
        return torch.stack([each[0] if isinstance(each, tuple) else each for each in results])

    result = rewritten(loop, (torch.arange(N * 9.0).view(N, 9) % 3).requires_grad_())
    assert any("ties" in entry.detail for entry in result.declined) == name.endswith("median")
