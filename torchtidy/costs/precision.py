"""What lower precision would take off each kernel."""

import numpy as np
from numpy.typing import NDArray

from torchtidy.costs.device import sped_up
from torchtidy.model.run import Run
from torchtidy.trace.columns import Mask
from torchtidy.trace.kernels import matmul_sizes

# Convolutions and attention spend much of their time on memory traffic, which half precision only halves.
_BEYOND_MATMUL_SPEEDUP = 2.5
_MEMORY_BOUND_SPEEDUP = 1.6
# With fewer operations than this for each byte, a float32 matmul waits for memory and not for arithmetic.
_BALANCED_FLOPS_PER_BYTE = 10


def untuned_float32_matmuls(run: Run) -> Mask:
    """The kernels that turning TF32 on would speed up. None where the device lacks it, or it is on."""
    timeline, kernels = run.timeline, run.timeline.kernels
    slow = kernels.scalar_float32_matmuls & timeline.steady_device
    is_on = (kernels.tf32 & kernels.matmuls).any() or (run.facts is not None and run.facts.tf32_matmuls)
    return slow if timeline.gpu.has_tf32 and not is_on else np.zeros_like(slow)


def tf32_shares(run: Run) -> NDArray[np.float64]:
    speedups = np.minimum(run.timeline.gpu.tf32_speedup, run.shared(_headroom))
    return sped_up(run, np.where(run.shared(untuned_float32_matmuls), speedups, 1.0))


def half_shares(run: Run, chosen: Mask) -> NDArray[np.float64]:
    kernels, peak = run.timeline.kernels, run.timeline.gpu.half_speedup
    products = np.minimum(peak, _MEMORY_BOUND_SPEEDUP * run.shared(_headroom))
    speedups = np.select(
        [~chosen, kernels.tf32, kernels.products, kernels.matmuls],
        [1.0, _MEMORY_BOUND_SPEEDUP, products, _MEMORY_BOUND_SPEEDUP],
        min(peak, _BEYOND_MATMUL_SPEEDUP),
    )
    return sped_up(run, speedups)


def _headroom(run: Run) -> NDArray[np.float64]:
    """How many times as fast each float32 matmul could get before memory holds it back, given its shapes."""
    kernels = run.timeline.kernels
    headroom = np.full(len(run.trace.device), np.inf)
    for op, rows in kernels.by_signature(kernels.matmuls & kernels.float32):
        if sizes := matmul_sizes(op):
            m, k, n = sizes
            flops_per_byte = 2 * m * k * n / (4 * (m * k + k * n + m * n))
            headroom[rows] = max(flops_per_byte / _BALANCED_FLOPS_PER_BYTE, 1.0)
    return headroom
