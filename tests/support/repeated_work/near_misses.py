"""Programs that only look like repeated work."""

import torch
import torch.nn.functional as F

from tests.support.repeated_work.program import D, N, clean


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
