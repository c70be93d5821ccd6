from collections.abc import Iterator
from itertools import pairwise
from math import prod

from torchtidy.graph.families import MATMULS
from torchtidy.graph.ops import Op
from torchtidy.graph.regions import describe, is_view
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

from .matcher import Growth, find_growth

_FEWEST_JOINS = 3
# Readers that take a slice of a larger buffer as it is. Most others would first copy it.
_READ_SLICES = MATMULS | {"einsum", "scaled_dot_product_attention", "mean", "sum", "amax"}


class GrowingCat(Pattern):
    """A tensor grows by `cat` or `stack` in a loop.

    ## Why it is slow

    Each join copies everything gathered so far, so n pieces cost n²/2 copies of a piece, and the backward
    pass takes it all apart again.

    ## Example

    ```python
    index = torch.empty(0, 384)
    for batch in batches:
        index = torch.cat([index, encoder(batch)])
    ```

    ## Fix

    Collect the pieces in a list and join them once.

    ```python
    index = torch.cat([encoder(batch) for batch in batches])
    ```

    Where the tensor is read while it grows, as a key cache is, write each piece into a buffer of the final
    size and read `buffer[:filled]`. That is reported only where no gradient flows through it.
    """

    slug = "growing-cat"
    title = "Tensor grown by cat in a loop"
    fix_pass = "hoist-cat"

    def check(self, run: Run) -> Iterator[Match]:
        graph = run.dataflow()
        matched: set[Op] = set()
        for growth in find_growth(graph):
            lines = {join.site.statement for join in growth.joins}
            is_loop = len(growth.joins) >= _FEWEST_JOINS and len(lines) < len(growth.joins)
            if is_loop and (growth.form != "read" or _fits_a_buffer(growth)):
                matched.update(growth.joins)
                yield _within_step(growth)
        for op in graph.named("cat", "concat", "concatenate", "vstack", "hstack", "stack"):
            if op not in matched and not op.output.users and _grows_with_steps(run, op):
                yield Match(
                    message=f"`{op.name}` copies a longer history in each step, so its cost keeps rising.",
                    fix=f"pieces.append(piece)  # in each step\n"
                    f"history = {_call(op, 'pieces')}  # once, at the end",
                    ops=[op],
                    evidence="likely",
                    unreachable="the tensor grows from one step to the next",
                    trial="torchtidy.estimate.trials.less_work",
                )


def _within_step(growth: Growth) -> Match:
    last, copied = growth.joins[-1], sum(join.output.numel for join in growth.joins)
    times = copied / max(growth.result.numel, 1)
    match = Match(
        message=f"A {describe(growth.result)} tensor is built by {len(growth.joins)} calls of `{last.name}`, "
        f"which copy it {times:.1f} times over.",
        fix=f"pieces = []\nfor piece in produce():\n    pieces.append(piece)\n"
        f"result = {_call(last, 'pieces')}",
        ops=growth.ops,
        site=growth.joins[len(growth.joins) // 2].site,
        count=len(growth.joins),
    )
    if growth.form == "rejoined":
        match.fix = (
            f"# Only the last result is read, so move this after the loop:\nresult = {_call(last, 'pieces')}"
        )
        match.trial, match.details = "torchtidy.estimate.trials.less_work", growth.joins[-1:]
    elif growth.form == "read":
        lead = ":, " * growth.dim
        match.fix = (
            f"buffer = piece.new_empty({growth.result.shape})  # before the loop\n"
            f"end = filled + {1 if last.name == 'stack' else f'piece.size({growth.dim})'}\n"
            f"buffer[{lead}{'filled' if last.name == 'stack' else 'filled:end'}] = piece\n"
            f"grown, filled = buffer[{lead}:end], end"
        )
        match.trial, match.details = "torchtidy.patterns.growing_cat.trial", growth
    elif not growth.appends:
        match.fix = match.fix.replace("pieces.append(piece)", "pieces.insert(0, piece)")
    if growth.glances:
        match.fix += "\n# In the loop, read the newest piece from the list."
    return match


def _call(join: Op, pieces: str) -> str:
    dim = join.args.get("dim")
    return f"torch.{join.name}({pieces}{f', dim={dim}' if dim else ''})"


def _fits_a_buffer(growth: Growth) -> bool:
    if growth.result.requires_grad or not growth.appends:
        return False
    joins = set(growth.joins)
    pending = [join.output for join in growth.joins[:-1]]
    while pending:
        value = pending.pop()
        for reader in value.users:
            if is_view(reader):
                pending += [view for view in reader.outputs if view.numel == value.numel]
            elif reader not in joins and reader.name not in _READ_SLICES:
                return False
    return True


def _grows_with_steps(run: Run, op: Op) -> bool:
    """Whether the op takes more elements in each profiled step, and by the same amount."""
    lists = [shapes[0] for row in op.events if (shapes := run.trace.event(row).shapes)]
    if not all(isinstance(shape, list) for shapes in lists for shape in shapes):
        return False
    totals = [sum(map(prod, shapes)) for shapes in lists]
    gains = {later - earlier for earlier, later in pairwise(totals)}
    return len(totals) >= _FEWEST_JOINS and len(gains) == 1 and gains.pop() > 0
