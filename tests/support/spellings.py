"""Programs of one kind in many spellings, which passes and patterns must both recognise."""

import math

import torch
import torch.nn.functional as F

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
    ],
    "gelu": [
        lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x: (torch.special.erf(0.70710678 * x) + 1).mul(x) * 0.5,
        lambda x: 0.5 * x * torch.erfc(-x / 1.41421356),
        lambda x: x * torch.special.ndtr(x),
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
]
