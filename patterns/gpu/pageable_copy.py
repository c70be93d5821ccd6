from collections.abc import Iterator
from functools import partial

import numpy as np

from torchtidy.costs import device
from torchtidy.costs.timeline import Change, removing, saving_s
from torchtidy.model.match import Match, Skip
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern
from torchtidy.trace import vocabulary
from torchtidy.trace.columns import Mask

from .edits import pin_memory

# Below this, pinning costs as much as it saves.
_LARGE_BYTES = 256 * 1024
# A burst of copies of this many sizes is a model being moved, not a batch.
_MODEL_SIZES = 5

_PIN_LOADER = """\
loader = DataLoader(dataset, pin_memory=True)  # with your other arguments
batch = batch.to(device, non_blocking=True)"""
_PIN_BUFFER = """\
pinned = torch.empty(shape, dtype=dtype, pin_memory=True)  # once; or DataLoader(..., pin_memory=True)
on_device = pinned.to(device, non_blocking=True)  # fill it again only once this copy is done"""


class PageableCopy(Pattern):
    """Large tensors are copied to the device from ordinary, pageable memory.

    ## Why it is slow

    The device can read only pinned memory. From any other, the driver first copies the data into a staging
    buffer, and the host waits until the copy and everything queued before it are done. From pinned memory the
    copy is faster, and the host goes straight on to launch the next kernels.

    Copies under 256 KiB, and those that happen once, are not reported.

    ## Example

    ```python
    for images, labels in DataLoader(dataset, num_workers=4):
        images = images.to("cuda")
    ```

    ## Fix

    ```python
    for images, labels in DataLoader(dataset, num_workers=4, pin_memory=True):
        images = images.to("cuda", non_blocking=True)
    ```
    """

    slug = "pageable-copy"
    title = "Copy from pageable memory"
    residual = 1

    def check(self, run: Run) -> Iterator[Match]:
        if not device.uses_device(run):
            return
        timeline, kernels, copies = run.timeline, run.timeline.kernels, run.trace.device
        large = kernels.uploads & timeline.steady_device & (copies.bytes >= _LARGE_BYTES)
        if timeline.gpu.is_amd and large.any():
            raise Skip("ROCm does not record whether host memory is pinned: check pin_memory=True yourself")
        large &= kernels.pageable
        if large.any():
            large &= ~_happens_once(run, large) & ~kernels.launched_by(device.explained(run))
        if not large.any():
            return

        host = run.trace.host
        # The small tensors of a batch are pinned with it, or the wait would only move to them.
        burst = np.cumsum(kernels.compute)
        batch = kernels.uploads & kernels.pageable & np.isin(burst, burst[large]) & timeline.steady_device
        ops = kernels.launchers(large | (batch & (copies.bytes < _LARGE_BYTES)))
        fastest_ns = copies.bytes / timeline.gpu.pinned_bytes_per_ns
        shares = np.clip(1 - fastest_ns / np.maximum(copies.duration, 1), 0, 1) * large
        has_loader = host.matching(vocabulary.LOADER).any()
        size, rate = copies.bytes[large].sum(), timeline.gpu.pinned_bytes_per_ns
        yield Match(
            message=f"{device.per_step(run, size) / 2**20:,.1f} MiB go to the device from pageable memory, "
            f"at {size / max(copies.duration[large].sum(), 1):.1f} GB/s.",
            fix=_PIN_LOADER if has_loader else _PIN_BUFFER,
            safety="exact" if has_loader else "changes-training",  # nothing guards the buffer
            events=run.trace.events(ops),
            edit=partial(pin_memory, run, device.site_of_kernels(run, large)),
            site=device.site_of_kernels(run, large),
            count=device.per_step(run, np.count_nonzero(large)),
            modelled_s=saving_s(run, Change(device=shares) + removing(run, ops, device=0)),
            basis=f"the host no longer waits, and the copies run at {rate:g} GB/s or more",
        )


def _happens_once(run: Run, large: Mask) -> Mask:
    copies, kernels = run.trace.device, run.timeline.kernels
    if run.trace.steps:
        return large & (run.timeline.period.count > 1 and len(np.unique(copies.step[large])) == 1)
    # A burst is what is copied between one kernel and the next.
    burst = np.cumsum(kernels.compute)
    sizes = np.unique(np.stack([burst, copies.bytes])[:, kernels.uploads], axis=1)
    varied = np.flatnonzero(np.bincount(sizes[0]) >= _MODEL_SIZES)
    return large & np.isin(burst, varied) & (len(varied) == 1)
