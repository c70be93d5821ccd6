"""Running our own tensor code inside the user's process, without either side noticing the other."""

import gc
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil  # type: ignore[import-untyped]
import torch

from torchtidy import compat
from torchtidy.measure.random_streams import own_streams


@contextmanager
def sandbox(device: str, threads: int | None = None) -> Iterator[None]:
    """Plain eager mode with random streams of our own, unseen by the caller's hooks and modes."""
    with compat.without_callers_hooks(), ExitStack() as stack:
        where = torch.device(device)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(own_streams())
        if threading.active_count() == 1:  # a pack's trial may seed these, or draw from Python's
            stack.callback(random.setstate, random.getstate())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        if where.type not in ("cpu", "meta"):
            stack.enter_context(torch.autocast(where.type, enabled=False))
        if where.type == "cuda":
            stack.enter_context(_giving_memory_back(where))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.is_anomaly_enabled():
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if threads is not None and threads != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


@contextmanager
def _giving_memory_back(device: torch.device) -> Iterator[None]:
    """What stays in torch's cache is lost to NCCL and cuDNN, and its blocks have the wrong sizes."""
    allocated, reserved = _in_use(device)
    being_handled = sys.exc_info()[1]
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:  # its frames hold our tensors
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__ if cause.__context__ is not being_handled else None
        raise
    finally:
        if _in_use(device)[0] > allocated:
            gc.collect()
        if _in_use(device)[1] > reserved:
            torch.cuda.empty_cache()


def _in_use(device: torch.device) -> tuple[int, int]:
    """Allocated and reserved bytes."""
    try:
        return torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return 0, 0


def free_bytes(device: str) -> int | None:
    """How much a replay could allocate, where that can be known."""
    where = torch.device(device)
    if where.type == "cuda":
        free, total = torch.cuda.mem_get_info(where)
        allowed = total * torch.cuda.get_per_process_memory_fraction(where.index)
        allocated, reserved = _in_use(where)
        return max(0, int(min(free + reserved, allowed) - allocated))
    return min(_host_limits()) if where.type == "cpu" else None


def _host_limits() -> Iterator[int]:
    yield psutil.virtual_memory().available
    # A container is killed at its own limit, whatever the host has free.
    with suppress(OSError, ValueError, KeyError):
        group = Path("/sys/fs/cgroup")
        held = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        yield int((group / "memory.max").read_text()) - int(held["anon"]) - int(held["shmem"])
