"""Random programs with loops in them, as source code, and a quick way to get their FX graphs."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

ROWS, WIDTH = 6, 4
ARGUMENTS = "x, y, w, v, ids, *weights"

# Each gives a row, in a loop with `i` in range(4) and `j` in range(3).
_ROWS = """
x[i] | y[i] | x[i + 1] | x[-1 - i] | x[0] | x[j] | y[i + j] | x[i, :] | w[:, i] | w[j] | x[ids[i]] | v
| y[ids[i + 1]] | x[i:i + 2].sum(0) | x[i][None][0] | x[(i * 5) % 6] | x[:4, i] | rows[i]
| halves[i % 3][j % 2] | state | out[i] | out[i - 1] | x.t()[i, 1:5] | weights[i][0] | (v * i)
| (v * 0.5 ** i) | x[i, j].expand(4) | x[::2][j]
"""
_UNARY = """
A.tanh() | (A * 2) | (1 - A) | A.softmax(0) | (A @ w) | (w @ A) | F.linear(A, w, v) | A.cumsum(-1)
| A.flip(0) | F.linear(A, weights[i]) | F.linear(A, weights[i], y[i]) | (A @ weights[3 - i])
| F.layer_norm(A, (4,), v) | A.detach() | A.view(2, 2).t().reshape(4) | A.sort()[0] | A.clone().relu_()
| (A - A.mean()) | (A * A.max()) | A.roll(1) | A.clone() | (A / (A.norm() + 1))
| A.repeat(2)[2:6] | (A + A.std()) | F.pad(A, (1, 0))[:4] | A[ids[:4]] | (A * A.argmax())
| F.dropout(A, 0.5) | torch.cat(A.chunk(2)[::-1]) | (A * F.cross_entropy(A, ids[i])) | A.contiguous()
| F.max_pool1d(A[None], 3, 1, 1)[0] | A.gather(0, ids[1:5]) | (A * (i + 1)) | (A + A[ids[j]])
| A.view_as(v)
| torch.stack([A[k] for k in range(4)]) | (A * sum(A[k] for k in range(3)))
"""
_BINARY = """
(A + B) | (A - B) | (A * B) | torch.maximum(A, B) | torch.where(A > 0, A, B) | (A * A.dot(B))
| torch.outer(A, B).sum(0) | torch.einsum('a,b->b', A, B) | (A + F.mse_loss(A, B))
| torch.stack([A, B]).mean(0) | F.layer_norm(A, (4,), B) | (A * F.smooth_l1_loss(A, B, reduction='sum'))
| (A * B[1]) | A.masked_fill(B > 0, 2.0) | torch.add(A, B, alpha=2) | torch.cat([A[:1], B[1:]])
| A.mul(1).add_(B)
"""
_RESULTS = """
kept.append(A) | kept.append(A) | kept.append(A) | total = total + A | total = total - A
| total = A + total | total += A.sum() | total = total + A.mean() | out[i] = A | out[i] += A | out[j] = A
| out[i, j] = A.sum() | out[i + 1] = A | out[ids[i]] += A | out[ids[i]] = A | out[i] = out[i] + A
| out[i].mul_(A.detach()) | out[0] -= A | out[:4, i] = A | out[i:i + 2] = A | out[i, ids[j]] += 1
| out[i] = i | state = A | state = (state + A).tanh() | y[i] = A | y[i + 1] += A.detach() | out.add_(A)
| v.mul_(0.5) | last = A | last = out[i].add_(A)
"""
_JOINS = """
torch.stack(kept) | torch.stack(kept, 1) | torch.cat(kept) | torch.vstack(kept) | sum(kept) | kept
| kept[1:3] | torch.stack(kept[::-1]) | torch.stack([v, *kept]).exp() | torch.stack(kept).view(-1)
| (torch.cat(kept), kept[0]) | torch.stack(kept, -1).mul_(2) | [each.sum() for each in kept[1:]]
| torch.cat([each[None] for each in kept] * 2)
"""
_AFTERWARDS = (
    "pass | pass | pass | pass | kept[1].mul_(3) | y.mul_(2) | out[1].add_(1) | out = out * 2 | y[2].zero_()"
)
_LOOPS = {
    "for i in range(4):": "j = i % 3",
    "for i in reversed(range(4)):": "j = 1",
    "for i, j in [(i, j) for i in range(4) for j in range(3)]:": "pass",
    "for i, j in [(i, j) for j in range(3) for i in range(j, 4)]:": "pass",
}


def _one_of(text):
    return st.sampled_from([choice.strip() for choice in text.split("|")])


def _filled(template, a, b=""):
    return template.replace("A", "{a}").replace("B", "{b}").format(a=a, b=b)


_expressions = st.recursive(
    _one_of(_ROWS),
    lambda inner: (
        st.builds(_filled, _one_of(_UNARY), inner) | st.builds(_filled, _one_of(_BINARY), inner, inner)
    ),
    max_leaves=3,
)


@st.composite
def programs(draw):
    """The source of `def program(...)`. Some of them fail in eager too."""
    head = draw(st.sampled_from(list(_LOOPS)))
    body = [_LOOPS[head], f"h = {draw(_expressions)}"]
    for _ in range(draw(st.integers(1, 2))):
        value = draw(st.just("h") | st.builds(_filled, _one_of(_BINARY), st.just("h"), _expressions))
        body.append(_filled(draw(_one_of(_RESULTS)), value))
    keeps = any(line.startswith("kept") for line in body)
    afterwards = draw(_one_of(_AFTERWARDS))
    lines = [
        f"total = {draw(_one_of('0 | v.sum() | v * 1'))}",
        "kept, state, last, out = [], v, v, y.new_zeros(6, 4)",
        "rows, halves = x.unbind(), y.split(2)" if "rows[" in str(body) or "halves[" in str(body) else "pass",
        head,
        *(f"    {line}" for line in body),
        afterwards if keeps or "kept" not in afterwards else "pass",
        f"return {draw(_one_of(_JOINS)) if keeps else 'None'}, total, state, last, out",
    ]
    return "\n    ".join([f"def program({ARGUMENTS}):", *(line for line in lines if line != "pass")])


def defined(source):
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    return scope["program"]


def inputs(with_gradients):
    """In double precision, so that another order of summation is never mistaken for a fault."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(ROWS, WIDTH), (ROWS, WIDTH), (WIDTH, WIDTH), (WIDTH,), *[(WIDTH, WIDTH)] * 4]
    tensors = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    for tensor, wanted in zip(tensors, [*with_gradients, *[with_gradients[-1]] * 4], strict=True):
        tensor.requires_grad_(wanted)
    return [*tensors[:4], torch.tensor([2, 0, 2, 3, 1, 0]), *tensors[4:]]
