"""Samples what a DataLoader's workers do while they make batches."""

import json
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from time import monotonic
from typing import IO, Any

from torch.utils.data import get_worker_info

from torchtidy import compat
from torchtidy.capture.patches import wrapped
from torchtidy.capture.sampler import Sampler
from torchtidy.costs.stacks import is_profilers_own
from torchtidy.source.places import Frame, Site

# After either of these, a worker runs as if it had never been sampled.
_MOST_BATCHES = 32
_MOST_SECONDS = 5.0


class WorkerSamples:
    """A worker that is forked while this is attached inherits its wrapper, and a file to report to."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._parent = os.getpid()
        # These change only in a worker, so each fork starts afresh.
        self._is_making = False  # a dataset may read from a loader of its own
        self._batches = 0
        self._spent_s = 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as undo:
            with suppress(OSError):  # there may be no room for a file
                if self._file is None:
                    self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                for owner, name in compat.batch_making_methods():
                    undo.enter_context(wrapped(owner, name, self._make_batch))
            yield

    def stacks(self) -> dict[tuple[Frame, ...], float]:
        """The seconds that all workers were seen to spend in each stack."""
        if self._file is None:
            return {}
        latest = {}  # each of a worker's reports replaces the one before
        self._file.seek(0)
        for line in self._file.read().splitlines():
            with suppress(ValueError):  # a full disk cuts a line short
                worker, rows = json.loads(line)
                latest[worker] = rows
        seconds: dict[tuple[Frame, ...], float] = defaultdict(float)
        for rows in latest.values():
            for stack, took_s in rows:
                seconds[tuple(map(Frame._make, stack))] += took_s
        return dict(seconds)

    def _make_batch(self, make: Callable[..., Any], *args: Any) -> Any:
        is_done = self._batches >= _MOST_BATCHES or self._spent_s >= _MOST_SECONDS
        if is_done or self._is_making or os.getpid() == self._parent or get_worker_info() is None:
            return make(*args)
        if self._batches < 2:  # the first batch opens files and imports, so later ones replace it
            self._sampler = Sampler()
        self._batches += 1
        sampler, started = self._sampler, monotonic()
        self._is_making = True
        sampler.start()
        try:
            return make(*args)
        finally:
            sampler.stop()
            self._is_making = False
            self._spent_s += monotonic() - started
            if self._batches.bit_count() == 1:
                self._report(sampler)

    def _report(self, sampler: Sampler) -> None:
        assert self._file is not None
        rows = []
        for stack, took_s in sampler.seconds_by_stack().items():
            inside = tuple(takewhile(lambda frame: frame.file != __file__, stack))
            if inside and not is_profilers_own(Site(inside)):
                rows.append((inside, took_s))
        with suppress(OSError):
            self._file.write(f"{json.dumps([os.getpid(), rows])}\n".encode())
