"""A match's fix and safety label, from the same rewrite and the same checks as its pass."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchtidy.errors import one_line
from torchtidy.fx.base import Declined
from torchtidy.graph.ops import Graph
from torchtidy.model.match import Match

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor


def advise(
    match: Match, graph: Graph, rewrite: Callable[[Editor], None], *, usual: str, result: str = "result"
) -> Match:
    """Print the ops that `rewrite` emits for the recorded step as the match's fix.

    Where it declines, the fix that the match came with stays, as a sketch with the weakest label. `usual` is
    the rule's own label, and `result` the name for a result that the source has none for.
    """
    from torchtidy.fx.draft import draft

    try:
        drafted = draft(graph, match.ops, rewrite, site=match.site, result=result, assumed=match.assumed)
        match.fix = str(drafted)
    except Exception as error:  # the finding stands without its edit
        if not isinstance(error, Declined) and os.environ.get("TORCHTIDY_DEBUG"):
            raise
        reason = error if isinstance(error, Declined) else one_line(error)
        match.fix = sketch(match.fix)
        return match.with_caveats(f"Check the numbers. No edit could be worked out: {reason}.")
    match.draft = drafted
    match.safety = None if drafted.safety == usual else drafted.safety
    return match.with_caveats(*(f"The numbers may change: {caveat}." for caveat in drafted.caveats))


def sketch(code: str) -> str:
    """Marks code that shows the idea of a fix, and is not in the user's names."""
    return f"# A sketch, to adapt to your code.\n{code}"
