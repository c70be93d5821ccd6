"""Repeated work as people write it. Each program is filed under the one pattern that it should show.

The line that a finding has to point at ends in `# here`.
"""

import inspect
import math

import torch
import torch.nn.functional as F
from torch import nn

N, D = 12, 8
PROGRAMS = {}


class Program(nn.Module):
    """Gives a function a few tensors and layers of each kind, so that it only has to say what it does."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.x, self.y = nn.Parameter(torch.randn(N, D)), nn.Parameter(torch.randn(N, D))
        self.sequence = nn.Parameter(torch.randn(3, N, D))
        self.images = nn.Parameter(torch.randn(N, 2, 4, 4))
        self.weights = nn.ParameterList(torch.randn(D, 4) for _ in range(N))
        self.labels, self.lengths = torch.randint(4, (N,)), torch.randint(2, D, (N,))
        self.classes = torch.randint(10, (N * D,))
        self.future = torch.ones(N, N, dtype=torch.bool).triu(1)
        self.linear, self.cell, self.conv = nn.Linear(D, D), nn.GRUCell(D, D), nn.Conv2d(2, 2, 3, padding=1)
        self.heads, self.tails = (nn.ModuleList(nn.Linear(D, D) for _ in range(N)) for _ in range(2))
        self.tasks = nn.ModuleList(nn.Linear(D, classes) for classes in (4, 7, 5, 4, 9, 6, 4, 8, 4))
        self.norms = nn.ModuleList(nn.LayerNorm(D) for _ in range(N))

    def forward(self):
        return self.function(self)

    def step(self):
        self.zero_grad()
        result = self()
        if result.requires_grad:
            result.sum().backward()

    @property
    def marked_lines(self):
        lines, first = inspect.getsourcelines(self.function)
        return {number for number, text in enumerate(lines, first) if text.endswith("# here\n")}


def program(slug):
    def register(function):
        PROGRAMS[function.__name__] = slug, function
        return function

    return register


loop, chunks, siblings = program("for-loop-indexing"), program("per-chunk-ops"), program("sibling-linears")
clean = program(None)


@loop
def zipped(m):
    loss = 0
    for guess, truth in zip(m.x, m.y, strict=True):  # here
        loss += F.smooth_l1_loss(guess, truth)
    return loss / N


@loop
def enumerated(m):
    losses = []
    for i, logits in enumerate(m.x):  # here
        losses.append(-torch.log_softmax(logits, 0)[m.labels[i]])
    return torch.stack(losses).mean()


@loop
def cross_entropy_by_sample(m):
    return sum(F.cross_entropy(m.x[i].unsqueeze(0), m.labels[i].unsqueeze(0)) for i in range(N))  # here


@loop
def loss_by_time_step(m):
    loss = torch.tensor(0.0)
    for t in range(N):
        loss = loss + F.cross_entropy(m.linear(m.sequence[:, t, :]), m.labels[:3]) * 0.9**t  # here
    return loss


@loop
def time_distributed(m):
    return torch.cat([m.linear(step).relu().unsqueeze(1) for step in m.sequence.unbind(1)], 1)  # here


@loop
def frame_by_frame(m):
    features = []
    for i in range(N):
        frame = m.conv(m.images[i][None])  # here
        features.append(F.adaptive_avg_pool2d(F.max_pool2d(F.relu(frame), 2), 1).flatten())
    return torch.stack(features)


@loop
def normalized_in_place(m):
    x = m.x.detach().clone()
    for i in range(N):
        x[i] = (x[i] - x[i].mean()) / (x[i].std() + 1e-5)  # here
    return x


@loop
def scaled_while_iterating(m):
    x = m.x.detach().clone()
    for row in x:  # here
        row /= row.norm()
    return x


@loop
def distance_matrix(m):
    distances = torch.zeros(4, 5)
    for i in range(4):
        for j in range(5):
            distances[i][j] = torch.sqrt(torch.sum((m.x[i] - m.y[j]) ** 2))  # here
    return distances


@loop
def one_hot_by_hand(m):
    targets = torch.zeros(N, 4)
    for i, label in enumerate(m.labels):  # here
        targets[i, label] = 1  # here
    return targets


@loop
def class_sums(m):
    sums, counts = torch.zeros(4, D), torch.zeros(4)
    for feature, label in zip(m.x, m.labels, strict=True):  # here
        sums[label] += feature  # here
        counts[label] += 1
    return sums / counts[:, None].clamp(min=1)


@loop
def gathered(m):
    return torch.stack([m.x[i, m.lengths[i] - 1] for i in range(N)])  # here


@loop
def python_indices(m):
    labels = [3, 1, 4, 1, 5, 2, 6, 5, 3, 5]
    return torch.stack([m.x[i, label].exp() for i, label in enumerate(labels)])  # here


@loop
def results_read_into_python(m):
    return torch.tensor([torch.dot(m.x[i], m.y[i]).abs().item() for i in range(N)])  # here


@loop
def index_from_item(m):
    return sum(m.x[i].exp()[m.labels[i].item()] for i in range(N))  # here


@loop
def indices_from_a_list(m):
    counts = torch.zeros(4, D)
    for label, length in zip(m.labels.tolist(), m.lengths.tolist(), strict=True):
        counts[label][length] += 1  # here
    return counts


@loop
def moving_average(m):
    out, mean = torch.empty(3, N, D), m.sequence[:, 0]
    for t in range(N):
        out[:, t] = mean = 0.9 * mean + 0.1 * m.sequence[:, t]  # here
    return out


@loop
def outer_products(m):
    scatter = torch.zeros(D, D)
    for i in range(N):
        centred = m.x[i] - m.x.mean(0)  # here
        scatter += torch.outer(centred, centred)
    return scatter


@loop
def with_einsum(m):
    return torch.stack([torch.einsum("chw,dhw->cd", m.images[i], m.images[i]) for i in range(N)])  # here


@loop
def attention_by_head(m):
    q, heads = m.sequence.view(3, N, D, 1).transpose(1, 2), []
    for h in range(D):
        scores = q[:, h] @ q[:, h].transpose(-2, -1) / math.sqrt(2)  # here
        heads.append(torch.softmax(scores, -1) @ q[:, h])
    return torch.cat(heads, -1)


@loop
def table_by_element(m):
    table = torch.zeros(N, 2)
    for position in range(N):
        table[position, 0] = math.sin(position)  # here
        table[position, 1] = math.cos(position)
    return table


@loop
def rows_of_any_length(m):
    return torch.stack([m.x[i, : m.lengths[i]].mean() for i in range(N)])  # here


@loop
def iterated_rows_of_any_length(m):
    return torch.stack([row[:length].mean() for row, length in zip(m.x, m.lengths, strict=True)])  # here


@loop
def padding_mask(m):
    mask = torch.zeros(N, D)
    for i, length in enumerate(m.lengths):  # here
        mask[i, :length] = 1  # here
    return mask * m.x


@loop
def masked_rows(m):
    return torch.stack([row[row > 0].sum() for row in m.x])  # here


@loop
def time_major_rows_of_any_length(m):
    return sum(F.mse_loss(m.x[:n, i], m.y[:n, i]) for i, n in enumerate([3, 9, 4, 12, 7, 5, 9, 2]))  # here


@loop
def class_means(m):
    return torch.stack([m.x.flatten()[m.classes == c].mean() for c in range(10)])  # here


@chunks
def pooled_segments(m):
    segments = m.sequence.flatten(0, 1).split([3, 5, 2, 2, 2, 7, 4, 1, 6, 4])  # here
    return torch.stack([segment.mean(0) for segment in segments])


@loop
def branching(m):
    total = 0
    for i in range(N):
        if m.labels[i] > 0:  # here
            total = total + (m.x[i] - m.y[i]).pow(2).sum()  # here
        else:
            total = total + F.relu(1 - (m.x[i] - m.y[i]).norm())  # here
    return total


@loop
def recurrent_cell(m):
    state, outputs = None, torch.zeros(3, N, D)
    for t in range(N):
        state = m.cell(m.sequence[:, t], state)  # here
        outputs[:, t] = state
    return outputs


@loop
def discounted_returns(m):
    returns = torch.zeros(N + 1, D)
    for t in reversed(range(N)):
        returns[t] = m.x[t] + 0.9 * returns[t + 1]  # here
    return returns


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


@clean
def recurrence_over_unbind(m):
    state, outputs = torch.zeros(3, D), []
    for step in m.sequence.unbind(1):
        state = torch.tanh(m.heads[0](step) + m.linear(state))
        outputs.append(m.heads[1](state))
    return torch.stack(outputs)


@clean
def recurrence_with_a_loss_in_each_step(m):
    state, loss = torch.zeros(D), 0
    for step, truth in zip(m.x, m.y, strict=True):
        state = m.cell(step, state)
        loss = loss + F.mse_loss(state, truth.sigmoid())
    return loss


@clean
def gates_of_a_cell(m):
    state = torch.zeros(3, D)
    for step in m.sequence.unbind(1):
        a, b, c, d = (m.linear(state) + step).repeat(1, 4).chunk(4, 1)
        state = a.sigmoid() * state + b.sigmoid() * c.tanh() * d.sigmoid()
    return state


@clean
def layers_in_a_row(m):
    x, losses = m.x, []
    for layer, head in zip(m.heads, m.tails, strict=True):
        x = x + layer(x).relu()
        losses.append(head(x).square().mean())
    return sum(losses)


@clean
def keys_and_values_of_one_memory(m):
    x = m.x
    for key, value, norm in zip(m.heads[:4], m.tails, m.norms, strict=False):
        x = norm(x + F.scaled_dot_product_attention(m.linear(x)[None], key(m.y)[None], value(m.y)[None])[0])
    return x


@clean
def a_linear_for_each_gate(m):
    state = torch.zeros(3, D)
    for step in m.sequence.unbind(1):
        a, b, c, d = (own(state) + other(step) for own, other in zip(m.heads[:4], m.tails, strict=False))
        state = a.sigmoid() * state + b.sigmoid() * c.tanh() * d.sigmoid()
    return state


@clean
def growing_prefixes(m):
    return torch.stack([m.cell(m.x[:t]).sum() for t in range(1, N)])


@clean
def query_key_value(m):
    q, k, v = (head(m.sequence)[:, None] for head in m.heads[:3])
    return m.linear(F.scaled_dot_product_attention(q, k, v))


@clean
def corners_of_boxes(m):
    x1, y1, x2, y2 = m.x[:, :4].unbind(1)
    return (x2 - x1).clamp(min=0) * (y2 - y1).clamp(min=0) + m.y[:, 0] * m.y[:, 1] - m.y[:, 2] / m.y[:, 3]


@clean
def fields_of_a_record(m):
    a, b, c, d, e, f, g, h = (m.x[:, i] for i in range(8))
    return a.sin() * b + c.exp() - d.tanh() * e.abs() + torch.atan2(f, g) + h.square()


@clean
def each_parameter_once(m):
    return sum(head.weight.square().sum() for head in m.heads[:3])


@clean
def scale_for_each_layer(m):
    x = m.x
    for i, layer in enumerate(m.heads):
        x = x + m.y[i] * layer(x)
    return x
