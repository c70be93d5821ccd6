import pytest
import torch
import torch.nn.functional as F

from tests.support.loops import assert_batched, randn, rewritten
from tests.support.printed import assert_printed_code_agrees

N = 6


def filled(x, w):
    out = x.new_zeros(N, 4)
    for i in range(N):
        out[i] = (x[i] @ w).tanh()
    return out


def filled_by_element(x, w):
    out = torch.empty(N, 4)
    for i in range(N):
        for j in range(4):
            out[i, j] = x[i].dot(w[:, j])
    return out


def multiplied_by_hand(x, w):
    out = torch.zeros(N, 4)
    for i in range(N):
        for j in range(4):
            for k in range(5):
                out[i, j] += x[i, k] * w[k, j]
    return out


def two_fields(x, w):
    out = torch.zeros(N, 2)
    for i, row in enumerate(x):
        out[i, 0] = row.mean()
        out[i, 1] = (row * w[:, 0]).sum()
    return out


def symmetric(x, w):
    out = torch.zeros(N, N)
    for i in range(N):
        for j in range(i, N):
            out[i, j] = out[j, i] = (x[i] - x[j]).square().sum()
    return out


def summed_in_place(x, w):
    total = torch.zeros(4)
    for row in x:
        total += (row @ w).relu()
    return total


def two_terms(x, w):
    total = 1.5
    for i in range(N):
        total = total + x[i].abs().sum()
        total = total - (x[i] @ w).mean()
    return total


def inner_sums(x, w):
    out = []
    for i in range(N):
        total = 0
        for k in range(5):
            total += x[i, k] * w[k]
        out.append(total.sigmoid())
    return torch.stack(out, 1)


def in_place_body(x, w):
    out = []
    for i in range(N):
        y = x[i] @ w
        y += y.sum()
        y.relu_()
        out.append(y)
    return torch.stack(out)


def two_results(x, w):
    hidden = [(row @ w).tanh() for row in x]
    return torch.stack(hidden), sum(h.sum() for h in hidden)


def joined_and_listed(x, w):
    hidden = [(row @ w).tanh() for row in x.sin()]
    return torch.cat([h * 2 for h in hidden]), hidden[1].exp(), hidden[4].sin()


LOOPS = {
    "stacked": lambda x, w: torch.stack([(x[i] @ w).tanh() for i in range(N)]),
    "stacked last": lambda x, w: torch.stack([(row @ w).tanh() for row in x], -1),
    "concatenated": lambda x, w: torch.cat([x[i : i + 1].exp() @ w for i in range(N)]),
    "vstack": lambda x, w: torch.vstack([x[i].softmax(0) for i in range(N)]),
    "hstack": lambda x, w: torch.hstack([x[i].exp().sum() for i in range(N)]),
    "among others": lambda x, w: torch.cat([w[0], *(x[i] * 2 + 1 for i in range(N)), w[1]]),
    "summed": lambda x, w: sum(F.mse_loss(x[i], w[:, 0]) for i in range(N)),
    "listed": lambda x, w: [(row @ w).tanh() * 2 for row in x.sin()],
    "backwards": lambda x, w: torch.stack([x[-i].sin() * 2 for i in range(1, N)]),
    "every other": lambda x, w: torch.stack([x[i].sin() * 2 + 1 for i in range(1, N, 2)]),
    "columns": lambda x, w: torch.stack([x[:, k].cumsum(0) * w[k, 0] for k in range(5)], 1),
    "neighbours": lambda x, w: torch.stack([(x[i + 1] - x[i]).norm() for i in range(N - 1)]),
    "windows": lambda x, w: torch.stack([x[i : i + 3].mean(0) for i in range(N - 2)]),
    "strided slices": lambda x, w: torch.stack([x[i::3].exp().sum(0) for i in range(3)]),
    "discounted": lambda x, w: sum(0.9**t * x[t] for t in range(1, N)),
    "nested": lambda x, w: torch.stack([torch.stack([(a * b).sum() for b in w.T]) for a in x]),
    "pairs": lambda x, w: sum((x[i] - x[j]).abs().mean() for i in range(N) for j in range(i)),
    "invariant inside": lambda x, w: torch.stack([w.exp().t() @ x[i] for i in range(N)]),
    "joined inside": lambda x, w: torch.stack([torch.cat([x[i], w[0]]).sigmoid() for i in range(N)]),
    "two outputs": lambda x, w: torch.stack([x[i].max(0).values + x[i].argmin() for i in range(N)]),
    "scalar of a wider type": lambda x, w: torch.stack([x[i, 0].double() * w[0] for i in range(N)]),
    "counted": lambda x, w: sum(x[i].argmax() == x[i].abs().argmax() for i in range(N)),
    **{
        loop.__name__: loop
        for loop in (
            *(filled, filled_by_element, multiplied_by_hand, two_fields, symmetric, summed_in_place),
            *(two_terms, inner_sums, in_place_body, two_results, joined_and_listed),
        )
    },
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_is_batched(name):
    assert_batched(LOOPS[name], randn(N, 5), randn(5, 4), by="vectorize-loop")


# The first two get general advice, and in the third a batch of scalars counts for more in type promotion.
UNPRINTED = {"strided slices", "two outputs", "scalar of a wider type"}


@pytest.mark.parametrize("name", [name for name in LOOPS if name not in UNPRINTED])
def test_the_advised_code_does_what_the_loop_does(name):
    assert_printed_code_agrees(LOOPS[name], randn(N, 5), randn(5, 4))


BODIES = {
    "cross entropy": lambda x, y, k: F.cross_entropy(x[:, :, 0], k[:, 0]),
    "ignored targets": lambda x, y, k: F.cross_entropy(x, k, ignore_index=1, label_smoothing=0.1),
    "soft targets": lambda x, y, k: F.cross_entropy(x, y.softmax(1), reduction="sum"),
    "one sample": lambda x, y, k: F.nll_loss(x[0, 0], k[0, 0]),
    "unreduced": lambda x, y, k: F.cross_entropy(x, k, reduction="none") + F.huber_loss(x, y, "none")[:, 0],
    "weighted": lambda x, y, k: F.binary_cross_entropy_with_logits(x, y.sigmoid(), k[0].float()),
    "divergence": lambda x, y, k: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "whole reductions": lambda x, y, k: x.max() * y.min() + x.var() + y.std(unbiased=False) + x[0, 0].prod(),
    "tests": lambda x, y, k: (x > 2).any() + (y < 2).all().int() + x.argmax(),
    "products": lambda x, y, k: torch.einsum("abc,abd->cd", x, y) + torch.outer(x[0, 0], y[0, 1]),
    "pools": lambda x, y, k: F.adaptive_avg_pool2d(F.max_pool2d(x, 2), 1) + F.group_norm(y, 2),
    "reordered": lambda x, y, k: x.flip(0).roll(1, 2).gather(1, k[:, None]),
    "attention": lambda x, y, k: F.scaled_dot_product_attention(x, y, y, is_causal=True),
}


@pytest.mark.parametrize("name", BODIES)
def test_common_ops_need_no_vmap(name):
    def loop(xs, ys, ks):
        return torch.stack([BODIES[name](*row) for row in zip(xs, ys, ks, strict=True)])

    classes = torch.arange(24).view(3, 2, 4) ** 2 % 7 % 4
    result = assert_batched(loop, randn(3, 2, 4, 4), randn(3, 2, 4, 4).flip(1), classes, by="vectorize-loop")
    assert not any("vmap" in entry.detail for entry in result.applied)


def test_other_ops_run_under_vmap():
    def loop(x):
        return torch.stack([torch.linalg.det(matrix + torch.eye(3)) for matrix in x])

    assert (
        "vmap for linalg_det" in assert_batched(loop, randn(N, 3, 3), by="vectorize-loop").applied[0].detail
    )


def test_indices_read_from_tensors():
    def loop(table, rows, columns):
        counts = torch.zeros(4, 4, dtype=torch.long)
        for i in range(N):
            counts[rows[i], columns[i]] += 1
        return counts, sum(table[rows[i]].dot(table[columns[i]]) for i in range(N))

    rows, columns = torch.tensor([[0, 3, 0, -1, 2, 0], [1, 2, 1, 2, 0, 3]])
    result = assert_batched(loop, randn(4, 5), rows, columns, by="vectorize-loop")
    assert [entry.detail for entry in result.applied] == ["6 iterations run as one"] * 2


@pytest.mark.parametrize(
    ("piece", "detail"),
    [
        (lambda x, t: x[:, t], "6 pieces come from one unbind"),
        (lambda x, t: x[:, 2 * t : 2 * t + 2].sum(1), "6 pieces come from one split"),
    ],
)
def test_a_recurrence_takes_its_pieces_at_once(piece, detail):
    def recurrence(x, w):
        state = x.new_zeros(2, 4)
        for t in range(N):
            state = (state @ w + piece(x, t)).tanh()
        return state

    assert [entry.detail for entry in rewritten(recurrence, randn(2, 12, 4), randn(4, 4)).applied] == [detail]


def test_a_recurrence_over_unbind_is_left_alone():
    def recurrence(x, w):
        state = w[0]
        for step in x.unbind():
            state = (state @ w + step @ w).tanh()
        return state

    result = rewritten(recurrence, randn(N, 4), randn(4, 4))
    assert not result.applied + result.declined
