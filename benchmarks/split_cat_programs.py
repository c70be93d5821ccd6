"""Programs that take tensors apart and join them. Each takes two float32 tensors of shape (batch, 768)."""

import torch

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def fields(x, width=24):
    return list(torch.split(x, width, dim=1))


def grid(x):
    return x.view(-1, 32, 24)


@program
def round_trip(x, y):
    return torch.cat(fields(x), dim=1)


@program
def round_trip_of_halves(x, y):
    return torch.cat(torch.split(x, [384, 384], dim=1), dim=1)


@program
def unequal_sections(x, y):
    return torch.cat(torch.split(x, [8, 16, 40, 64] * 6, dim=1), dim=1)


@program
def chunks(x, y):
    return torch.concat(x.chunk(16, -1), axis=-1)


@program
def slices(x, y):
    return torch.hstack([x[:, start : start + 48] for start in range(0, 768, 48)])


@program
def one_piece_splits(x, y):
    return torch.cat([torch.split(row, [24], dim=1)[0] for row in torch.unbind(grid(x), 1)], dim=1)


@program
def split_of_split(x, y):
    return torch.cat([part for group in fields(x, 192) for part in fields(group)], dim=1)


@program
def split_of_split_in_use(x, y):
    return [part * 2 for group in fields(x, 192) for part in fields(group, 64)]


@program
def some_pieces(x, y):
    return torch.cat(fields(x)[4:28], dim=1)


@program
def with_gaps(x, y):
    pieces = fields(x)
    return torch.cat(pieces[:11] + pieces[13:24] + pieces[27:], dim=1)


@program
def every_other_piece(x, y):
    return torch.stack(fields(x)[::2], dim=1)


@program
def rotated(x, y):
    pieces = fields(x)
    return torch.cat(pieces[12:] + pieces[:12], dim=1)


@program
def shuffled(x, y):
    pieces = fields(x)
    return torch.cat([pieces[position * 13 % 32] for position in range(32)], dim=1)


@program
def among_others(x, y):
    pieces = fields(x)
    return torch.cat([*pieces[:16], y, *pieces[16:]], dim=1)


@program
def from_two_splits(x, y):
    return torch.cat(fields(x) + fields(y, 48), dim=1)


@program
def into_four_cats(x, y):
    pieces = fields(x)
    return [torch.cat(pieces[start : start + 8], dim=1) for start in range(0, 32, 8)]


@program
def into_cat_and_stack(x, y):
    pieces = fields(x)
    return torch.cat(pieces, dim=1), torch.stack(pieces, dim=1)


@program
def piece_used_elsewhere(x, y):
    pieces = fields(x)
    return torch.cat(pieces, dim=1), pieces[5] * 2


@program
def rest_used_elsewhere(x, y):
    pieces = fields(x)
    return torch.cat(pieces[2:], dim=1), pieces[0] * pieces[1]


@program
def piece_joined_twice(x, y):
    pieces = fields(x)
    return torch.cat([*pieces, pieces[0]], dim=1)


@program
def cat_on_another_dim(x, y):
    return torch.cat(fields(x), dim=0)


@program
def cat_on_another_dim_among_others(x, y):
    return torch.cat([*fields(x), y[:, :24] * 2], dim=0)


@program
def stack_on_the_dim(x, y):
    return torch.stack(fields(x), dim=1)


@program
def stack_in_front(x, y):
    return torch.stack(fields(x), dim=0)


@program
def stack_behind(x, y):
    return torch.stack(fields(x), dim=2)


@program
def stack_among_others(x, y):
    return torch.stack([y[:, :24] * 2, *fields(x)], dim=1)


@program
def squeezed(x, y):
    return [torch.squeeze(piece, 1) * 2 for piece in torch.split(grid(x), 1, dim=1)]


@program
def squeezed_and_stacked(x, y):
    return torch.stack([torch.squeeze(piece, 1) for piece in torch.split(grid(x), 1, dim=1)], dim=1)


@program
def unbind_and_stack(x, y):
    return torch.stack(torch.unbind(grid(x), 1), dim=1)


@program
def unbind_and_stack_in_front(x, y):
    return torch.stack(torch.unbind(grid(x), 1), dim=0)


@program
def unbind_and_cat(x, y):
    return torch.cat(torch.unbind(grid(x), 1), dim=1)


@program
def unbind_some_among_others(x, y):
    return torch.cat([y, *torch.unbind(grid(x), 1)[3:]], dim=1)


@program
def reshaped_pieces(x, y):
    return torch.stack([torch.reshape(piece, (-1, 4, 6)) for piece in fields(x)], dim=0)


@program
def cat_then_split(x, y):
    first, second = torch.split(torch.cat([x, y], dim=1), [768, 768], dim=1)
    return first * second


@program
def stack_then_unbind(x, y):
    first, second = torch.unbind(torch.stack([x, y], dim=1), 1)
    return first - second


@program
def cat_split_cat(x, y):
    return torch.cat(fields(torch.cat([x, y], dim=1), 96)[2:], dim=1)


@program
def swapped_halves(x, y):
    first, second = torch.split(x, 384, dim=1)
    return torch.cat([second, first], dim=1)


@program
def result_changed_in_place(x, y):
    return torch.cat(fields(x), dim=1).relu_() + x
