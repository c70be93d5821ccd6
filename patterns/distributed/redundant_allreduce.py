from collections.abc import Iterator

import numpy as np

from torchtidy.costs import device
from torchtidy.costs.collectives import CollectiveRows
from torchtidy.costs.kernel_saving import KernelSaving
from torchtidy.costs.timeline import Change, removing
from torchtidy.model.match import Match, Skip
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern
from torchtidy.trace import vocabulary
from torchtidy.trace.columns import Column, Mask
from torchtidy.trace.intervals import Intervals
from torchtidy.trace.kernels import mask_of
from torchtidy.trace.trace import Event

_BUCKET_COPY = r"^torch(?:::|\.)distributed.*reducer::"

_CLIPPING = r"^aten::_foreach_(?:norm|clamp)"
_CLIPS = "Gradients are clipped between the passes, and each rank would then clip its own."
_FIX = """\
for index, batch in enumerate(micro_batches):
    is_last = index == len(micro_batches) - 1
    with contextlib.nullcontext() if is_last else model.no_sync():
        model(batch).backward()  # the forward pass has to be inside too
optimizer.step()"""


class RedundantAllreduce(Pattern):
    """DDP averages the gradients after every micro-batch, though only the last average is used.

    ## Why it is slow

    `DistributedDataParallel` starts an all-reduce in each backward pass. When gradients are accumulated over
    several passes, averaging their sum once gives the same result for a fraction of the traffic.

    ## Example

    ```python
    for batch in micro_batches:
        model(batch).backward()
    optimizer.step()
    ```

    ## Fix

    Run all but the last micro-batch under `no_sync`, forward pass included. Until the last one, the gradients
    differ between ranks, so clip or log them only after it.

    ```python
    with model.no_sync():
        for batch in micro_batches[:-1]:
            model(batch).backward()
    model(micro_batches[-1]).backward()
    optimizer.step()
    ```
    """

    slug = "redundant-allreduce"
    title = "All-reduce on every micro-batch"
    safety = "close"

    def check(self, run: Run) -> Iterator[Match]:
        host, timeline = run.trace.host, run.timeline
        forwards = np.flatnonzero(host.outermost(host.named(vocabulary.DDP_FORWARD)))
        if len(forwards) < 2:
            return
        collectives = run.shared(CollectiveRows.of)
        forwards = forwards[np.argsort(host.start[forwards])]
        passes = _backward_passes(run, collectives.gradient_calls, host.start[forwards])
        wasted = [calls for calls in _superseded(run, passes) if timeline.steady_host[calls[0]]]
        if not wasted:
            return

        calls = mask_of(host, np.concatenate(wasted))
        spans = collectives.spans_of(run, calls)
        waiting = timeline.host_communication & Intervals.of(host, spans)
        pass_of = host.start[forwards].searchsorted(host.start, "right") - 1
        in_wasted = np.isin(pass_of, pass_of[calls])
        forward = forwards[pass_of[wasted[0][0]]]
        # Under `no_sync`, gradients are not copied to their buckets and back either.
        gone = calls | (in_wasted & host.matching(_BUCKET_COPY))
        synced = sum(timeline.steady_host[rows[0]] for rows in passes)
        saving = KernelSaving.of(run, removing(run, gone) + Change(host=((waiting, 1.0),)))
        yield Match(
            message=f"{len(wasted)} of {synced} backward passes all-reduce gradients that the next pass "
            "all-reduces again, before any optimizer step.",
            fix=_FIX,
            events=run.trace.events(gone | spans),
            site=device.site_of_wrapper_call(run, forward),
            count=device.per_step(run, len(wasted)),
            **saving.estimate("the part of those all-reduces that no compute hides, and their bucket copies"),
        ).with_caveats(_CLIPS if (in_wasted & host.matching(_CLIPPING)).any() else None)


def _backward_passes(run: Run, calls: Mask, forward_starts: Column) -> list[Column]:
    """The rows of the all-reduce calls that follow each forward pass."""
    start = run.trace.host.start
    rows = np.flatnonzero(calls & (start > forward_starts[0]))
    rows = rows[np.argsort(start[rows])]
    after = forward_starts.searchsorted(start[rows])
    return np.split(rows, np.flatnonzero(np.diff(after)) + 1) if len(rows) else []


def _size(call: Event) -> str:
    """Whatever the trace says of a bucket's size."""
    for event in (call, *call.descendants()):
        if elements := event.args.get("In msg nelems"):
            return str(elements)
        if event.name != "record_param_comms" and any(event.shapes[:1]):
            return str(event.shapes[0])
    return ""


def _superseded(run: Run, passes: list[Column]) -> list[Column]:
    """The passes whose buckets are reduced again before the weights change."""
    host = run.trace.host
    updates = np.sort(host.start[host.matching(vocabulary.OPTIMIZER)])
    if len(passes) > 1 and not len(updates) and not (run.facts and run.facts.optimizers):
        raise Skip("no torch.optim step is in the trace: profile at least one whole round of accumulation")
    # Another model's buckets have other sizes.
    keys = [
        (updates.searchsorted(host.start[rows[0]]), *map(_size, run.trace.events(rows))) for rows in passes
    ]
    last = {key: index for index, key in enumerate(keys)}
    return [rows for index, (rows, key) in enumerate(zip(passes, keys, strict=True)) if last[key] != index]
