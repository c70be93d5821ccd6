"""Findings on traces, built or real."""

from functools import cache

from tests.support.shared import shared_trace
from torchtidy.model.run import Run
from torchtidy.pipeline.summarize import summarize
from torchtidy.rules.settings import Settings
from torchtidy.trace.reader import read_trace

SGEMM = "ampere_sgemm_128x64_nn"
TF32_GEMM = "cutlass_80_tensorop_s1688gemm_128x128_16x5_nn_align4"
HALF_GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_nn"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
PAGEABLE = "HtoD (Pageable -> Device)"


def summary_of(run, **settings):
    summary = summarize(run, Settings.load(**settings))
    assert not [warning for warning in summary.warnings if "failed" in warning or "could not" in warning]
    return summary


def of_pattern(summary, slug):
    """The minor ones too."""
    return [finding for finding in summary.findings + summary.minor if finding.pattern == slug]


def found(job, slug):
    return of_pattern(summary_of(job.run()), slug)


def true_saving_s(program, **options):
    """By how much `program(fixed, steps)`, which returns a builder, really gets faster, once it is warm."""

    def step_us(fixed):
        short, long = (program(fixed, steps, **options) for steps in (10, 20))
        for job in (short, long):
            job.synchronize()
        return (long.now - short.now) / 10

    return (step_us(False) - step_us(True)) / 1e6


@cache
def real_run(name):
    return Run(read_trace(shared_trace(name)))


@cache
def real_summary(name):
    return summary_of(real_run(name))
