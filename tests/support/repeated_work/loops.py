"""Loops that index or iterate a tensor."""

import math

import torch
import torch.nn.functional as F

from tests.support.repeated_work.program import D, N, loop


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
