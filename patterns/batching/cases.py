"""The benchmarks of the three batching passes."""

from typing import Any

from torchtidy.rules import Case

_WIDENING = [shape for width in range(1, 25) for shape in ((width, 64), (width,))]


def loop_cases() -> list[Case]:
    return [
        Case("summed loss, 16 rows of 32", _summed_loss, ((16, 32), (16, 32))),
        Case("summed loss, 256 rows of 256", _summed_loss, ((256, 256), (256, 256))),
        Case("nested, 12 by 12 distances", _distances, ((12, 32), (12, 32))),
        Case("filled row by row, 128 rows", _filled, ((128, 64), (64, 64))),
        Case("attention, 8 heads, length 32", _per_head, ((4, 8, 32, 16),) * 3),
        Case("attention, 8 heads, length 256", _per_head, ((4, 8, 256, 32),) * 3),
        Case("recurrence, 32 steps", _recurrence, ((8, 32, 32),) * 2),
        Case("recurrence, 256 steps", _recurrence, ((16, 256, 128),) * 2),
    ]


def chunk_cases() -> list[Case]:
    return [
        Case("norm and tanh, 8 groups, batch 16", _normalized, ((16, 8 * 32),)),
        Case("norm and tanh, 96 groups, batch 64", _normalized, ((64, 96 * 32),)),
        Case("norm and tanh, 96 groups, batch 512", _normalized, ((512, 96 * 32),)),
        Case("pooled, 64 groups, batch 128", _pooled, ((128, 64 * 32),)),
    ]


def linear_cases() -> list[Case]:
    return [
        Case("8 heads on one input", _on_one_input, ((32, 64), *[(4, 64), (4,)] * 8)),
        Case("64 heads on one input", _on_one_input, ((256, 128), *[(8, 128), (8,)] * 64)),
        Case("24 heads of 24 widths", _on_one_input, ((32, 64), *_WIDENING)),
        Case("16 series, a layer each", _on_each_row, ((16, 32, 32), *[(12, 32), (12,)] * 16)),
        Case("160 series, a layer each", _on_each_row, ((160, 32, 32), *[(12, 32), (12,)] * 160)),
    ]


def _summed_loss(guess: Any, truth: Any) -> Any:
    return sum((guess[i] - truth[i]).square().mean() for i in range(len(guess)))


def _distances(points: Any, centres: Any) -> Any:
    import torch

    points, centres = points.unbind(), centres.unbind()
    return torch.stack([torch.stack([(a - b).abs().sum() for b in centres]) for a in points])


def _filled(rows: Any, weight: Any) -> Any:
    result = rows.new_empty(len(rows), len(weight))
    for i in range(len(rows)):
        result[i] = (weight @ rows[i]).tanh()
    return result


def _per_head(query: Any, key: Any, value: Any) -> Any:
    import torch

    heads = []
    for head in range(query.size(1)):
        scores = query[:, head] @ key[:, head].mT * query.size(-1) ** -0.5
        heads.append(scores.softmax(-1) @ value[:, head])
    return torch.cat(heads, -1)


def _recurrence(gate: Any, drive: Any) -> Any:
    state = drive.new_zeros(drive.size(0), drive.size(2))
    for t in range(drive.size(1)):
        state = (gate[:, t] * state + drive[:, t]).tanh()
    return state


def _normalized(features: Any) -> Any:
    import torch

    return torch.cat([torch.layer_norm(group, (32,)).tanh() for group in features.split(32, 1)], 1)


def _pooled(features: Any) -> Any:
    import torch

    return torch.stack([(group.softmax(1) * group).sum(1) for group in features.split(32, 1)], 1)


def _on_one_input(features: Any, *parameters: Any) -> Any:
    import torch

    layers = zip(parameters[::2], parameters[1::2], strict=True)
    return torch.cat([torch.nn.functional.linear(features, *layer) for layer in layers], 1)


def _on_each_row(series: Any, *parameters: Any) -> Any:
    import torch

    layers = zip(series.unbind(), parameters[::2], parameters[1::2], strict=True)
    return torch.stack([torch.nn.functional.linear(*layer) for layer in layers])
