"""A pattern whose hooks share one typed match, and which may bring its own FX pass."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from torchtidy.fx.base import Case, Pass
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern
from torchtidy.rules.printed_edits import printed_edit
from torchtidy.safety import Safety

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor
    from torchtidy.graph.ops import Graph
    from torchtidy.measure.trial import Trial
    from torchtidy.source.edits import Edit

Found = TypeVar("Found")


class Rule(Pattern, Generic[Found]):
    """Implement `find` and `describe`. With `rewrite` too, the rule is also a pass of `optimize`."""

    pass_safety: ClassVar[Safety | None] = None  # default: the rule's
    pass_order: ClassVar[int] = Pass.order
    _pass: ClassVar[type[Pass[Any]]]

    def find(self, graph: Graph) -> Iterable[Found]:
        """The occurrences in a recorded step or an FX graph. For `rewrite`, each needs an attribute `ops`."""
        raise NotImplementedError(f"{type(self).__name__} must define find() or find_in_run()")

    def find_in_run(self, run: Run) -> Iterable[Found]:
        """The occurrences to report. Override it where that takes more than the recorded step."""
        return self.find(run.dataflow())

    @abstractmethod
    def describe(self, found: Found, run: Run) -> Match | None:
        """What to tell the user, or None where this one is not worth a finding."""

    def rewrite(self, found: Found, editor: Editor) -> None:
        """Change the FX graph, or raise `Declined`. The docstring of this method is the pass's manual."""
        raise NotImplementedError

    def cases(self) -> list[Case]:
        """The pass's benchmarks, from small to large. Listing them must not import torch."""
        return []

    def trial(self, found: Found, run: Run) -> Trial | None:
        """The advised fix, to be timed. With None, a replay of the pass stands for it."""
        return None

    def edit(self, found: Found, run: Run) -> Edit:
        """The fix in the source, made with a `SourceEditor`. Raises `NoEdit` if it might not hold.

        Without it, the edit is printed from the ops that `rewrite` emits.
        """
        raise NotImplementedError

    def check(self, run: Run) -> Iterator[Match]:
        for found in self.find_in_run(run):
            if (match := self.describe(found, run)) is not None:
                yield self._with_hooks(match, found, run)

    def _with_hooks(self, match: Match, found: Found, run: Run) -> Match:
        if type(self).trial is not Rule.trial:
            match.trial = lambda run, _: self.trial(found, run)
        if type(self).edit is not Rule.edit:
            match.edit = lambda: self.edit(found, run)
        elif match.edit is None and type(self).rewrite is not Rule.rewrite and match.ops:
            match.edit = partial(
                printed_edit, match, run, partial(self.rewrite, found), f"Rewrite: {self.title}"
            )
        return match

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.rewrite is not Rule.rewrite and "slug" in vars(cls):
            cls.fix_pass = vars(cls).get("fix_pass") or cls.slug
            cls._pass = _pass_of(cls, cls.fix_pass)  # discovery sees a class only while something holds it


def _pass_of(rule: type[Rule[Any]], pass_name: str) -> type[Pass[Any]]:
    class RulePass(Pass[Any]):
        __module__ = rule.__module__
        __doc__ = rule.rewrite.__doc__ or rule.__doc__
        name = pass_name
        safety = rule.pass_safety or rule.safety
        order = rule.pass_order

        def find(self, graph: Graph) -> Iterable[Any]:
            return rule().find(graph)

        def apply(self, match: Any, edit: Editor) -> None:
            rule().rewrite(match, edit)

        def cases(self) -> list[Case]:
            return rule().cases()

    return RulePass
