from collections.abc import Iterator

from torchtidy.graph.components import components
from torchtidy.graph.families import CUTS
from torchtidy.graph.ops import Graph, Op
from torchtidy.graph.regions import describe, in_order
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

from .advice import bypassing_code, merging_code
from .matcher import Rejoined, Unjoined, find_rejoined, find_unjoined
from .view_gradients import addends

_FEW = 8


class SplitCat(Pattern):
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

    def check(self, run: Run) -> Iterator[Match]:
        graph = run.dataflow()
        found: list[Rejoined | Unjoined] = [
            *filter(_is_round_trip, find_rejoined(graph)),
            *(each for each in find_unjoined(graph) if len(each.pieces) > 1),
        ]
        # A loader's collation is not the user's own join, and `per-row-dataloader` has the fix for it.
        found = [each for each in found if not each.obstacle and each.ops[-1].phase == "forward"]
        for chain in components(found, lambda each: each.ops):
            ops = in_order(op for each in chain for op in each.ops)
            lead = next((each for each in chain if _takes_parts_back(each)), chain[0])
            yield _rejoined(lead, ops, graph) if isinstance(lead, Rejoined) else _unjoined(lead, ops)


def _takes_parts_back(found: Rejoined | Unjoined) -> bool:
    return isinstance(found, Unjoined) and all(
        len(portion.views) == 1 for _, portion in found.pieces.values()
    )


def _is_round_trip(found: Rejoined) -> bool:
    """Not so a join of one whole tensor, which is a copy, or of shuffled rows, where a few meet by chance."""
    parts = sum(len(join.parts) for join in found.runs if len(join.parts) > 1)
    merged = sum(len(run.parts) for runs in found.runs.values() for run in runs if run.view)
    return 0 < parts <= 2 * merged + _FEW and any(op.name in CUTS for op in found.ops)


def _rejoined(found: Rejoined, ops: list[Op], graph: Graph) -> Match:
    join, runs = max(found.runs.items(), key=lambda item: len(item[0].parts) - len(item[1]))
    merged = [run for run in runs if run.view]
    base = next(run.view.base for run in merged if run.view)
    names = " and ".join(dict.fromkeys(f"`{each.op.name}`" for each in found.runs))
    count = sum(len(run.parts) for run in merged)
    return Match(
        message=f"A {describe(base)} tensor is cut up, and {count:,} pieces are put "
        f"together again by {names}.",
        fix=merging_code(found, graph),
        safety="close" if base.requires_grad and addends(base, found.merged) > 2 else None,
        ops=ops,
        site=join.op.site,
    )


def _unjoined(found: Unjoined, ops: list[Op]) -> Match:
    join = found.join
    return Match(
        message=f"`{join.op.name}` copies {len(join.parts):,} tensors into a {describe(join.op.output)} one, "
        "which is then taken apart again.",
        fix=bypassing_code(found),
        ops=ops,
        site=join.op.site,
    )
