"""Sorting calls into kinds, each of which is likely to take one path through the code."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from torchtidy import compat
from torchtidy.fx.modes import Mode

_SHAPES_TRIED = 3  # a match may need a long loop, so one small input does not settle the matter


class Signature(NamedTuple):
    kind: Hashable
    shapes: tuple[torch.Size, ...]

    @property
    def elements(self) -> int:
        return sum(shape.numel() for shape in self.shapes) or 1


def signature_of(owner: Hashable, arguments: Iterable[Any]) -> Signature:
    """It runs none of the user's code, and takes objects that are still being built."""
    kind: list[Any] = [owner, Mode.current()]
    shapes = []
    with compat.without_torch_function():
        for argument in arguments:
            given: Any = argument.__self__ if type(argument) is MethodType else argument
            if issubclass(type(given), torch.Tensor) and not (
                torch.nn.parameter.is_lazy(given) or given.is_nested
            ):
                shapes.append(given.shape)
            elif issubclass(type(given), torch.nn.Module):
                # A layer may be made anew in each call, as in `nn.Softmax(-1)(x)`.
                identity = id(given) if compat.has_children(given) else type(given)
                kind.append((identity, vars(given).get("training")))
            elif type(given) is FunctionType:
                kind.append(given.__code__)
            else:
                kind.append(given if given is None or type(given) is bool else type(given))
    return Signature(tuple(kind), tuple(shapes))


class Idle:
    """Remembers the kinds of call in which nothing was rewritten."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, set[Hashable]] = defaultdict(set)

    def add(self, call: Signature) -> None:
        self._shapes[call.kind].add(call.shapes)

    def __contains__(self, call: Signature) -> bool:
        tried = self._shapes.get(call.kind, ())
        return len(tried) >= _SHAPES_TRIED or call.shapes in tried
