from collections.abc import Iterator

import numpy as np

from torchtidy.costs import device
from torchtidy.costs.timeline import removing, saving_s
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

_FIX = """\
# Start one process for each GPU: torchrun --nproc-per-node=gpu train.py
dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
model = DistributedDataParallel(model.to(rank), device_ids=[rank])
# The batch size is now that of one GPU.
loader = DataLoader(dataset, batch_size // dist.get_world_size(), sampler=DistributedSampler(dataset))"""


class DataParallel(Pattern):
    """`nn.DataParallel` drives several GPUs from one process.

    ## Why it is slow

    In every step it copies the whole model to each GPU, scatters the batch, gathers the outputs on the first
    GPU and sums the gradients there, none of which overlaps with compute. Its threads also take turns at one
    interpreter lock, which the saving leaves out. On a single GPU it does none of this, and is not reported.

    ## Example

    ```python
    model = nn.DataParallel(model)
    ```

    ## Fix

    Use one process for each GPU, started by `torchrun`. The replicas then stay where they are, and gradients
    are averaged during backward. Each process loads its own share of the data, so the batches differ from
    before.

    ```python
    dist.init_process_group("nccl")
    rank = int(os.environ["LOCAL_RANK"])
    model = DistributedDataParallel(model.to(rank), device_ids=[rank])
    ```
    """

    slug = "data-parallel"
    title = "nn.DataParallel instead of DDP"
    safety = "changes-training"

    def check(self, run: Run) -> Iterator[Match]:
        timeline, host = run.timeline, run.trace.host
        forwards = host.named("DataParallel.forward") & timeline.steady_host
        if not forwards.any() or not device.uses_device(run):
            return
        inside = host.within(forwards)
        copies = inside & host.named("Broadcast", "Scatter", "Gather")
        gpus = len(np.unique(run.trace.device.device))
        if gpus < 2 and not (copies & host.named("Broadcast")).any():
            return
        copies |= host.matching(r"(?:^|: )(?:Broadcast|Scatter|Gather)Backward$") & timeline.steady_host
        copies = host.outermost(copies)
        rows = np.flatnonzero(forwards)
        yield Match(
            message="`nn.DataParallel` copies the model to each GPU and gathers the results, in every step.",
            fix=_FIX,
            events=run.trace.events(copies if copies.any() else forwards),
            site=device.site_of_wrapper_call(run, rows[0]),
            count=device.per_step(run, len(rows)),
            modelled_s=saving_s(run, removing(run, copies)),
            basis="replicating, scattering and gathering go, and backward hides the gradients' sum",
        )
