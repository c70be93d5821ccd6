"""exposed-communication, redundant-allreduce and data-parallel."""

import pytest

from tests.support.gpu import found, of_pattern, summary_of, true_saving_s
from tests.support.trace_builder import TraceBuilder
from torchtidy.model.run import Run

ACCUMULATE = "torch::autograd::AccumulateGrad"


def ddp_pass(job, *, syncs=True, elements=1_000_000, reduce_us=3000):
    with job.span("DistributedDataParallel.forward"):
        job.op("aten::gelu", kernel="forward", device_us=2000)
    with job.thread(2):
        with job.backward("GeluBackward0"):
            job.op("aten::gelu_backward", kernel="backward", device_us=4000)
        if syncs:
            with job.backward(ACCUMULATE):
                job.op("torch::distributed::reducer::mul_out", kernel="mul", device_us=300)
                job.all_reduce(reduce_us, elements=elements)


def update(job):
    with job.span("Optimizer.step#SGD.step"):
        job.op("aten::_foreach_add_", kernel="multi_tensor_apply", device_us=100)


def accumulating(fixed, steps):
    job = TraceBuilder(rank=0, world_size=2)
    for _ in job.steps(steps):
        for index in range(4):
            ddp_pass(job, syncs=not fixed or index == 3)
        update(job)
    return job


def test_all_reduces_on_every_micro_batch_are_not_also_exposed_communication():
    summary = summary_of(accumulating(False, 3).run())
    (redundant,), (exposed,) = (
        of_pattern(summary, s) for s in ("redundant-allreduce", "exposed-communication")
    )
    assert (redundant.count, exposed.count) == (3, 1)
    assert redundant.saving_s == pytest.approx(true_saving_s(accumulating), rel=0.02)
    assert exposed.saving_s == pytest.approx(3e-3, rel=0.02)


def test_no_sync_is_left_alone():
    assert not found(accumulating(True, 3), "redundant-allreduce")


def test_in_early_traces_the_all_reduce_follows_the_autograd_node():
    job = TraceBuilder()
    for _ in job.steps(3):
        for _ in range(2):
            ddp_pass(job, syncs=False)
            with job.thread(2):
                job.op(ACCUMULATE)
                job.all_reduce(3000)
        update(job)
    assert found(job, "redundant-allreduce")[0].count == 1


def test_averaging_the_loss_of_each_micro_batch_is_not_averaging_gradients():
    job = TraceBuilder()
    for _ in job.steps(3):
        for index in range(3):
            ddp_pass(job, syncs=index == 2)
            job.all_reduce(50, elements=1)
        update(job)
    assert not found(job, "redundant-allreduce")


def test_a_profiler_step_may_be_one_micro_batch():
    job = TraceBuilder()
    for index in job.steps(4):
        ddp_pass(job)
        if index % 2:
            update(job)
    assert found(job, "redundant-allreduce")[0].count == 0.5


def test_two_models_before_one_update_are_no_accumulation():
    job = TraceBuilder()
    for _ in job.steps(3):
        ddp_pass(job, elements=1000)
        ddp_pass(job, elements=2000)
        update(job)
    assert not found(job, "redundant-allreduce")


def test_without_an_optimizer_step_it_cannot_tell():
    job = TraceBuilder()
    for _ in job.steps(3):
        ddp_pass(job)
    assert [skip.pattern for skip in summary_of(job.run(), select=["redundant-allreduce"]).skipped]


@pytest.mark.parametrize(
    ("reduce_us", "advice", "safety"),
    [(2000, "bucket_cap_mb", "close"), (9000, "compress", "changes-training")],
)
def test_gradients_are_overlapped_if_backward_can_hide_them_and_else_compressed(reduce_us, advice, safety):
    job = TraceBuilder()
    for _ in job.steps(3):
        ddp_pass(job, reduce_us=reduce_us)
        update(job)
    (finding,) = found(job, "exposed-communication")
    assert advice in finding.fix
    assert (finding.safety, finding.estimate) == (safety, "upper-bound")


def overlapping(compute_us):
    job = TraceBuilder()
    for _ in job.steps(3):
        job.all_reduce(3000, wait=False)
        job.op("aten::gelu", kernel="gelu", device_us=compute_us)
        job.synchronize()
    return job


def test_only_the_part_that_nothing_overlaps_counts():
    (finding,) = found(overlapping(2000), "exposed-communication")
    assert finding.saving_s == pytest.approx(1e-3, rel=0.03)
    assert "dist.all_reduce(..., async_op=True)" in finding.fix
    assert not found(overlapping(4000), "exposed-communication")


@pytest.mark.parametrize(
    ("spans", "advice"),
    [
        (("FSDP::all_gather (layers.0)", "c10d::_allgather_base_"), "fully_shard"),
        (("FullyShardedDataParallel._pre_forward", "nccl:_all_gather_base"), "forward_prefetch"),
        (("c10d::_allgather_base_", "nccl:_all_gather_base"), "dist.all_gather_into_tensor"),
        (("c10d::alltoall_base_", "nccl:all_to_all"), "dist.all_to_all_single"),
        (("c10d::recv_", "nccl:recv 1<-0"), "batch_isend_irecv"),
        (("c10d::barrier", "nccl:all_reduce_barrier"), "dist.barrier()"),
    ],
)
def test_the_advice_fits_the_kind_of_parallelism(spans, advice):
    job = TraceBuilder()
    for _ in job.steps(3):
        with job.spans(*spans):
            job.launch("ncclDevKernel_Generic", 2000)
        job.op("aten::gelu", kernel="gelu", device_us=2000)
    assert advice in found(job, "exposed-communication")[0].fix


def test_a_host_that_is_slower_still_is_pointed_out():
    job = TraceBuilder()
    for _ in job.steps(3):
        job.all_reduce(1000)
        job.python(5000)
    assert "host is too slow" in found(job, "exposed-communication")[0].message
    assert "host is too slow" not in found(overlapping(2000), "exposed-communication")[0].message
    timed = summary_of(Run(job.trace(), unprofiled_steps_s=(4e-3,)))
    assert of_pattern(timed, "exposed-communication")[0].saving_s < 1e-4


@pytest.mark.parametrize(
    ("kernel", "is_collective"),
    [
        ("ncclDevKernel_Generic", True),
        ("void vllm::cross_device_reduce_1stage<half, 8>", True),
        ("void multimem_all_reduce_kernel<c10::BFloat16, 16>", True),
        ("triton_poi_fused_add_all_reduce_wait_tensor_0", False),
        ("void at::native::reduce_kernel<512, 1>", False),
    ],
)
def test_collectives_need_not_be_nccls(kernel, is_collective):
    job = TraceBuilder()
    for _ in job.steps(3):
        job.launch(kernel, 1000)
    assert bool(found(job, "exposed-communication")) == is_collective


def data_parallel(gpus):
    job = TraceBuilder()
    for _ in job.steps(3):
        with job.span("DataParallel.forward"):
            job.op("Scatter", 100)
            if gpus > 1:
                job.op("Broadcast", 2000, kernel="ncclDevKernel_Broadcast", device_us=1000)
            for index in range(gpus):
                job.op("aten::gelu", kernel="gelu", device_us=4000, device=index)
        job.synchronize()
    return job


def test_data_parallel_explains_its_own_broadcasts():
    summary = summary_of(data_parallel(2).run())
    (finding,) = of_pattern(summary, "data-parallel")
    assert 2e-3 < finding.saving_s < 3.2e-3
    assert not of_pattern(summary, "exposed-communication")


def test_data_parallel_on_one_gpu_does_nothing():
    assert not found(data_parallel(1), "data-parallel")
