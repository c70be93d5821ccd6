"""What leaves a GPU idle, or gives it slow kernels."""

from .allocator_churn import AllocatorChurn
from .fp32_matmul import Fp32Matmul
from .host_sync import HostSync
from .launch_bound import LaunchBound
from .layout_conversion import LayoutConversion
from .misaligned_matmul import MisalignedMatmul
from .no_mixed_precision import NoMixedPrecision
from .pageable_copy import PageableCopy

__all__ = [
    "AllocatorChurn",
    "Fp32Matmul",
    "HostSync",
    "LaunchBound",
    "LayoutConversion",
    "MisalignedMatmul",
    "NoMixedPrecision",
    "PageableCopy",
]
