"""What the benchmarks share: a steady allocator, interleaved timing and the table they print."""

import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from tabulate import tabulate

# Left to itself, glibc moves these limits as a program runs, and the same code then takes other times.
_STEADY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "KINETO_LOG_LEVEL": "6",
}


def steady_process() -> None:
    """Start again with one thread and a pinned allocator, which are read only at start-up."""
    if any(os.environ.get(name) != value for name, value in _STEADY.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | _STEADY)


def interleaved(
    functions: Sequence[Callable[[], Any]], rounds: int = 25, warm_up: int = 3
) -> list[list[float]]:
    """Wall-clock seconds: a list for each function, an entry for each round."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(warm_up + rounds):
        for function, times in zip(functions, samples, strict=True):
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
    return [times[warm_up:] for times in samples]


def paired_saving(before: Sequence[float], after: Sequence[float]) -> float:
    return median(slow - fast for slow, fast in zip(before, after, strict=True))


def print_table(rows: Sequence[Sequence[Any]], headers: Sequence[str]) -> None:
    import torch

    from torchtidy.measure.timers import hardware_name

    print(f"{hardware_name('cpu')}; torch {torch.__version__}; Python {platform.python_version()}\n")
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True), end="\n\n")
