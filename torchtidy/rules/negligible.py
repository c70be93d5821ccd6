"""Savings too small to be listed even among the minor findings."""

from torchtidy.model.run import Run

_SHARE_OF_STEP = 0.002


def is_negligible(run: Run, saving_s: float) -> bool:
    """As for host work behind queued kernels. On a CPU, a live run leaves the verdict to its replay."""
    is_judged_by_timeline = run.facts is None or run.trace.kernel_count > 0
    return is_judged_by_timeline and saving_s < _SHARE_OF_STEP * run.step_time_s
