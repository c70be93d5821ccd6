"""Samples what a DataLoader's workers do while they make batches.

A worker that is forked during the capture inherits the wrapper, and leaves its samples in a file.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from time import monotonic
from typing import Any

from torch.utils.data import get_worker_info

from torchtidy import compat
from torchtidy.capture.patches import wrapped
from torchtidy.capture.sampler import Sampler
from torchtidy.costs.stacks import is_profilers_own
from torchtidy.source.places import Frame, Site

Stacks = dict[tuple[Frame, ...], float]

# After either of these, a worker runs as if it had never been sampled.
_MOST_BATCHES = 32
_MOST_SECONDS = 5.0


@contextmanager
def sampled_workers(folder: str) -> Iterator[None]:
    worker = _Worker(folder)
    with ExitStack() as undo:
        for owner, name in compat.batch_making_methods():
            undo.enter_context(wrapped(owner, name, worker.make_batch))
        yield


def worker_stacks(folder: str) -> Stacks:
    """The seconds that all workers were seen to spend in each stack."""
    seconds: Stacks = defaultdict(float)
    for path in Path(folder).glob("worker-*.json") if folder else ():
        for stack, took_s in json.loads(path.read_bytes()):
            seconds[tuple(map(Frame._make, stack))] += took_s
    return dict(seconds)


class _Worker:
    """Its state changes only in a worker, so each fork starts afresh."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._parent = os.getpid()
        self._batches = 0
        self._spent_s = 0.0

    def make_batch(self, make: Callable[..., Any], *args: Any) -> Any:
        is_done = self._batches >= _MOST_BATCHES or self._spent_s >= _MOST_SECONDS
        if is_done or os.getpid() == self._parent or get_worker_info() is None:
            return make(*args)
        if self._batches < 2:  # the first batch opens files and imports, so later ones replace it
            self._sampler = Sampler()
        self._batches += 1
        started = monotonic()
        self._sampler.start()
        try:
            return make(*args)
        finally:
            self._sampler.stop()
            self._spent_s += monotonic() - started
            self._save()

    def _save(self) -> None:
        rows = []
        for stack, took_s in self._sampler.seconds_by_stack().items():
            inside = tuple(takewhile(lambda frame: frame.file != __file__, stack))
            if inside and not is_profilers_own(Site(inside)):
                rows.append((inside, took_s))
        path = Path(self._folder, f"worker-{os.getpid()}.part")
        with suppress(OSError):  # the capture is over, and its folder is gone
            path.write_text(json.dumps(rows))
            path.replace(path.with_suffix(".json"))
