"""The benchmarks of `split-cat`."""

from functools import partial
from typing import Any

from torchtidy.rules import Case


def cases() -> list[Case]:
    return [
        Case("8 pieces of 32×16, round trip", partial(_round_trip, width=16), ((32, 128),)),
        Case("96 pieces of 512×16, stacked", partial(_stacked, width=16), ((512, 1536),)),
        Case("62 of 64 pieces of 256×32, and another tensor", _among_others, ((256, 2048), (256, 64))),
        Case("3 tensors of 1024×512, joined and split", _joined_and_split, ((1024, 512),) * 3),
        Case("64 pieces of 2048×64, inference", partial(_round_trip, width=64), ((2048, 4096),), False),
    ]


def _round_trip(x: Any, *, width: int) -> Any:
    import torch

    return torch.cat(x.split(width, dim=1), dim=1).sum(1)


def _stacked(x: Any, *, width: int) -> Any:
    import torch

    return torch.stack(x.split(width, dim=1), dim=1).sum(1)


def _among_others(x: Any, other: Any) -> Any:
    import torch

    pieces = x.split(32, dim=1)
    return torch.cat([*pieces[:30], other, *pieces[32:]], dim=1)


def _joined_and_split(*tensors: Any) -> Any:
    import torch

    first, second, third = torch.cat(tensors, dim=1).chunk(3, dim=1)
    return first + second - third
