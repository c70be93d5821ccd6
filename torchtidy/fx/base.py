"""What a pass is. Nothing here imports torch, so reports can describe passes without it."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from torchtidy.safety import Safety

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor
    from torchtidy.graph.ops import Graph, Op


class Matched(Protocol):
    @property
    def ops(self) -> Sequence[Op]: ...


M = TypeVar("M", bound=Matched)


class Declined(Exception):
    """Raised to leave a match as it was. The message tells the user why."""


class NotFaster(Declined):
    """The rewrite is sound, but a cost rule or a measurement says that it loses at these shapes."""


@dataclass(frozen=True)
class Case:
    """One benchmark: `function(*inputs)`, with a random float32 input of each shape on the chosen device."""

    name: str
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    backward: bool = True


class Pass(ABC, Generic[M]):
    """One rewrite.

    The docstring is its manual entry, in Markdown: a one-line summary, then `## Rewrites` and `## Declines`.
    """

    name: ClassVar[str]
    safety: ClassVar[Safety]  # of its least safe rewrite that is on by default
    order: ClassVar[int] = 50  # passes with a lower number run first

    @abstractmethod
    def find(self, graph: Graph) -> Iterable[M]:
        """The matches, from the matcher that this pass shares with its pattern."""

    @abstractmethod
    def apply(self, match: M, edit: Editor) -> None:
        """Rewrite one match, or raise `Declined`, which undoes whatever was emitted for it."""

    @abstractmethod
    def cases(self) -> list[Case]:
        """Benchmarks, from small to large. Listing them must not import torch."""

    @classmethod
    def manual(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")
