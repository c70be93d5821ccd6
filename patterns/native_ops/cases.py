"""The benchmarks of `fuse-native`."""

from math import pi, sqrt
from typing import Any

from torchtidy.rules import Case


def cases() -> list[Case]:
    return [
        Case("GELU of 16×64", _gelu, ((16, 64),)),
        Case("GELU of 2048×512", _gelu, ((2048, 512),)),
        Case("SiLU of 2048×512", _silu, ((2048, 512),)),
        Case("layer norm of 16×64", _layer_norm, ((16, 64), (64,))),
        Case("layer norm of 2048×512", _layer_norm, ((2048, 512),)),
        Case("RMS norm of 2048×512", _rms_norm, ((2048, 512),)),
        Case("log(softmax) of 512×512", _log_softmax, ((512, 512),)),
        Case("attention of length 16", _attention, ((2, 4, 16, 16),) * 3),
        Case("attention of length 256", _attention, ((2, 4, 256, 32),) * 3),
        Case("attention of length 1024", _attention, ((1, 4, 1024, 32),) * 3),
    ]


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + (sqrt(2 / pi) * (x + 0.044715 * x**3)).tanh())


def _silu(x: Any) -> Any:
    return x * x.sigmoid()


def _layer_norm(x: Any, weight: Any = None) -> Any:
    centred = x - x.mean(-1, keepdim=True)
    normalised = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return normalised if weight is None else normalised * weight


def _rms_norm(x: Any) -> Any:
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def _log_softmax(x: Any) -> Any:
    return x.softmax(-1).log().mean(-1)


def _attention(query: Any, key: Any, value: Any) -> Any:
    scores = query @ key.mT / sqrt(query.shape[-1])
    future = scores.new_ones(scores.shape[-2:]).triu(1).bool()
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ value
