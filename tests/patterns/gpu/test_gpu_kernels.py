"""fp32-matmul, no-mixed-precision, misaligned-matmul and layout-conversion."""

import pytest

from tests.support.gpu import HALF_GEMM, SGEMM, TF32_GEMM, found, of_pattern, summary_of
from tests.support.trace_builder import A100, B200, H100, MI300, P100, RTX2080, RTX4090, V100, TraceBuilder
from torchtidy.model.facts import Facts
from torchtidy.model.run import Run

NARROW_GEMM = "cutlass_75_tensorop_f16_s1688gemm_f16_256x128_tn_align1"
TO_NHWC = "void cudnn::ops::nchwToNhwcKernel<__half, __half, float, false, true>"
HALF_CONV = "sm80_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc"


def running(*ops, gpu=A100, **details):
    """A device-bound loop of `(op, kernel, ...)` tuples, each kernel 1 ms long."""
    job = TraceBuilder(gpu)
    for _ in job.steps(3):
        for name, *kernels in ops:
            with job.span(name, **details):
                for kernel in kernels:
                    job.launch(kernel, 1000)
        job.item()
    return job


def test_tf32_and_mixed_precision_are_not_counted_twice():
    run = running(("aten::mm", SGEMM), ("aten::addmm", SGEMM)).run()
    both, alone = summary_of(run), summary_of(run, ignore=["fp32-matmul"])
    assert [finding.pattern for finding in both.findings] == ["fp32-matmul", "no-mixed-precision"]
    assert both.findings[0].saving_s == pytest.approx(1.5e-3, rel=0.02)
    assert sum(finding.saving_s for finding in both.findings) == pytest.approx(alone.findings[0].saving_s)
    assert both.total_saving_s == pytest.approx(alone.total_saving_s)
    assert {finding.safety for finding in both.findings} == {"changes-training"}


@pytest.mark.parametrize(
    "job",
    [
        running(("aten::mm", "volta_sgemm_128x64_nn"), gpu=V100),
        running(("aten::mm", "Cijk_Ailk_Bljk_SB_MT64x64x16"), ("aten::mm", "sgemm"), gpu=MI300),
        running(("aten::mm", "volta_sgemm_128x64_nn"), gpu=RTX2080),
        running(("aten::mm", TF32_GEMM)),
        running(("aten::mm", "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32")),
        running(("aten::mm", TF32_GEMM), ("aten::mm", SGEMM)),
        running(("aten::bmm", "ampere_fp16_sgemm_fp16_64x64_tn")),
        running(("aten::cudnn_convolution", SGEMM)),
        running(("aten::linalg_qr", SGEMM)),
    ],
    ids=["volta", "amd", "turing", "tf32", "tf32 on hopper", "flag is on", "half", "convolution", "solver"],
)
def test_matmuls_that_tf32_would_not_change(job):
    assert not found(job, "fp32-matmul")


@pytest.mark.parametrize(
    ("gpu", "kernel", "saving_ms"),
    [
        (H100, "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x128x8_stage3_ffma_aligna4_alignc4", 0.75),
        (H100, "void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_tn_align1>", 0.75),
        (B200, "cutlass3x_sm100_simt_sgemm_f32_f32_f32_f32_f32_64x64x16_1x1x1_3_tnn_align1", 0.75),
        (RTX4090, SGEMM, 0.285),
    ],
)
def test_float32_matmuls_on_other_cards(gpu, kernel, saving_ms):
    (finding,) = found(running(("aten::mm", kernel), gpu=gpu), "fp32-matmul")
    assert finding.saving_s == pytest.approx(saving_ms / 1e3, rel=0.02)


def test_a_matmul_that_waits_for_memory_gains_nothing_from_tf32():
    def saving_s(rows):
        job = running(("aten::mm", SGEMM), shapes=[[rows, 4096], [4096, 4096]])
        return found(job, "fp32-matmul")[0].saving_s

    assert saving_s(8) == 0
    assert saving_s(4096) == pytest.approx(7.5e-4, rel=0.02)


def test_a_live_run_knows_that_tf32_is_on_even_where_no_kernel_shows_it():
    trace = running(("aten::mm", SGEMM)).trace()
    assert of_pattern(summary_of(Run(trace, facts=Facts())), "fp32-matmul")
    assert not of_pattern(summary_of(Run(trace, facts=Facts(tf32_matmuls=True))), "fp32-matmul")


def test_a_setting_for_the_whole_model_points_at_the_users_line():
    job = TraceBuilder()
    for _ in job.steps(3):
        with job.frame("train.py", 7, "step"), job.frame("/env/site-packages/timm/layers.py", 90, "forward"):
            job.op("aten::mm", kernel=SGEMM, device_us=1000)
    (finding,) = found(job, "fp32-matmul")
    assert (finding.file, finding.line) == ("train.py", 7)


def test_tf32_in_convolutions_says_nothing_about_matmuls():
    assert found(running(("aten::cudnn_convolution", TF32_GEMM), ("aten::mm", SGEMM)), "fp32-matmul")


def test_kernel_names_suffice_in_a_graph_and_without_a_header():
    job = TraceBuilder()
    del job.header["deviceProperties"]
    for _ in job.steps(3):
        job.graph_launch([(SGEMM, 1000)] * 4)
    assert found(job, "fp32-matmul")[0].count == 4


def test_the_basis_says_when_the_host_sets_the_pace():
    job = TraceBuilder()
    for _ in job.steps(3):
        job.op("aten::mm", 3000, kernel=SGEMM, device_us=1000)
    summary = summary_of(job.run())
    (finding,) = of_pattern(summary, "fp32-matmul")
    assert finding in summary.minor
    assert "sets the pace" in finding.basis


def barely_keeping_up():
    job = TraceBuilder()
    for _ in job.steps(3):
        for _ in range(10):
            job.op("aten::mm", 1100, kernel=SGEMM, device_us=1000)
    return job.trace()


def test_a_busy_device_behind_a_profiled_host_gets_an_upper_bound():
    (finding,) = of_pattern(summary_of(Run(barely_keeping_up())), "fp32-matmul")
    assert (finding.estimate, finding.saving_s) == ("upper-bound", pytest.approx(7.5e-3, rel=0.02))
    assert "slowed by the profiler" in finding.basis


def test_unprofiled_steps_that_show_the_hosts_pace_give_a_modelled_saving():
    job = TraceBuilder()
    for _ in job.steps(3):
        for _ in range(10):
            job.op("aten::mm", 1500, kernel=SGEMM, device_us=1000)
    (finding,) = of_pattern(summary_of(Run(job.trace(), unprofiled_steps_s=(12e-3,))), "fp32-matmul")
    assert (finding.estimate, finding.saving_s) == ("modelled", pytest.approx(0, abs=3e-4))


@pytest.mark.parametrize(
    "job",
    [
        running(("aten::mm", "a_kernel_of_next_year"), shapes=[[512, 512], [512, 512]]),
        running(("aten::_cudnn_rnn", SGEMM)),
        running(("aten::mm", "Cijk_Ailk_Bljk_S_B_Bias_HA_S_SAV_UserArgs_MT64x64x16"), gpu=MI300),
        running(("aten::mm", "cutlass3x_sm100_tensorop_s128x256x8tf32gemm_f32_f32_f32"), gpu=B200),
        running(("aten::_efficient_attention_forward", "fmha_cutlassF_f32_aligned_64x64_rf_sm80")),
    ],
    ids=["type from the op", "lstm", "amd", "tf32 on blackwell", "attention"],
)
def test_float32_work_in_other_guises(job):
    assert found(job, "no-mixed-precision")


@pytest.mark.parametrize(
    ("gpu", "kernel", "dtype"),
    [
        (V100, "volta_scudnn_128x64_relu_small_nn_v1", "torch.float16"),
        (A100, "sm80_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32", "torch.bfloat16"),
        (MI300, "igemm_fwd_gtcx3_nhwc_fp32_bx0_ex1", "torch.bfloat16"),
    ],
)
def test_float32_convolutions_get_the_dtype_that_the_gpu_has(gpu, kernel, dtype):
    (finding,) = found(running(("aten::convolution", kernel), gpu=gpu), "no-mixed-precision")
    assert dtype in finding.fix


@pytest.mark.parametrize(
    "job",
    [
        running(("aten::mm", "maxwell_sgemm_128x64_nn"), gpu=P100),
        running(("aten::mm", SGEMM), ("aten::gelu", "gelu", "gelu")),
        running(("aten::mm", SGEMM, SGEMM, SGEMM), ("aten::mm", HALF_GEMM)),
        running(("aten::mm", "cutlass_80_tensorop_d884gemm_64x64_16x4_nn_align1")),
        running(
            ("aten::mm", SGEMM, SGEMM, SGEMM), ("aten::mm", "nvjet_tst_128x256_64x4_2x1_v_bz_TNT"), gpu=H100
        ),
    ],
    ids=["no tensor cores", "not dominant", "autocast is on", "float64", "autocast on hopper"],
)
def test_runs_that_mixed_precision_would_not_help(job):
    assert not found(job, "no-mixed-precision")


def matmul(kernel, m, k, n, dtype="c10::Half", **options):
    return running(("aten::mm", kernel), shapes=[[m, k], [k, n]], dtypes=[dtype] * 2, **options)


@pytest.mark.parametrize("sizes", [(1024, 768, 50257), (1024, 50257, 768), (50257, 1024, 768)])
def test_the_size_to_pad_to_is_given(sizes):
    (finding,) = found(matmul(NARROW_GEMM, *sizes), "misaligned-matmul")
    assert "50257 to 50264" in finding.message
    assert finding.saving_s == pytest.approx(5e-4, rel=0.02)


@pytest.mark.parametrize(
    ("gpu", "kernel"),
    [
        (V100, "volta_fp16_sgemm_fp16_128x128_tn"),
        (H100, "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_bf16_128x256_32x3_tn_align2>"),
        (RTX4090, "sm80_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize128x128x32_aligna2_alignc2"),
    ],
)
def test_fallback_kernels_of_other_cards(gpu, kernel):
    (finding,) = found(matmul(kernel, 1024, 768, 30522, gpu=gpu), "misaligned-matmul")
    assert "30522 to 30528" in finding.message


def test_without_shapes_it_says_how_to_get_the_size():
    assert "record_shapes" in found(running(("aten::mm", NARROW_GEMM)), "misaligned-matmul")[0].fix


def test_sizes_that_vary_are_one_finding():
    job = TraceBuilder()
    for index in job.steps(6):
        job.op("aten::bmm", kernel=NARROW_GEMM, device_us=900, shapes=[[4, 64, 64], [4, 64, 57 + index]])
    assert len(found(job, "misaligned-matmul")) == 1


@pytest.mark.parametrize(
    "job",
    [
        matmul(HALF_GEMM, 10, 768, 768),
        matmul("cutlass_80_simt_sgemm_128x128_8x4_nn_align1", 1024, 768, 50257, "float"),
        matmul("Cijk_Ailk_Bjlk_BBS_BH_MT32x32x64", 1000, 10, 512, gpu=MI300),
        matmul(NARROW_GEMM, 64, 64, 1),
    ],
    ids=["odd batch on a fast kernel", "float32", "amd", "vector"],
)
def test_odd_sizes_with_no_penalty(job):
    assert not found(job, "misaligned-matmul")


@pytest.mark.parametrize(("gpu", "kernel"), [(A100, TO_NHWC), (MI300, "batched_transpose_32x32_half")])
def test_transposes_around_convolutions(gpu, kernel):
    (finding,) = found(running(("aten::conv2d", kernel, HALF_CONV), gpu=gpu), "layout-conversion")
    assert "torch.channels_last)" in finding.fix
    assert finding.saving_s == pytest.approx(1e-3, rel=0.02)


def test_in_a_graph_only_the_librarys_own_transposes_count():
    def replaying(transpose):
        job = TraceBuilder()
        for _ in job.steps(3):
            job.graph_launch([(transpose, 1000), (HALF_CONV, 1000)])
        return job

    assert found(replaying(TO_NHWC), "layout-conversion")
    assert not found(replaying("my_nchwToNhwc"), "layout-conversion")


def test_volumes_have_a_layout_of_their_own():
    assert (
        "channels_last_3d" in found(running(("aten::conv3d", TO_NHWC, HALF_CONV)), "layout-conversion")[0].fix
    )


@pytest.mark.parametrize(
    "job",
    [
        running(("mine::prepare", "my_nchwToNhwc"), ("aten::conv2d", HALF_CONV)),
        running(("aten::conv1d", TO_NHWC, HALF_CONV)),
        running(("aten::conv2d", TO_NHWC, HALF_CONV), *[("aten::conv2d", HALF_CONV)] * 9),
        running(
            ("aten::conv2d", TO_NHWC, HALF_CONV),
            shapes=[[8, 16, 4, 4]],
            args={"Input Strides": [[256, 1, 64, 16]]},
        ),
    ],
    ids=["user's kernel", "1-d", "most prefer NCHW", "channels-last already"],
)
def test_transposes_that_channels_last_would_not_remove(job):
    assert not found(job, "layout-conversion")
