"""Reading elements one by one, against one `tolist`."""

from collections import Counter
from itertools import islice, product
from typing import Any

import torch

from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import Trial

from .element_reads import ElementReads

_MOST_READS = 2000


def build(group: ElementReads) -> Trial:
    """The loop is rebuilt from how many of each kind of op it runs, written as Python code writes them."""
    share = min(1.0, _MOST_READS / len(group.reads))
    steps = {step for read in group.reads for step in read.steps}
    picks = {pick for read in group.reads for pick in read.picks}
    counts = Counter(
        select=sum(pick.name == "select" for pick in picks),
        unbind=sum(len(pick.outputs) for pick in picks if pick.name == "unbind"),
        detach=sum(pick.name == "detach" for pick in picks),
        reduce=sum(any(value.numel > step.output.numel for value in step.inputs) for step in steps),
    )
    counts["compare"] = len(steps) - counts["reduce"]
    reads = round(len(group.reads) * share)
    selects, unbound, detached, reductions, comparisons = (
        round(counts[kind] * share) for kind in ("select", "unbind", "detach", "reduce", "compare")
    )
    source = make_tensor(max(group.sources, key=lambda value: value.numel))
    depth = min(max(round(selects / reads), 1), source.ndim)
    indices = _indices(source, depth, round(selects / depth))
    row = source.reshape(-1, source.shape[-1])[0].clone()
    element, column = row[0], row.new_zeros(max(unbound, reads))

    def one_by_one() -> None:
        for index in indices:
            source[index]
        for _ in column[:unbound]:
            pass
        for _ in range(detached):
            element.detach()
        for _ in range(reductions):
            row.sum()
        for _ in range(comparisons):
            element.gt(0)
        for _ in range(reads):
            element.item()

    def at_once() -> None:
        for _ in range(round(len(steps) / len(group.reads))):
            column.gt(0)
        for _ in column[:reads].tolist():
            pass

    return Trial(
        before=one_by_one,
        after=at_once,
        device=str(source.device),
        basis=f"{reads:,} reads with their indexing, against one tolist",
        per_step=len(group.reads) / reads,
    )


def _indices(source: torch.Tensor, depth: int, count: int) -> list[Any]:
    positions = list(islice(product(*map(range, source.shape[:depth])), count))
    return [
        positions[at % len(positions)] if depth > 1 else positions[at % len(positions)][0]
        for at in range(count)
    ]
