"""The same ops on every chunk, and linears side by side."""

import torch
import torch.nn.functional as F

from tests.support.repeated_work.program import D, N, chunks, siblings


@chunks
def pooled_segments(m):
    segments = m.sequence.flatten(0, 1).split([3, 5, 2, 2, 2, 7, 4, 1, 6, 4])  # here
    return torch.stack([segment.mean(0) for segment in segments])


@chunks
def chunked_last_dim(m):
    return torch.cat([F.normalize(part, dim=-1) for part in m.x.flatten()[None].chunk(N, -1)], -1)  # here


@chunks
def chunk_losses(m):
    pairs = zip(torch.split(m.x, 2), torch.split(m.y, 2), strict=True)  # here
    return sum(F.l1_loss(a.sigmoid(), b) for a, b in pairs)


@chunks
def uneven_chunks(m):
    parts = m.x.flatten().split(7)  # here
    return torch.hstack([F.softmax(part * 2, 0) for part in parts])


@chunks
def one_norm_for_each_chunk(m):
    parts = m.sequence.flatten(1).tensor_split(N, dim=1)  # here
    return torch.stack([F.gelu(norm(part)) for norm, part in zip(m.norms, parts, strict=True)], 1)


@chunks
def attention_by_chunk(m):
    q, k, v = (each.split(1, -1) for each in m.sequence)  # here
    return torch.cat([(a @ b.T * 0.5).softmax(-1) @ c for a, b, c in zip(q, k, v, strict=True)], -1)


@chunks
def chunks_with_dropout(m):
    return torch.cat([F.dropout(m.linear(part).relu(), 0.1) for part in m.sequence.split(1, 1)], 1)  # here


@siblings
def heads_on_one_input(m):
    return torch.cat([head(m.x) for head in m.heads], dim=1)  # here


@siblings
def heads_in_a_dict(m):
    outputs = {f"task {i}": head(m.x) for i, head in enumerate(m.heads)}  # here
    return outputs["task 0"].sum() + outputs["task 3"].square().mean()


@siblings
def a_loss_for_each_head(m):
    loss = 0
    for head, target in zip(m.heads, m.y, strict=True):
        loss += F.binary_cross_entropy_with_logits(head(m.x[0]), target.detach().sigmoid())  # here
    return loss


@siblings
def heads_of_many_widths(m):
    return sum(F.cross_entropy(task(m.x), m.labels) for task in m.tasks)  # here


@siblings
def experts(m):
    gate = m.y[:, :1].softmax(0)
    return sum(gate[i] * m.tails[i](F.gelu(m.heads[i](m.x))) for i in range(N))  # here


@siblings
def one_for_each_channel(m):
    out = torch.zeros(3, N, D)
    for i in range(N):
        out[:, i, :] = m.heads[i](m.sequence[:, i, :])  # here
    return out


@siblings
def bare_weights(m):
    return torch.stack([torch.tanh(m.x @ weight) for weight in m.weights]).mean(0)  # here


@siblings
def attention_with_a_module_for_each_head(m):
    heads = []
    for query, key in zip(m.heads, m.tails, strict=True):
        scores = query(m.x) @ key(m.x).T * D**-0.5  # here
        heads.append(scores.masked_fill(m.future, float("-inf")).softmax(-1) @ m.x)
    return torch.cat(heads, -1)


@siblings
def heads_called_twice(m):
    first, second = ([head(x) for head in m.heads] for x in (m.x, m.y))  # here
    return sum(
        (a * b).sum() * (-1) ** i if i % 3 else a.max()
        for i, (a, b) in enumerate(zip(first, second, strict=True))
    )
