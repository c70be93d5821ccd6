"""Programs that take tensors apart and join them, for the tests of the pass and of the pattern."""

import torch


def tensors(*shapes, grad=True):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_(grad) for shape in shapes]


def pick(pieces, *positions):
    return [pieces[position] for position in positions]


def each(pieces, count, function=lambda piece: piece):
    """`symbolic_trace` cannot iterate over a split."""
    return [function(pieces[position]) for position in range(count)]


def thirds(x):
    return each(x.split(4, 1), 3)


def sixths(x):
    return each(x.split(2, 1), 6)


def peeled(x):
    heads = []
    for left in range(11, 0, -1):
        pair = x.split([1, left], 1)
        heads.append(pair[0])
        x = pair[1]
    return [*heads, x]


def shared_by_two_joins(x, y):
    pieces = sixths(x)
    return torch.cat(pieces[:3], 1) * torch.stack(pieces[3:], 1).flatten(1)


def used_elsewhere(x, y):
    pieces = sixths(x)
    return torch.cat(pieces, 1) * pieces[2].sum() + pieces[4].mean()


def rest_used_elsewhere(x, y):
    pieces = sixths(x)
    return torch.cat(pieces[1:5], 1) * pieces[0].sum() + pieces[5].mean()


def mixed(pieces, count):
    return sum(pieces[position].cos().sum(-1) * (position + 1) for position in range(count))


def chain(x, y):
    pieces = torch.cat([x, y, x.cos()], 1).split(12, 1)
    return torch.cat([pieces[2], pieces[0], pieces[1]], 1)


def joined_and_also_read(x, y):
    both = torch.cat([x, y], 1)
    return both.sum(1) + mixed(both.chunk(2, 1), 2)


# Functions of two tensors of shape (4, 12), and how many tensors are still joined after the rewrite.
CASES = {
    "method": (lambda x, y: torch.cat(thirds(x), 1), 0),
    "function": (lambda x, y: torch.cat(each(torch.split(x, 4, 1), 3), 1), 0),
    "keywords": (lambda x, y: torch.cat(tensors=each(x.split(split_size=4, dim=1), 3), dim=1), 0),
    "axis": (lambda x, y: torch.concatenate(each(torch.chunk(x, chunks=3, axis=1), 3), axis=1), 0),
    "default dims": (lambda x, y: torch.concat(each(x.split(1), 4)), 0),
    "hstack": (lambda x, y: torch.hstack(each(x.hsplit(3), 3)), 0),
    "hstack of vectors": (lambda x, y: torch.hstack(each(x.unbind(0), 4)), 0),
    "vstack": (lambda x, y: torch.vstack(each(x.vsplit(2), 2)), 0),
    "vstack of vectors": (lambda x, y: torch.vstack(each(x.unbind(0), 4)), 0),
    "dstack": (lambda x, y: torch.dstack(each(x.view(4, 2, 6).dsplit(3), 3)), 0),
    "dstack of matrices": (lambda x, y: torch.dstack(each(x.view(4, 4, 3).unbind(2), 3)), 0),
    "column_stack": (lambda x, y: torch.column_stack(each(x.unbind(1), 12)), 0),
    "tensor_split in sections": (lambda x, y: torch.cat(each(x.tensor_split(5, 1), 5), 1), 0),
    "tensor_split at indices": (lambda x, y: torch.cat(each(x.tensor_split([1, -3], 1), 3), 1), 0),
    "narrow": (lambda x, y: torch.cat([x.narrow(1, 0, 5), torch.narrow(x, -1, -7, 7)], 1), 0),
    "slices": (lambda x, y: torch.cat([x[:, :3], x[..., 3:-2], x[:, -2:100]], -1), 0),
    "selects": (lambda x, y: torch.stack([x[0], x[1, :], x.select(0, -2), x[-1]]), 0),
    "negative dims": (lambda x, y: torch.cat(pick(x.split(4, -1), -3, -2, -1), -1), 0),
    "unequal sections": (lambda x, y: torch.cat(each(x.split([1, 7, 4], 1), 3), 1), 0),
    "short last piece": (lambda x, y: torch.cat(each(x.split(5, 1), 3), 1), 0),
    "an empty section": (lambda x, y: torch.cat(each(x.split([5, 0, 7], 1), 3), 1), 0),
    "one piece": (lambda x, y: torch.cat([x.split(12, 1)[0]], 1), 0),
    "split of split": (lambda x, y: torch.cat([p.split(2, 1)[i] for p in thirds(x) for i in (0, 1)], 1), 0),
    "peeled one by one": (lambda x, y: torch.cat(peeled(x), 1), 0),
    "a piece fetched twice": (lambda x, y: torch.cat(pick(x.split(4, 1), 0, 1, 2, 2), 1), 2),
    "a piece used elsewhere": (used_elsewhere, 0),
    "the rest used elsewhere": (rest_used_elsewhere, 0),
    "some pieces": (lambda x, y: torch.cat(sixths(x)[1:4], 1), 0),
    "with a gap": (lambda x, y: torch.cat(pick(sixths(x), 0, 1, 3, 4, 5), 1), 2),
    "every other": (lambda x, y: torch.stack(sixths(x)[1::2], 1), 0),
    "reordered": (lambda x, y: torch.cat(pick(sixths(x), 3, 4, 5, 0, 1, 2), 1), 2),
    "among others": (lambda x, y: torch.cat([y, *sixths(x)[:4], y.cos(), sixths(x)[5]], 1), 4),
    "stacked among others": (lambda x, y: torch.stack([y[:, 1:3].cos(), *sixths(x)], 1), 2),
    "from two splits": (lambda x, y: torch.cat([*thirds(x), *sixths(y)], 1), 2),
    "from two splits of one tensor": (lambda x, y: torch.cat([thirds(x)[0], *sixths(x)[2:]], 1), 0),
    "into two joins": (shared_by_two_joins, 0),
    "cat on another dim": (lambda x, y: torch.cat(thirds(x), 0), 0),
    "stack on the dim": (lambda x, y: torch.stack(thirds(x), 1), 0),
    "stack in front": (lambda x, y: torch.stack(thirds(x), 0), 0),
    "stack behind": (lambda x, y: torch.stack(thirds(x), -1), 0),
    "squeeze and stack": (lambda x, y: torch.stack(each(x.split(1, 1), 12, lambda p: p.squeeze(1)), 1), 0),
    "unbind and stack": (lambda x, y: torch.stack(each(x.unbind(1), 12), 1), 0),
    "unbind and stack elsewhere": (lambda x, y: torch.stack(each(x.unbind(1), 12), 0), 0),
    "unbind and cat": (lambda x, y: torch.cat(each(x.view(4, 3, 4).unbind(1), 3), 1), 0),
    "unbind and unsqueeze": (lambda x, y: torch.cat(each(x.unbind(0), 4, lambda p: p[:, None]), 1), 0),
    "reshaped pieces": (lambda x, y: torch.stack([p.reshape(4, 2, 2) for p in thirds(x)], 1), 0),
    "pieces that reshape copies": (lambda x, y: torch.cat([p.reshape(-1) for p in thirds(x)]), 0),
    "contiguous pieces": (lambda x, y: torch.cat([p.contiguous() for p in thirds(x)], 1), 0),
    "transposed pieces": (lambda x, y: torch.cat([p.t() for p in thirds(x)], 0), 0),
    "moved dims": (lambda x, y: torch.cat([p.view(4, 2, 2).movedim(0, 2) for p in thirds(x)], 0), 0),
    "a new view for each piece": (lambda x, y: torch.stack([x.view(4, 3, 4)[:, i] for i in range(3)], 1), 0),
    "interleaved": (lambda x, y: torch.stack([x[:, ::2], x[:, 1::2]], -1), 0),
    "patches": (lambda x, y: torch.stack([x[i : i + 2, j : j + 4] for i in (0, 2) for j in (0, 4, 8)]), 0),
    "nested joins": (lambda x, y: torch.cat([torch.cat(thirds(p), 1) for p in each(x.chunk(2), 2)]), 0),
    "cat then split": (lambda x, y: mixed(torch.cat([x, y[:, :5]], 1).split([12, 5], 1), 2), 0),
    "cat then chunk": (lambda x, y: mixed(torch.cat([x, y], -1).chunk(2, -1), 2), 0),
    "cat then finer chunks": (lambda x, y: mixed(torch.cat([x, y], 1).chunk(4, 1), 4), 0),
    "cat then slices": (lambda x, y: (lambda z: z[:4] * z[4:].cos())(torch.cat([x, y])), 0),
    "cat of one tensor twice": (lambda x, y: mixed(torch.cat([x, x], 1).chunk(2, 1), 2), 0),
    "stack then unbind": (lambda x, y: mixed(torch.stack([x, y], 1).unbind(1), 2), 0),
    "stack, permute, select": (lambda x, y: mixed(torch.stack([x, y], 2).permute(2, 1, 0), 2), 0),
    "cat then one piece": (lambda x, y: torch.cat([x, y], 1).chunk(2, 1)[1], 0),
    "cat, split, cat": (chain, 3),
    "cat, split, cat of all": (lambda x, y: torch.cat(each(torch.cat([x, y], 1).split(5, 1), 5), 1), 2),
}
LEFT_ALONE = {
    "swapped halves": lambda x, y: torch.cat(pick(x.chunk(2, -1), 1, 0), -1),
    "rotary": lambda x, y: torch.cat([-x[:, 6:], x[:, :6]], -1),
    "halves of two tensors": lambda x, y: torch.cat([x[:, :6], y[:, 6:]], 1),
    "two far pieces": lambda x, y: torch.cat([x[:, :2], x[:, 7:9]], 1),
    "overlapping slices": lambda x, y: torch.cat([x[:, :7], x[:, 5:]], 1),
    "worked on": lambda x, y: torch.cat([piece.cos() for piece in thirds(x)], 1),
    "a detached piece": lambda x, y: torch.cat([x[:, :6].detach(), x[:, 6:]], 1),
    "a shift": lambda x, y: torch.cat([y[:, :1], x], 1)[:, :-1],
    "cut across the cat": lambda x, y: mixed(torch.cat([x, y], 1).chunk(2, 0), 2),
    "the end of a cache": lambda x, y: (lambda z: z.sum() * z[:, -3:])(torch.cat([x, y], 1)),
}
