"""A test double that lets a CUDA build of torch run with no GPU. README.md says what it is good for."""

import ctypes


def is_active():
    """Whether this process runs on the simulated GPU."""
    return hasattr(ctypes.CDLL(None), "simulated_gpu_kernels")


def kernels_launched():
    """The device's own count since the process began, which no profiler has had a hand in."""
    return ctypes.CDLL(None).simulated_gpu_kernels()


def driver_has_started():
    """From then on, a real driver ignores changes to `CUDA_VISIBLE_DEVICES`."""
    return bool(ctypes.CDLL(None).simulated_gpu_driver_has_started())
