from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torchtidy.graph.components import components
from torchtidy.graph.families import CUTS
from torchtidy.graph.ops import Graph, Op
from torchtidy.graph.regions import describe, in_order
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import Case, Rule

from ..advice import advise
from .cases import cases
from .matcher import Recut, Rejoined, Unjoined, find_recut, find_rejoined, find_unjoined
from .rewrite import rewrite

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

_FEW = 8


class RoundTrip(NamedTuple):
    lead: Rejoined | Unjoined | Recut  # what to rewrite
    ops: list[Op]  # in a finding, also those of the round trips that share ops with it


class SplitCat(Rule[RoundTrip]):
    """A tensor is split and its pieces are put together again, or tensors are joined only to be split.

    ## Why it is slow

    `cat` and `stack` copy every element, piece by piece, to build what a view gives for nothing. The backward
    pass then does the same for the split. The match is proven from the recorded dataflow, so pieces that are
    changed, or swapped as in rotary embeddings, are not reported.

    ## Example

    ```python
    fields = x.split(16, dim=1)
    grid = torch.stack(fields, dim=1)
    ```

    ## Fix

    Take the result as a view of the tensor that was split. It then shares memory with that tensor, so it
    needs a `.clone()` if either is changed in place later.

    ```python
    grid = x.unflatten(1, (-1, 16))
    ```

    Where a join is cut up again, use the tensors that went into it.
    """

    slug = "split-cat"
    title = "Split, then joined again"
    fix_pass = "split-cat"
    pass_order = 40
    pass_safety = "close"

    def find(self, graph: Graph) -> list[RoundTrip]:
        found: list[Rejoined | Unjoined | Recut] = [
            *find_unjoined(graph),
            *find_rejoined(graph),
            *find_recut(graph),
        ]
        return [RoundTrip(each, each.ops) for each in found]

    def find_in_run(self, run: Run) -> Iterator[RoundTrip]:
        graph = run.dataflow()
        found: list[Rejoined | Unjoined] = [
            *filter(_is_round_trip, find_rejoined(graph)),
            *(each for each in find_unjoined(graph) if len(each.pieces) > 1),
        ]
        # A loader's collation is not the user's own join, and `per-row-dataloader` has the fix for it.
        found = [each for each in found if not each.obstacle and each.ops[-1].phase == "forward"]
        for chain in components(found, lambda each: each.ops):
            lead = next((each for each in chain if _takes_parts_back(each)), chain[0])
            yield RoundTrip(lead, in_order(op for each in chain for op in each.ops))

    def describe(self, found: RoundTrip, run: Run) -> Match | None:
        if isinstance(found.lead, Recut):
            return None
        is_rejoined = isinstance(found.lead, Rejoined)
        match = (
            _rejoined(found.lead, found.ops)
            if isinstance(found.lead, Rejoined)
            else _unjoined(found.lead, found.ops)
        )
        rewrite, result = partial(self.rewrite, found), "result" if is_rejoined else "piece"
        return advise(match, run.dataflow(), rewrite, usual=self.safety, result=result)

    def rewrite(self, found: RoundTrip, editor: Editor) -> None:
        """Reads each piece as a view of the tensor that it came from, and merges neighbouring views.

        ## Rewrites

        - Pieces from `split`, `chunk`, `tensor_split`, `unbind`, `narrow` or indexing that a `cat` or `stack`
          puts side by side become one view. They may be reshaped or transposed on the way, joined on another
          dim, and mixed with other tensors. If that view is the whole join, the join goes.
        - Many separate slices that go into one join, in any order, become one split.
        - Pieces cut from a join, along its dim, are taken from the tensors that went in.
        - A split of a split becomes one split, a split into one piece goes, and pieces of size 1 that are all
          squeezed become an `unbind`.

        A result is still copied, once, where a caller or an in-place op could tell a view from a copy. Values
        keep their bits, but where three or more gradients meet in one element, their order can change.

        ## Declines

        - A piece or its base is changed in place between the split and the join.
        - A piece that the gradient would bypass is hooked, outlives a graph break, or is both returned and
          used.
        - The split and the join run under different grad or autocast modes.
        - A join that is cut up again converts its inputs to another dtype.
        - The rewrite may copy more bytes than the original, and does not measure faster.
        """
        rewrite(found.lead, editor)

    def cases(self) -> list[Case]:
        return cases()


def _takes_parts_back(found: Rejoined | Unjoined) -> bool:
    return isinstance(found, Unjoined) and all(
        len(portion.views) == 1 for _, portion in found.pieces.values()
    )


def _is_round_trip(found: Rejoined) -> bool:
    """Not so a join of one whole tensor, which is a copy, or of shuffled rows, where a few meet by chance."""
    parts = sum(len(join.parts) for join in found.runs if len(join.parts) > 1)
    merged = sum(len(run.parts) for runs in found.runs.values() for run in runs if run.view)
    return 0 < parts <= 2 * merged + _FEW and any(op.name in CUTS for op in found.ops)


def _rejoined(found: Rejoined, ops: list[Op]) -> Match:
    join, runs = max(found.runs.items(), key=lambda item: len(item[0].parts) - len(item[1]))
    merged = [run for run in runs if run.view]
    base = next(run.view.base for run in merged if run.view)
    names = " and ".join(dict.fromkeys(f"`{each.op.name}`" for each in found.runs))
    count = sum(len(run.parts) for run in merged)
    return Match(
        message=f"A {describe(base)} tensor is cut up, and {count:,} pieces are put "
        f"together again by {names}.",
        fix="result = x.unflatten(dim, (-1, width))  # a view of the tensor that was split",
        ops=ops,
        site=join.op.site,
    )


def _unjoined(found: Unjoined, ops: list[Op]) -> Match:
    join = found.join
    return Match(
        message=f"`{join.op.name}` copies {len(join.parts):,} tensors into a {describe(join.op.output)} one, "
        "which is then taken apart again.",
        fix="pieces = parts  # the tensors that went into the join",
        ops=ops,
        site=join.op.site,
    )
