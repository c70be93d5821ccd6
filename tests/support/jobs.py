"""The ranks of a data-parallel job, played against each other so that collectives end together."""

from tests.support.trace_builder import A100, TraceBuilder

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def play(extra=None, *, ranks=4, steps=4, gpu=A100, overlapped_us=0):
    """A step is 10 ms of work and an all-reduce. `extra(builder, rank, step)` adds to its start.

    `overlapped_us` of device work runs beside the all-reduce. Without a `gpu`, the backend is gloo.
    """
    builders = [TraceBuilder(gpu, rank=rank, world_size=ranks) for rank in range(ranks)]
    for step in range(steps):
        spans = [builder.step() for builder in builders]
        for rank, builder in enumerate(builders):
            spans[rank].__enter__()
            if extra:
                extra(builder, rank, step)
            _compute(builder, 10_000)
        last_us = max(builder.now for builder in builders)
        for builder, span in zip(builders, spans, strict=True):
            _all_reduce(builder, last_us - builder.now + 500, overlapped_us)
            span.__exit__(None, None, None)
    return builders


def save(builders, folder, name="rank{}.json"):
    folder.mkdir(parents=True, exist_ok=True)
    for rank, builder in enumerate(builders):
        builder.save(folder / name.format(rank))
    return folder


def slow_loader(late, us=5000):
    def extra(builder, rank, step):
        builder.op(LOADER, us if rank in late else 50)

    return extra


def _compute(builder, us):
    if builder.gpu is None:
        builder.op("aten::mm", us)
    else:
        builder.op("aten::mm", kernel="ampere_h1688gemm", device_us=us)
        builder.synchronize()


def _all_reduce(builder, us, overlapped_us):
    if builder.gpu is None:
        builder.op("c10d::allreduce_")
        with builder.thread(2):
            builder.op("gloo:all_reduce", us)
        return
    builder.all_reduce(us, wait=False)
    if overlapped_us:
        builder.op("aten::mm", kernel="ampere_h1688gemm", device_us=overlapped_us)
    builder.synchronize()
