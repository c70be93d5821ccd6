from collections.abc import Iterator

from torchtidy.graph.regions import describe
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

from .ragged_loops import ragged_loops
from .repeated_work import SYMPTOMS, fix_for, match_of, op_names, worth_batching

_FIX = """\
# Give the pieces a dim of their own, and run each op once.
pieces = x.unflatten(dim, (count, -1))
result = ops(pieces).flatten(dim, dim + 1)"""


class PerChunkOps(Pattern):
    """A tensor is split, and every piece goes through the same ops.

    ## Why it is slow

    Each op is called once for every piece, forward and backward, and the results are copied together again.
    On small pieces the calls cost more than the arithmetic. Large chunks are not reported: they hide the
    overhead, and often keep memory down.

    ## Example

    ```python
    groups = x.split(32, dim=1)
    x = torch.cat([F.layer_norm(group, (32,)).tanh() for group in groups], dim=1)
    ```

    ## Fix

    View the split dim as two, so that the pieces become a batch dim.

    ```python
    x = F.layer_norm(x.unflatten(1, (-1, 32)), (32,)).tanh().flatten(1)
    ```

    Pieces of many sizes that are each summed or averaged become one `index_add`. `optimize` leaves those.
    """

    slug = "per-chunk-ops"
    title = "The same ops on every chunk"
    safety = "close"
    fix_pass = "batch-chunk-ops"
    explains = SYMPTOMS

    def check(self, run: Run) -> Iterator[Match]:
        graph = run.dataflow()
        uneven = [loop for loop in graph.shared(ragged_loops) if loop.is_split]
        yield from (loop.match(graph) for loop in uneven)
        taken = {op for loop in uneven for op in loop.ops}
        for lanes in worth_batching(graph, "chunks"):
            split = lanes.cuts[0]
            if split not in taken:
                yield match_of(
                    [lanes],
                    message=f"{lanes.count:,} pieces of a {describe(split.args['self'])} tensor each go "
                    f"through {op_names([lanes]) or 'the same step'}.",
                    fix=fix_for(lanes, _FIX),
                    site=split.site,
                )
