"""Programs of one kind in many spellings, which passes and patterns must both recognise."""

import math
from types import FunctionType

import torch
import torch.nn.functional as F

from tests.support.live import matches

ROOT = math.sqrt(2 / math.pi)


def in_place_gelu(x):
    inner = x * x
    inner.mul_(0.044715).add_(1)
    return (inner * x * ROOT).tanh().add(1).mul(x).mul_(0.5)


# By the native op that each one is.
ACTIVATIONS = {
    "gelu_tanh": [
        lambda x: 0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.044715 * torch.pow(x, 3.0)))),
        lambda x: x * (torch.tanh((x * x * x * 0.044715 + x) * ROOT) + 1) / 2,
        lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
        lambda x: x * torch.sigmoid(2 * ROOT * torch.add(x, x.square() * x, alpha=0.044715)),
        lambda x: x / 2 + x / 2 * torch.tanh(ROOT * x + ROOT * 0.044715 * x**3),
        in_place_gelu,
        lambda x: 0.5 * x * (1 + (torch.tensor(2 / math.pi).sqrt() * (x + 0.044715 * x.pow(3))).tanh()),
    ],
    "gelu": [
        lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x: (torch.special.erf(0.70710678 * x) + 1).mul(x) * 0.5,
        lambda x: 0.5 * x * torch.erfc(-x / 1.41421356),
        lambda x: x * torch.special.ndtr(x),
        lambda x: x * 0.5 * (1 + torch.erf(x / torch.sqrt(torch.tensor(2.0)))),
    ],
    "silu": [
        lambda x: x * torch.sigmoid(x),
        lambda x: x.sigmoid().mul(x),
        lambda x: x / (1 + torch.exp(-x)),
        lambda x: x * (1 / (x.neg().exp() + 1)),
        lambda x: x.cos() * x * x.sigmoid(),
    ],
}

OTHER_FUNCTIONS = [
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: x * torch.tanh(F.softplus(x)),
    lambda x: x * torch.sigmoid(x).detach(),
    lambda x: x.cos() * torch.sigmoid(x),
    lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**2))),
    lambda x: 0.5 * (1 + torch.erf(x / math.sqrt(2))) + x,
    lambda x: x * (gate := x.sigmoid()) + gate,
    lambda x: x / (x.pow(2).sum(-1, keepdim=True) + 1e-6).sqrt(),
    lambda x: (x - x.mean(-1, keepdim=True)) * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt(),
    lambda x: (x - x.mean(1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    lambda x: (x - x.mean(0, keepdim=True)) / (x.var(0, keepdim=True) + 1e-5).sqrt(),
    lambda x: x * (x.abs().mean(-1, keepdim=True) + 1e-6).rsqrt(),
    lambda x: (x.softmax(-1) + 0.5).log(),
    lambda x: (p := x.softmax(-1)).log() * p,
    lambda x: x - (2 * x).logsumexp(-1, keepdim=True),
    lambda x: (x.exp() / x.cos().exp().sum(-1, keepdim=True)).log(),
    lambda x: x * x.sigmoid().round(),
]


def centred_first(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return w * (centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)) + b


def both_moments(x, w, b):
    variance, mean = torch.var_mean(x, dim=-1, correction=0, keepdim=True)
    return b + w * (x - mean) / torch.sqrt(variance + 1e-6)


def raw_moments(x, w, b):
    mean = x.sum(2, keepdim=True) / x.size(2)
    variance = (x**2).sum(2, keepdim=True) / x.size(2) - mean**2
    return (x - mean) * (1e-5 + variance) ** -0.5 * w + b


LAYER_NORMS = [
    centred_first,
    both_moments,
    raw_moments,
    lambda x, w, b: (x - x.mean(-1)[..., None]) / (x.var(-1, False) + 1e-5).sqrt().unsqueeze(-1) * w + b,
    lambda x, w, b: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * w + b,
    lambda x, w, b: (x - x.mean(-1, True)) / x.std(-1, False, True) * (1 + w) + b,
    lambda x, w, b: (x - x.mean((1, 2), True)) / (x.var((1, 2), False, True) + 1e-5).sqrt() * w - b,
]

RMS_NORMS = [
    lambda x, w: w * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x),
    lambda x, w: x / torch.sqrt(torch.mean(x * x, dim=-1, keepdim=True) + 1e-8) * w,
    lambda x, w: x * w / (x.norm(dim=-1, keepdim=True) * x.size(-1) ** -0.5),
]

LOG_SOFTMAXES = [
    lambda x: torch.log(F.softmax(x, dim=1)),
    lambda x: x.softmax(-1, dtype=torch.float64).log(),
    lambda x: torch.softmax(x, 2).view(-1, x.size(2)).log(),
    lambda x: torch.log(torch.exp(x) / torch.exp(x).sum(-1, keepdim=True)),
    lambda x: ((e := (x - x.max(1, keepdim=True)[0]).exp()) / e.sum(1, keepdim=True)).log(),
    lambda x: x - x.logsumexp(-1, keepdim=True),
    lambda x: (z := x - x.amax(-1, keepdim=True)) - z.exp().sum(-1, keepdim=True).log(),
]


def future(q):
    return torch.ones(q.size(-2), q.size(-2), dtype=torch.bool, device=q.device).triu(1)


def by_einsum(q, k, v):
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q * 0.25, k)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def by_bmm(q, k, v):
    batch, heads, length, _ = q.shape
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2) / 4)
    scores = scores.view(batch, heads, length, length) + k[:, :1, None, :, 0].detach()
    weights = F.dropout(scores.view(-1, length, length).softmax(-1), 0.1, training=False)
    return torch.bmm(weights, v.flatten(0, 1))


def in_place(q, k, v):
    scores = q @ k.mT
    scores /= 4
    scores.masked_fill_(future(q), -math.inf)
    return scores.softmax(-1) @ v


def stabilised(q, k, v):
    scores = torch.einsum("... i d, ... j d -> ... i j", q, k) * 0.25
    scores = scores - scores.amax(dim=-1, keepdim=True).detach()
    return scores.softmax(dim=-1, dtype=torch.float32).to(v.dtype) @ v


def by_baddbmm(q, k, v):
    bias = torch.full((q.size(2), q.size(2)), -math.inf).triu(1)
    return torch.baddbmm(bias, q[0], k[0].mT, alpha=0.25).softmax(-1).bmm(v[0])


def as_llama(q, k, v):
    scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(16)
    scores = scores + torch.full((q.size(2), q.size(2)), -math.inf).triu(1).type_as(scores)
    return torch.matmul(F.softmax(scores.float(), dim=-1).type_as(scores), v)


def mask_like_scores(q, k, v):
    scores = q @ k.mT / 4
    return scores.masked_fill(torch.ones_like(scores).tril() == 0, -math.inf).softmax(-1) @ v


def filled_like_scores(q, k, v):
    scores = q @ k.mT / 4
    return torch.where(k[:, :, None, :, 0] < 1, scores, torch.full_like(scores, -9e15)).softmax(-1) @ v


def with_own_softmax(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) / 4
    weights = torch.exp(scores - scores.max(-1, keepdim=True).values)
    return torch.einsum("bhij,bhjd->bhid", weights / weights.sum(-1, keepdim=True), v)


def two_masks(q, k, v):
    scores = (q @ k.mT / 4).masked_fill(future(q), -math.inf)
    return scores.masked_fill(k[:, :1, None, :, 0] > 1, -1e9).softmax(-1) @ v


def grouped(q, k, v):
    return (q[:, None] @ k[:, :, None].mT / 4).masked_fill(future(q), -math.inf).softmax(-1) @ v[:, :, None]


ATTENTIONS = [
    lambda q, k, v: F.softmax(q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)), dim=-1) @ v,
    lambda q, k, v: (0.25 * torch.matmul(q, k.mT)).masked_fill(future(q), -1e9).softmax(3).matmul(v),
    lambda q, k, v: torch.where(~future(q), q @ k.mT, torch.finfo(q.dtype).min).div(4).softmax(-1) @ v,
    lambda q, k, v: (q @ k.mT / 4).masked_fill(k[:, :1, None, :, 0] > 1.5, -math.inf).softmax(-1) @ v,
    lambda q, k, v: (q[0, 0] @ k[0, 0].T / 4).softmax(1) @ v[0, 0],
    lambda q, k, v: (q @ k[:, :1].mT / torch.sqrt(torch.tensor(16.0))).softmax(-1) @ v[:, :1],
    lambda q, k, v: v.mT @ (k @ q.mT / 4).softmax(-2),
    lambda q, k, v: (q[None] @ k.mT / 4 + q[:, :1, :, :1].detach()).softmax(-1) @ v,
    by_einsum,
    by_bmm,
    in_place,
    stabilised,
    by_baddbmm,
    as_llama,
    mask_like_scores,
    filled_like_scores,
    with_own_softmax,
    two_masks,
    grouped,
    lambda q, k, v: (q[:, :, -1:] @ k.mT / 4).softmax(-1) @ v,
    lambda q, k, v: (q @ k.mT / 4).masked_fill(q[..., :1] > 0, -1e9).softmax(-1) @ v,
    lambda q, k, v: torch.where(future(q), torch.tensor(-1e9), q @ k.mT / 4).softmax(-1) @ v,
    lambda q, k, v: (q @ k.mT / 4 + (1 - (k[:, :1, None, :, 0] < 1).float()) * -1e4).softmax(-1) @ v,
    lambda q, k, v: (q[:, :, :3] @ k.mT / 4).masked_fill(torch.ones(3, 6).tril(3) == 0, -1e9).softmax(-1) @ v,
]

NOT_ATTENTION = [
    lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v,
    lambda q, k, v: ((q @ k.mT).softmax(-1) * ~future(q)) @ v,
    lambda q, k, v: (q @ k.mT).masked_fill(future(q), 0).softmax(-1) @ v,
    lambda q, k, v: (weights := (q @ k.mT).softmax(-1)) @ v + weights.amax(),
    lambda q, k, v: (q @ k.mT).softmax(1) @ v,
]


def scattered(index, classes):
    return torch.zeros(len(index), classes).scatter_(1, index[:, None], 1.0)


def assigned(index, classes):
    hot = torch.zeros(len(index), classes)
    hot[torch.arange(len(index)), index] = 1
    return hot


# Of a (6, 8), b (5, 8) and six indices below 5.
MATERIALIZATIONS = [
    lambda a, b, i: a.unsqueeze(1).repeat(1, 5, 1) - b.unsqueeze(0).repeat(6, 1, 1),
    lambda a, b, i: torch.tile(b[0], (6, 1)) * a,
    lambda a, b, i: a.repeat(1, 5).view(6, 5, 8) * b,
    lambda a, b, i: a.repeat_interleave(5, dim=0).reshape(6, 5, 8) + b,
    lambda a, b, i: b.repeat(6, 1, 1).transpose(0, 1) + a,
    lambda a, b, i: a[:, None].expand(6, 5, 8).contiguous() / b.exp(),
    lambda a, b, i: a.masked_fill((b[:1] > 0).repeat(6, 1), 0),
    lambda a, b, i: torch.cat([b[:1, :2].repeat(6, 1), a], dim=1),
    lambda a, b, i: a.clone().add_(b[0].repeat(6, 1)),
    lambda a, b, i: torch.diag(a[:, 0]) @ a,
    lambda a, b, i: torch.mm(a, b[0].diag()),
    lambda a, b, i: torch.bmm(torch.diag_embed(b), b[:, :, None] * b[:, None]),
    lambda a, b, i: (d := b[0].diagflat()) @ (a.T @ a) @ d,
    lambda a, b, i: (torch.eye(8) * b[0]) @ b[1],
    lambda a, b, i: a @ torch.eye(8),
    lambda a, b, i: F.one_hot(i, 5).float() @ b,
    lambda a, b, i: F.linear(F.one_hot(i, 5).to(b.dtype), b.T, a[0]),
    lambda a, b, i: torch.eye(5)[i - 2].mm(b),
    lambda a, b, i: scattered(i, 5) @ b,
    lambda a, b, i: F.one_hot(i, 5).float().T @ a,
    lambda a, b, i: (i[:, None] + 1 == torch.arange(5)).float() @ b,
    lambda a, b, i: -(F.one_hot(i, 8) * a.log_softmax(1)).sum(1).mean(),
    lambda a, b, i: torch.sum(-scattered(i, 8) * a),
    lambda a, b, i: assigned(i, 5) @ b,
    lambda a, b, i: torch.einsum("nc,cd->nd", F.one_hot(i, 5).type_as(b), b),
    lambda a, b, i: (torch.arange(5)[None] == i.view(-1, 1)).float() @ b,
    lambda a, b, i: F.one_hot(i.view(2, 3), 5).float().matmul(b),
    lambda a, b, i: F.linear(a, torch.diag(b[0])),
    lambda a, b, i: torch.einsum("ij,bjk->bik", a[0, :3].diag(), a.view(2, 3, 8)),
    lambda a, b, i: torch.einsum("bij,kj->bik", a.view(2, 3, 8), b[0].diag()),
    lambda a, b, i: torch.bmm(b[0, :3].diag().unsqueeze(0).repeat(2, 1, 1), a.view(2, 3, 8)),
    lambda a, b, i: a @ (torch.eye(8) * b[:, :, None]),
    lambda a, b, i: a @ b[0].diag().T,
    lambda a, b, i: torch.diag_embed(b) @ a.T,
]

NEEDED_TENSORS = [
    lambda a, b, i: a.repeat(2, 1) + 1,
    lambda a, b, i: a.repeat_interleave(2, dim=1) * 2,
    lambda a, b, i: b[0].repeat(6, 1).add_(a),
    lambda a, b, i: F.linear(b[0].repeat(6, 1), a),
    lambda a, b, i: torch.diag(a[0, :7], 1) @ a.T,
    lambda a, b, i: torch.diag(a @ a.T) @ a,
    lambda a, b, i: (d := a[0].diag()) @ a.T + d.sum(),
    lambda a, b, i: (F.one_hot(i, 8) * 0.9 + 0.1) @ a.T,
    lambda a, b, i: (F.one_hot(i, 8) * a).sum(0),
    lambda a, b, i: a @ torch.eye(8, 4),
    lambda a, b, i: (torch.eye(8) * (a.T @ a)) @ b.T,
    lambda a, b, i: b[0].diag().repeat(2, 1) @ a.T,
    lambda a, b, i: torch.einsum("ij,kj->i", b[0].diag(), a),
    lambda a, b, i: torch.einsum("ij,ij->ij", b[0].diag(), a.T @ a),
    lambda a, b, i: (i[:, None] == torch.arange(1, 6)).float() @ b,
]


def appended(x):
    out = torch.empty(0, x.size(1))
    for n in range(4):
        out = torch.cat([out, x * n])
    return out


def from_none(x):
    out = None
    for n in range(4):
        piece = (x + n).tanh().unsqueeze(1)
        out = piece if out is None else torch.concatenate((out, piece), axis=1)
    return out.mean(1)


def from_an_empty_list(x):
    out = torch.tensor([])
    for n in range(4):
        out = torch.concat((out, x.cos() + n), dim=-1)
    return out


def prepended(x):
    out = x
    for n in range(4):
        out = torch.hstack([x.sin() * n, out])
    return out


def row_by_row(x):
    out = x[0]
    for n in range(4):
        out = torch.vstack((out, x[1] * n))
    return out


def restacked(x):
    out = torch.stack([x])
    for n in range(4):
        out = torch.stack([*out, x.exp() * n])
    return out


def stacked_in_the_loop(x):
    pieces = []
    for n in range(4):
        pieces.append(x * n)
        out = torch.stack(pieces, dim=1)
    return out


def rolled_out(x):
    path = x[:, None]
    for _ in range(4):
        path = torch.cat([path, path[:, -1].cos().unsqueeze(1)], dim=1)
    return path


def rolled_out_by_slices(x):
    path = x
    for _ in range(4):
        path = torch.cat([path, path[-1:].cos()])
    return path


# Of a matrix.
GROWTHS = [
    appended,
    from_none,
    from_an_empty_list,
    prepended,
    row_by_row,
    restacked,
    stacked_in_the_loop,
    rolled_out,
    rolled_out_by_slices,
]


def with_a_key_cache(x):
    keys, token = x, x[:1]
    for _ in range(4):
        keys = torch.cat([keys, token.cos()])
        token = (token @ keys.T).tanh() @ keys
    return token


def sinusoids(x):
    table = torch.zeros(32, x.size(1))
    angles = torch.arange(32.0).unsqueeze(1) * torch.exp(torch.arange(0, x.size(1), 2) * -0.5)
    table[:, 0::2], table[:, 1::2] = torch.sin(angles), torch.cos(angles)
    return x + table[: len(x)]


def coordinates(x):
    rows, columns = torch.meshgrid(
        torch.linspace(-1, 1, len(x)), torch.linspace(0, 1, x.size(1)), indexing="ij"
    )
    return x * torch.stack([rows, columns]).norm(dim=0)


def banded(x):
    mask = torch.zeros(x.shape, dtype=torch.bool)
    for row in range(len(x)):
        mask[row, row : row + 2] = True
    return x.masked_fill(~mask, 0)


def element_by_element(x):
    table, width = torch.zeros(x.shape), x.size(1)
    for position in range(len(x)):
        for i in range(width):
            table[position, i] = math.sin(position / 10000 ** (i / width))
    return x + table


# Of a matrix.
CONSTANTS = [
    element_by_element,
    sinusoids,
    coordinates,
    banded,
    lambda x: x + torch.triu(torch.full(x.shape, -1e4, device=x.device), diagonal=1),
    lambda x: x * torch.ones_like(x).tril(),
    lambda x: x - (torch.arange(len(x))[:, None] - torch.arange(x.size(1))).abs().to(x.dtype),
    lambda x: x * torch.hann_window(x.size(1)),
    lambda x: x[:, :3] * torch.tensor([0.229, 0.224, 0.225]).log(),
]


def in_a_loop(x, w):
    state = x[0]
    for _ in range(3):
        state = (torch.tanh(x @ w) @ state).softmax(0) @ x
    return state


# Of a matrix and a square one.
REPEATS = [
    in_a_loop,
    lambda x, w: F.linear(x, w).sum(0) + F.linear(x, weight=w).amax(0),
    lambda x, w: (x @ w.t()).sin() * torch.matmul(x, w.t()),
    lambda x, w: sum(F.normalize(x @ w, dim=1)[row] for row in range(3)),
    lambda x, w: (x @ w).relu_().sum() * (x @ w).relu_().mean(),
    lambda x, w: torch.topk(x, 2).values * torch.topk(x, 2).indices,
]


def changed_between(x, w):
    x = x.clone()
    first = x.sum(0)
    x[0] += w[0]
    return first * x.sum(0)


def one_is_changed(x, w):
    first, second = x @ w, x @ w
    return first.add_(1) * second


def with_and_without_gradients(x, w):
    with torch.no_grad():
        target = x @ w
    return (x @ w) * target


NOT_REPEATS = [
    changed_between,
    one_is_changed,
    with_and_without_gradients,
    lambda x, w: F.dropout(x, 0.5) - F.dropout(x, 0.5),
    lambda x, w: x * torch.rand_like(x) - torch.rand_like(x),
    lambda x, w: x.softmax(0) * x.softmax(1),
    lambda x, w: (x @ w) * (x.detach() @ w),
    lambda x, w: x.pow(2) + x.pow(3),
    lambda x, w: x * 2 + x * 3,
]


def found_in_each(slug, fns, make_inputs):
    """The pattern's matches in each function, from one profile of a step that trains them all."""
    inputs = [make_inputs() for _ in fns]

    def step():
        outputs = []
        for fn, given, scope in zip(fns, inputs, scopes, strict=True):
            outputs.append(scope(fn, given))
        loss = sum(output.sum() for output in outputs)
        if loss.requires_grad:
            loss.backward()

    # A caller with a name of its own tells, in a match's stack, which function it came from.
    scopes = [FunctionType(_call.__code__.replace(co_name=f"case {n}"), {}) for n in range(len(fns))]
    found = [[] for _ in fns]
    for _, match in matches(step, slug):
        (name,) = {
            frame.function for frame in match.ops[-1].site.frames if frame.function.startswith("case ")
        }
        found[int(name.split()[1])].append(match)
    return found


def _call(fn, inputs):
    return fn(*inputs)
