"""Runs one function over many files, on local processes or on a Dask cluster."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from pickle import PicklingError
from typing import TypeVar

from torchtidy.errors import TorchtidyError, one_line

T = TypeVar("T")

# Each worker holds one trace, so this and not the number of ranks bounds the memory in use.
MOST_PROCESSES = 8
_CONNECT_TIMEOUT_S = 10
_WORKER_TIMEOUT_S = 120


def map_on_processes(work: Callable[[str], T], paths: Sequence[str]) -> Iterator[T | BaseException]:
    """A result or the worker's failure for each path, in order."""
    if len(paths) < 2 or multiprocessing.current_process().daemon:
        yield from map(work, paths)
        return
    # Unlike multiprocessing, loky neither forks a threaded process nor runs the user's script again.
    import loky
    from loky.process_executor import TerminatedWorkerError

    done = 0
    while done < len(paths):
        try:
            for result in _on_pool(work, paths[done:], min(loky.cpu_count(), MOST_PROCESSES)):
                yield result
                done += 1
        except TerminatedWorkerError:
            # One death fails every unfinished file. Running the first alone shows whether it was the cause.
            try:
                yield from _on_pool(work, [paths[done]], 1)
            except BrokenExecutor:
                yield TorchtidyError("its worker process died, perhaps for lack of memory")
            done += 1
        except (BrokenExecutor, PicklingError, OSError, NotImplementedError):
            # A pattern that a worker cannot receive, or a sandbox that allows no processes.
            yield from map(work, paths[done:])
            return


def _on_pool(work: Callable[[str], T], paths: Sequence[str], workers: int) -> Iterator[T]:
    import loky

    pool = loky.ProcessPoolExecutor(min(workers, len(paths)), env={"OPENBLAS_NUM_THREADS": "1"})
    try:
        yield from pool.map(work, paths)
    finally:
        pool.shutdown(kill_workers=True)


def map_on_cluster(
    work: Callable[[str], T], paths: Sequence[str], address: str
) -> Iterator[T | BaseException]:
    """As `map_on_processes`. The workers must have torchtidy, and see the files at the same paths."""
    import asyncio  # whose TimeoutError is not the built-in one before Python 3.11

    try:
        from distributed import Client
    except ImportError:
        raise TorchtidyError("a scheduler needs Dask: pip install 'dask[distributed]'") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, asyncio.TimeoutError, ValueError, TypeError) as error:
        raise TorchtidyError(f"cannot reach a Dask scheduler at {address}: {one_line(error)}") from None
    with client:
        # Tasks go first, since an adaptive cluster starts workers only once there is work.
        futures = client.map(work, [os.path.abspath(path) for path in paths], pure=False)
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_S)
        except (TimeoutError, asyncio.TimeoutError):
            raise TorchtidyError(f"the Dask scheduler at {address} has no workers") from None
        for future in futures:
            try:
                yield future.result()
            except Exception as error:
                yield error
