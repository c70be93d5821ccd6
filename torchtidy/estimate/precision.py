"""What lower precision would take off each kernel."""

import numpy as np
from numpy.typing import NDArray

from torchtidy.analysis.device import sped_up
from torchtidy.analysis.run import Run
from torchtidy.trace.columns import Mask

# Convolutions and attention spend much of their time on memory traffic, which half precision only halves.
_BEYOND_MATMUL_SPEEDUP = 2.5
_OVER_TF32_SPEEDUP = 1.6


def untuned_float32_matmuls(run: Run) -> Mask:
    """The kernels that turning TF32 on would speed up. None where the device lacks it, or it is on."""
    timeline, kernels = run.timeline, run.timeline.kernels
    slow = kernels.scalar_float32_matmuls & timeline.steady_device
    if not timeline.gpu.has_tf32 or (kernels.tf32 & kernels.matmuls).any():
        return np.zeros_like(slow)
    return slow


def tf32_shares(run: Run) -> NDArray[np.float64]:
    return sped_up(run, np.where(run.shared(untuned_float32_matmuls), run.timeline.gpu.tf32_speedup, 1.0))


def half_shares(run: Run, chosen: Mask) -> NDArray[np.float64]:
    kernels, peak = run.timeline.kernels, run.timeline.gpu.half_speedup
    speedups = np.select(
        [~chosen, kernels.tf32, kernels.matmuls],
        [1.0, _OVER_TF32_SPEEDUP, peak],
        min(peak, _BEYOND_MATMUL_SPEEDUP),
    )
    return sped_up(run, speedups)
