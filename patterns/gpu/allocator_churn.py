from collections.abc import Iterator

import numpy as np

from torchtidy.costs import device
from torchtidy.costs.timeline import removing, saving_s
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import caveats
from torchtidy.rules.pattern import Pattern
from torchtidy.safety import Safety
from torchtidy.trace import vocabulary

_CACHE_IS_OFF = """\
# Tensors are freed to the driver one by one, so the caching allocator looks switched off.
# Start the job without these, and without a custom allocator or memory pool:
for name in ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"):
    os.environ.pop(name, None)  # before importing torch"""
_CACHE_IS_EMPTIED = """\
# Delete any torch.cuda.empty_cache() from the loop. If there is none, memory is nearly full, and the
# allocator drops its cache to make room: use a smaller batch, or let its segments grow.
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # before importing torch"""
_RETUNING = """\
# Each new input shape is tuned afresh, which frees the cache. Pad to a few shapes, or stop tuning:
torch.backends.cudnn.benchmark = False"""


class AllocatorChurn(Pattern):
    """Device memory is taken from the driver and given back in every step.

    ## Why it is slow

    PyTorch keeps freed device memory in a cache, so a warm loop never calls the driver. Without the cache
    each allocation is a slow call, and each free also waits for the device to finish all its work. That
    happens when the loop empties the cache, when memory is so full that the allocator has to, and when
    caching is off.

    Memory that only grows, and the allocations of the first steps, are start-up and are not reported.

    ## Example

    ```python
    for batch in loader:
        train_step(batch)
        torch.cuda.empty_cache()
    ```

    ## Fix

    Leave the cache alone, and unset `PYTORCH_NO_CUDA_MEMORY_CACHING`. If memory is short, let segments grow
    in place:

    ```python
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    ```
    """

    slug = "allocator-churn"
    title = "Device malloc and free in every step"
    residual = 1

    def check(self, run: Run) -> Iterator[Match]:
        if not device.uses_device(run) or not run.timeline.period.churns:
            return
        timeline, host = run.timeline, run.trace.host
        mallocs = host.matching(vocabulary.MALLOC) & timeline.steady_host
        frees = host.matching(vocabulary.FREE) & timeline.steady_host
        if not mallocs.any() or not frees.any():
            return
        calls = np.flatnonzero(mallocs | frees)
        in_time = np.argsort(host.start[calls])
        turns = np.count_nonzero(np.diff(frees[calls[in_time]]))
        safety: Safety | None = None
        if not (frees & ~host.within(host.matching(vocabulary.CONVOLUTION))).any():
            fix, safety = _RETUNING, "close"
        else:
            # Emptying the cache frees in one burst. Without a cache, frees and mallocs take turns.
            fix = (
                _CACHE_IS_OFF if turns > max(len(calls) / 8, 4 * timeline.period.count) else _CACHE_IS_EMPTIED
            )
        yield Match(
            message=f"The driver is called for {device.per_step(run, mallocs.sum()):,.0f} allocations and "
            f"{device.per_step(run, frees.sum()):,.0f} frees, and each free waits for the device.",
            fix=fix,
            safety=safety,
            events=run.trace.events(calls),
            site=device.in_own_code(device.typical_site(run, calls, host.duration[calls])),
            count=device.per_step(run, len(calls)),
            modelled_s=saving_s(run, removing(run, calls, device=0)),
            basis="the calls and their waits go, and the device's work stays",
        ).with_caveats(caveats.rounding_in(run) if fix is _RETUNING else None)
