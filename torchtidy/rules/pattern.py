"""What a pattern is."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.safety import Safety


class Pattern(ABC):
    """One kind of slow code.

    The docstring is its manual entry, in Markdown: a one-line summary, then `## Why it is slow`,
    `## Example` and `## Fix`.
    """

    slug: ClassVar[str]
    title: ClassVar[str]
    safety: ClassVar[Safety] = "exact"
    fix_pass: ClassVar[str | None] = None
    # Patterns whose matches are only symptoms where they share work with one of ours.
    explains: ClassVar[tuple[str, ...]] = ()
    # Patterns whose matches are only symptoms where ours hold all of their work.
    covers: ClassVar[tuple[str, ...]] = ()
    # A pattern that reports what others leave unexplained runs after those with a lower number.
    residual: ClassVar[int] = 0
    # What PyTorch's pattern matcher called it, for the scripts that read that tool's file.
    pytorch_name: ClassVar[str | None] = None
    compares_ranks: ClassVar[bool] = False

    @abstractmethod
    def check(self, run: Run) -> Iterable[Match]:
        """Yield what matches, or raise `Skip`."""

    @classmethod
    def manual(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")
